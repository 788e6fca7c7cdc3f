"""Which CUDA is installed, which dtype is chosen, and what is said when the GPU goes unused."""

import os
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import jax
import pytest

from jaxserve.runtime.devices import mesh, support

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    "platform, capability, dtype",
    [
        ("cpu", "", "float32"),
        ("gpu", "7.5", "float16"),
        ("gpu", "8.0", "bfloat16"),
        ("gpu", "12.0", "bfloat16"),
    ],
)
def test_the_default_dtype_suits_the_card(platform, capability, dtype):
    device = SimpleNamespace(platform=platform, compute_capability=capability)
    assert support.default_dtype(device) == dtype


@pytest.mark.parametrize(
    "platforms, visible, cuda, plugin, reason",
    [
        ("cpu", "0", 13000, 13, "JAX_PLATFORMS is cpu"),
        (None, "", 13000, 13, "CUDA_VISIBLE_DEVICES"),
        (None, "0", 0, 13, "driver is missing"),
        (None, "0", 11080, 12, "driver 525"),
        (None, "0", 14000, None, "install jaxserve[cuda]"),
        (None, "0", 12080, None, "install jaxserve[cuda12]"),
        (None, "0", 12080, 13, "uninstall jax-cuda13-plugin"),
        (None, "0", 13000, 12, "earlier in this process"),
    ],
)
def test_an_unused_gpu_is_explained(platforms, visible, cuda, plugin, reason, monkeypatch, caplog):
    settings = SimpleNamespace(values={"jax_platforms": platforms})
    cpus = jax.local_devices(backend="cpu")
    monkeypatch.setattr(jax, "local_devices", lambda backend=None: cpus)
    monkeypatch.setattr(support, "jax", SimpleNamespace(config=settings))
    monkeypatch.setattr(support, "supported_cuda", lambda: cuda)
    monkeypatch.setattr(support, "_is_installed", f"jax-cuda{plugin}-plugin".__eq__)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)

    monkeypatch.setattr(mesh, "has_nvidia_card", lambda: False)
    mesh.choose_mesh(None)
    monkeypatch.setattr(mesh, "has_nvidia_card", lambda: True)
    mesh.choose_mesh("cpu")
    assert not caplog.messages
    mesh.choose_mesh(None)
    (message,) = caplog.messages
    assert "running on the CPU" in message and reason in message


def test_installed_packages_are_found():
    assert support._is_installed("ml-dtypes") and not support._is_installed("jax-cuda1-plugin")


@pytest.mark.parametrize(
    "driver, capabilities, installed",
    [
        ("580.65.06", "9.0", ".[cuda]"),
        ("580.65.06", r"12.0\n7.0", ".[cuda12]"),
        ("535.104.05", "9.0", ".[cuda12]"),
        ("470.82.01", "8.0", "."),
        ("No devices were found", "", "."),
    ],
)
def test_set_up_chooses_by_the_driver(driver, capabilities, installed, tmp_path):
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    programs = tmp_path / ".venv" / "bin"
    programs.mkdir(parents=True)
    answers = f'[[ $1 == *driver* ]] && echo "{driver}" || echo -e "{capabilities}"'
    for name, source in {"pip": 'echo "${@: -1}"', "nvidia-smi": answers}.items():
        (programs / name).write_text(f"#!/usr/bin/env bash\n{source}\n")
        (programs / name).chmod(0o755)
    environment = os.environ | {"PATH": f"{programs}:{os.environ['PATH']}"}
    done = subprocess.run(
        [tmp_path / "scripts" / "setup"], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0 and done.stderr.splitlines()[-1] == installed
    assert ("too old" in done.stderr) == driver.startswith("470")
