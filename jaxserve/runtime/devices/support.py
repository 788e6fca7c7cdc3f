"""What the machine's card and driver support: the dtype to use, and why JAX may have no GPU."""

from __future__ import annotations

import glob
import importlib.metadata
import os
from pathlib import Path

import jax

from jaxserve.runtime.devices.cuda import supported_cuda

_NVIDIA = "0x10de"
_DISPLAY_CLASS = "0x03"
_EXTRAS = {13: "cuda", 12: "cuda12"}  # by the major version of CUDA


def default_dtype(device: jax.Device) -> str:
    """What dtype="auto" means. Cards before compute capability 8 only emulate bfloat16."""
    if device.platform != "gpu":
        return "float32"
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    return "float16" if major.isdecimal() and int(major) < 8 else "bfloat16"


def has_nvidia_card() -> bool:
    """The PCI bus shows a card that has no driver. Sandboxes and WSL show only the driver."""
    if glob.glob("/dev/nvidia[0-9]*") or glob.glob("/usr/lib/wsl/lib/libcuda.so*"):
        return True
    return any(
        (device / "vendor").read_text().startswith(_NVIDIA)
        and (device / "class").read_text().startswith(_DISPLAY_CLASS)
        for device in Path("/sys/bus/pci/devices").glob("*")
    )


def why_no_gpu() -> str:
    """The cause and its cure, for when JAX has been started and has no GPU."""
    platforms = jax.config.values["jax_platforms"]
    if platforms and {"cuda", "gpu"}.isdisjoint(platforms.split(",")):
        return f"JAX_PLATFORMS is {platforms}; unset it"
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return "CUDA_VISIBLE_DEVICES hides every card; unset it"
    supported = supported_cuda() // 1000
    if not supported:
        return "NVIDIA's driver is missing; install it, or start the container with its GPUs"
    if supported < min(_EXTRAS):
        return f"the driver supports only CUDA {supported}; install driver 525 or newer"
    wanted = f"install jaxserve[{_EXTRAS[min(supported, max(_EXTRAS))]}]"
    plugins = [major for major in _EXTRAS if _is_installed(f"jax-cuda{major}-plugin")]
    if not plugins:
        return f"JAX's CUDA plug-in is missing; {wanted}"
    if max(plugins) > supported:
        return (
            f"JAX is installed for CUDA {max(plugins)}, and the driver supports {supported}; "
            f"uninstall jax-cuda{max(plugins)}-plugin and jax-cuda{max(plugins)}-pjrt, and {wanted}"
        )
    return (
        "JAX was started on the CPU earlier in this process, or could not start CUDA and has "
        "logged why; cards before compute capability 7.5 need jaxserve[cuda12]"
    )


def _is_installed(name: str) -> bool:
    return any(importlib.metadata.distributions(name=name))
