"""One process for each device: the ranks of a launcher such as torchrun, over `jax.distributed`.

This is the only place that reads a launcher's variables, and only when it is asked to.
"""

from __future__ import annotations

import atexit
import contextlib
import logging
import os
import socket
import sys
import threading
from collections.abc import Iterator

import jax
import numpy as np
from jax.sharding import Mesh

from jaxserve.config import EngineConfig
from jaxserve.ops.collectives import AXIS
from jaxserve.runtime.devices.mesh import jax_option, local_devices, visible_cards

log = logging.getLogger("jaxserve")

_VISIBLE = "jax_cuda_visible_devices"

# Set once this process is out of step with its group, which can then never be waited for.
out_of_step = threading.Event()


def group_mesh(config: EngineConfig) -> Mesh:
    """The devices of this rank's group: ranks 0 to size - 1 are the first, and so on."""
    size = config.tensor_parallel_size
    if size == 1:
        return Mesh(np.array([_own_device(config)]), (AXIS,))
    if not jax.distributed.is_initialized():
        _connect(config)
    with deadline(config, "the ranks to find each other's devices"):
        own = _own_device(config)
    _check_world(jax.process_count(), size)
    first = jax.process_index() // size * size
    devices = [jax.local_devices(rank, own.client)[0] for rank in range(first, first + size)]
    if own not in devices:
        raise ValueError(
            f"JAX was started on {jax.local_devices()}, but a rank must have only {own}; "
            "give local_device_ids to jax.distributed.initialize"
        )
    return Mesh(np.array(devices), (AXIS,))


@contextlib.contextmanager
def deadline(config: EngineConfig, awaited: str) -> Iterator[None]:
    """Ends the process if the block overruns, since nothing can interrupt a collective."""
    seconds = config.distributed_timeout_seconds

    def give_up() -> None:
        log.critical(
            "Exiting after distributed_timeout_seconds=%d of waiting for %s. A rank is missing, "
            "has failed, or has not made the same call; if it is only slow, raise the timeout.",
            seconds,
            awaited,
        )
        _exit_now()

    timer = threading.Timer(seconds, give_up)
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _connect(config: EngineConfig) -> None:
    rank = _number("RANK")
    world = _number("WORLD_SIZE")
    seconds = config.distributed_timeout_seconds
    _check_world(world, config.tensor_parallel_size)
    # Ranks on one host listen on loopback alone.
    one_host = os.environ.get("LOCAL_WORLD_SIZE") == str(world)
    host = "127.0.0.1" if one_host else _variable("MASTER_ADDR")
    # Jobs that share a host differ in MASTER_PORT. This range is below the ephemeral ports.
    port = config.distributed_port or 20000 + _number("MASTER_PORT") % 9000
    address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    if rank == 0:
        _check_port(host if one_host else "", port)
    try:
        with (
            # That service would swallow the SIGTERM with which a launcher stops its ranks.
            jax_option("jax_enable_preemption_service", False, unset=True),
            deadline(config, f"all {world} ranks to connect to {address}"),
        ):
            jax.distributed.initialize(
                address,
                world,
                rank,
                local_device_ids=[_card(config)],
                cluster_detection_method="deactivate",
                coordinator_bind_address=address if one_host else None,
                initialization_timeout=seconds + 10,  # ours has the clearer message
                heartbeat_timeout_seconds=min(seconds, 100),
                shutdown_timeout_seconds=seconds,
            )
    except RuntimeError as error:
        raise ValueError(
            "distributed_executor_backend='external_launcher' could not start jax.distributed; "
            f"build the engine before JAX's first computation ({error})"
        ) from error
    atexit.register(_exit_if_failed)


def _own_device(config: EngineConfig) -> jax.Device:
    if config.devices == "cpu":
        return local_devices("cpu")[0]
    is_chosen = jax.distributed.is_initialized() or jax.config.values[_VISIBLE] != "all"
    with contextlib.nullcontext() if is_chosen else visible_cards([_card(config)]):
        found = local_devices(config.devices)
    if len(found) == 1 or found[0].platform == "cpu":
        return found[0]
    return local_devices([_card(config)])[0]


def _card(config: EngineConfig) -> int:
    if isinstance(config.devices, tuple):
        return config.devices[0]
    # Some launchers show each rank its own card only.
    shown = os.environ.get("CUDA_VISIBLE_DEVICES")
    return 0 if shown and "," not in shown else _number("LOCAL_RANK")


def _check_world(world: int, size: int) -> None:
    if world % size:
        raise ValueError(f"tensor_parallel_size={size} must divide the number of ranks, {world}")


def _check_port(host: str, port: int) -> None:
    try:
        socket.create_server((host, port)).close()
    except OSError as error:
        raise ValueError(f"cannot listen at port {port} ({error}); set distributed_port") from None


def _variable(name: str) -> str:
    value = os.environ.get(name)
    if not value:
        raise ValueError(
            f"distributed_executor_backend='external_launcher' needs the variable {name}; "
            "start the program with torchrun, or set it"
        )
    return value


def _number(name: str) -> int:
    value = _variable(name)
    if not value.isdecimal():
        raise ValueError(f"the variable {name} must be a number, not {value!r}")
    return int(value)


def _exit_if_failed() -> None:
    """JAX exits by waiting for every rank, which would hide a failure from the launcher."""
    if out_of_step.is_set() or hasattr(sys, "last_value"):  # an uncaught exception
        _exit_now()


def _exit_now() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    os._exit(1)
