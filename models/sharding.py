"""Tensor parallelism: how the devices of a mesh divide the decoder between them.

Each device runs the ordinary model on its own slice of the weights: some heads, some columns of
each MLP, some of the vocabulary. The model reads its sizes off its weights, so all that it needs
besides is to add up or join the devices' results. On one device, that is nothing.
"""

import math

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding, SingleDeviceSharding

from jaxserve.models.config import ModelConfig

AXIS = "tensor_parallel"  # the mesh's only axis


def check_size(config: ModelConfig, size: int) -> None:
    most = math.gcd(config.num_heads, config.intermediate_size)
    if most % size:
        valid = ", ".join(str(other) for other in range(1, most + 1) if most % other == 0)
        raise ValueError(
            f"tensor_parallel_size={size} must divide the model's {config.num_heads} attention "
            f"heads and its MLP's width of {config.intermediate_size}; use one of {valid}"
        )


def stored_kv_heads(config: ModelConfig, size: int) -> int:
    """KV heads on all devices together. They are repeated until each device has whole ones."""
    return math.lcm(config.num_kv_heads, size)


def split(mesh: Mesh, axis: int | None) -> NamedSharding:
    """Divides an array along `axis`. With None, every device has all of it."""
    return NamedSharding(mesh, PartitionSpec(*([] if axis is None else [None] * axis + [AXIS])))


def place(array: np.ndarray | jax.Array, sharding: Sharding | None) -> jax.Array:
    """Sends each of this process's devices its own slice, and involves no other process."""
    if sharding is None or sharding.is_fully_addressable:
        return jax.device_put(array, sharding)
    # `device_put` would wait for every process, to compare arrays. Each has one device.
    ((device, index),) = sharding.addressable_devices_indices_map(array.shape).items()
    own: np.ndarray | jax.Array
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        own = array.addressable_data(0)  # a weight that is being parked, or brought back
    else:
        own = array if sharding.is_fully_replicated else array[index]
    own = jax.device_put(own, SingleDeviceSharding(device, memory_kind=sharding.memory_kind))
    return jax.make_array_from_single_device_arrays(array.shape, sharding, [own])  # type: ignore[list-item]


# For use inside a program


def sum_shards(x: jax.Array) -> jax.Array:
    """An all-reduce."""
    return jax.lax.psum(x, AXIS) if _is_divided() else x


def join_shards(x: jax.Array, axis: int) -> jax.Array:
    """An all-gather."""
    return jax.lax.all_gather(x, AXIS, axis=axis, tiled=True) if _is_divided() else x


def shard_start(length: int) -> jax.Array | int:
    """Where this device's slice begins, if each has `length` entries."""
    return jax.lax.axis_index(AXIS) * length if _is_divided() else 0


def _is_divided() -> bool:
    mesh = jax.sharding.get_abstract_mesh()
    return AXIS in mesh.manual_axes and mesh.shape[AXIS] > 1
