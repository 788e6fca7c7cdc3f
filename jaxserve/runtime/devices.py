"""Starts JAX and finds the device to run on."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax

# JAX's default is to take three quarters of the card and keep it. The memory plan sets our share.
_ALLOCATOR = {"XLA_PYTHON_CLIENT_ALLOCATOR": "cuda_async", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


def choose_device(devices: str | Sequence[int] | None) -> jax.Device:
    """With no preference, the first GPU if there is one and otherwise the CPU."""
    with _environment_defaults(_ALLOCATOR):
        if devices is None:
            return jax.local_devices()[0]
        if devices == "cpu":
            return jax.local_devices(backend="cpu")[0]
        try:
            gpus = {gpu.local_hardware_id: gpu for gpu in jax.local_devices(backend="cuda")}
        except RuntimeError as error:
            raise ValueError(
                f"devices={devices!r} asks for a GPU, but JAX found none; check the driver, and "
                f"that jaxserve[cuda] is installed ({error})"
            ) from error
    numbers = [min(gpus)] if isinstance(devices, str) else devices
    if len(numbers) != 1 or numbers[0] not in gpus:
        raise ValueError(f"devices={devices!r} must name one of the GPUs {sorted(gpus)}")
    return gpus[numbers[0]]


def enable_compile_cache() -> None:
    """Keeps compiled programs on disk, unless the caller has set up JAX's cache already."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(home / "jaxserve"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


@contextlib.contextmanager
def _environment_defaults(defaults: dict[str, str]) -> Iterator[None]:
    added = defaults.keys() - os.environ.keys()
    os.environ.update({name: defaults[name] for name in added})
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)
