"""Starts or joins Ray, and says what a replica asks of it. Needs `jaxserve[ray]`."""

from __future__ import annotations

import os
from typing import Any

import ray
from ray._private import ray_constants

from jaxserve.config import EngineConfig

__all__ = ["connect"]

# The cluster that each address led to. Ray keeps only its own spelling, with the host resolved.
_resolved: dict[str, str] = {}


def connect(address: str | None = None) -> None:
    """Joins the cluster at `address` or $RAY_ADDRESS. With neither, starts a private one.

    That one listens on loopback and reports no usage. A connection made earlier is kept.
    """
    if ray.is_initialized():
        joined = ray.get_runtime_context().gcs_address
        if address not in (None, "auto") and _resolved.get(address, address) != joined:
            raise ValueError(f"address={address!r} was given, but Ray is connected to {joined}")
    elif address := address or os.environ.get("RAY_ADDRESS"):
        ray.init(address)
        _resolved[address] = ray.get_runtime_context().gcs_address
    else:
        # Ray's only switch for loopback is this variable, which it has read by now.
        os.environ[ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR] = "0"
        ray_constants.ENABLE_RAY_CLUSTER = False
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        ray.init("local", include_dashboard=False)


def place_replicas(
    model: str, options: dict[str, Any], replicas: int | None, address: str | None
) -> tuple[int, dict[str, int]]:
    """Checks the engine's options and connects. Gives the replicas' number, and what each takes."""
    config = EngineConfig.from_options(model, **options)
    if replicas is not None and (type(replicas) is not int or replicas < 1):
        raise ValueError(f"replicas must be an integer from 1, not {replicas!r}")
    if isinstance(config.devices, tuple) or config.distributed_executor_backend:
        raise ValueError(
            "Ray gives each replica its GPUs: leave out distributed_executor_backend, and let "
            'devices be "cpu" or "gpu"'
        )
    if config.seed is not None:
        raise ValueError("seed would make all replicas draw alike; give the requests a seed")
    connect(address)
    gpus = int(ray.cluster_resources().get("GPU", 0))
    size = config.tensor_parallel_size
    if config.devices == "cpu" or (config.devices is None and not gpus):
        return replicas or 1, {"num_cpus": 1}
    replicas = replicas or max(1, gpus // size)
    if replicas * size > gpus:
        raise ValueError(
            f"replicas={replicas} of tensor_parallel_size={size} need {replicas * size} GPUs, "
            f"and Ray has {gpus}"
        )
    return replicas, {"num_cpus": 1, "num_gpus": size}
