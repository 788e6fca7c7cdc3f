"""Starts JAX as a guest in someone else's process, and finds the devices to run on."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Iterator, Sequence

import jax
import numpy as np
from jax.sharding import Mesh

from jaxserve.errors import EngineError
from jaxserve.ops.collectives import AXIS
from jaxserve.runtime.devices.support import has_nvidia_card, why_no_gpu

log = logging.getLogger("jaxserve")

# JAX's default is to take three quarters of the card and keep it. The memory plan sets our share.
_ALLOCATOR = {"XLA_PYTHON_CLIENT_ALLOCATOR": "cuda_async", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
KEPT_BY_JAX = (
    "JAX was started with an allocator that never returns memory to the driver, so only JAX can "
    "use what sleep frees. Build the engine before JAX's first computation, or set "
    + " and ".join(f"{name}={value}" for name, value in _ALLOCATOR.items())
)

_started_in: int | None = None  # the process in which JAX's threads run


def choose_mesh(devices: str | Sequence[int] | None, size: int = 1) -> Mesh:
    """With no preference, the first `size` GPUs if there are any, and otherwise the CPU."""
    if devices == "cpu" and size > 1 and jax.config.values["jax_num_cpu_devices"] < 0:
        with contextlib.suppress(RuntimeError):  # JAX has been started already
            jax.config.update("jax_num_cpu_devices", size)
    found = local_devices(devices)
    if len(found) < size:
        raise ValueError(
            f"tensor_parallel_size={size} needs as many devices, but JAX was started on {found}; "
            'lower it, or simulate devices with devices="cpu" or, if your program starts JAX, '
            f"with JAX_NUM_CPU_DEVICES={size}"
        )
    return Mesh(np.array(found[:size]), (AXIS,))


def local_devices(devices: str | Sequence[int] | None) -> list[jax.Device]:
    """Starts JAX, if nobody has yet."""
    global _started_in
    refuse_forked_child()
    _started_in = os.getpid()
    try:
        with _start_up_settings(devices):
            if devices is None:
                return _default_devices()
            if devices == "cpu":
                return jax.local_devices(backend="cpu")
            gpus = {gpu.local_hardware_id: gpu for gpu in jax.local_devices(backend="cuda")}
    except RuntimeError as error:
        if devices in (None, "cpu"):
            raise
        raise ValueError(
            f"devices={devices!r} asks for a GPU, but JAX found none. If the number is right, "
            f"then {why_no_gpu()} ({error})"
        ) from error
    numbers = sorted(gpus) if isinstance(devices, str) else devices
    if not gpus.keys() >= set(numbers):
        raise ValueError(
            f"devices={devices!r} must be among the GPUs that JAX was started on: {sorted(gpus)}"
        )
    return [gpus[number] for number in numbers]


def _default_devices() -> list[jax.Device]:
    found = jax.local_devices()
    if found[0].platform == "cpu" and has_nvidia_card():
        log.warning(
            "This machine has an NVIDIA GPU, but jaxserve is running on the CPU: %s. "
            'To choose the CPU, give devices="cpu".',
            why_no_gpu(),
        )
    return found


@contextlib.contextmanager
def _start_up_settings(devices: str | Sequence[int] | None) -> Iterator[None]:
    """Fills in what the caller has left unset, for as long as JAX takes to read it.

    JAX opens a context on every card that it sees, so it is shown only those that were asked for.
    If it has been started already, none of this has any effect.
    """
    with contextlib.ExitStack() as undo:
        for name in _ALLOCATOR.keys() - os.environ.keys():
            os.environ[name] = _ALLOCATOR[name]
            undo.callback(os.environ.pop, name, None)
        if devices == "cpu":
            undo.enter_context(jax_option("jax_platforms", "cpu", unset=None))
        elif devices is not None and not isinstance(devices, str):
            undo.enter_context(visible_cards(devices))
        yield


def visible_cards(numbers: Sequence[int]) -> contextlib.AbstractContextManager[None]:
    return jax_option("jax_cuda_visible_devices", ",".join(map(str, numbers)), unset="all")


@contextlib.contextmanager
def jax_option(name: str, value: object, unset: object) -> Iterator[None]:
    """Sets an option of JAX for the block, unless the caller has chosen a value."""
    if jax.config.values[name] != unset:
        yield
        return
    try:
        jax.config.update(name, value)
        yield
    finally:
        jax.config.update(name, unset)


def refuse_forked_child() -> None:
    """A fork copies none of JAX's threads, so the child's first computation would never end."""
    if _started_in not in (None, os.getpid()):
        raise EngineError(
            "an engine cannot be used or built in a child forked after JAX had started; "
            "start the child with multiprocessing's spawn method"
        )
