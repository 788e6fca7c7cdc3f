"""Tensor parallelism: how the devices of a mesh divide the decoder between them.

Each device runs the ordinary model on its own slice of the weights: some heads, some columns of
each MLP, some of the vocabulary. The model reads its sizes off its weights, so all that it needs
besides is `ops.collectives`, to add up or join the devices' results.
"""

import math

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, Sharding, SingleDeviceSharding

from jaxserve.models.spec import ModelConfig
from jaxserve.ops.collectives import AXIS


def check_size(config: ModelConfig, size: int) -> None:
    widths = [mlp.intermediate_size for mlp in config.mlps]
    heads = f"{config.num_heads} attention heads"
    if config.experts and config.experts.shared_size:
        widths.append(config.experts.shared_size)
    most = math.gcd(config.num_heads, *widths)
    if config.delta_net:
        heads += f", its {config.delta_net.key_heads} DeltaNet key heads"
        most = math.gcd(most, config.delta_net.key_heads)
    if most % size:
        valid = ", ".join(str(other) for other in range(1, most + 1) if most % other == 0)
        raise ValueError(
            f"tensor_parallel_size={size} must divide the model's {heads} "
            f"and its MLP's width of {' and '.join(map(str, widths))}; use one of {valid}"
        )


def split(mesh: Mesh, axis: int | None) -> NamedSharding:
    """Divides an array along `axis`. With None, every device has all of it."""
    names = [] if axis is None else [None] * axis + [AXIS]
    return NamedSharding(mesh, PartitionSpec(*names))


def to_devices(array: np.ndarray | jax.Array, sharding: Sharding | None) -> jax.Array:
    """Sends each of this process's devices its own slice, and involves no other process."""
    if sharding is None or sharding.is_fully_addressable:
        return jax.device_put(array, sharding)
    # `device_put` would wait for every process, to compare arrays. Each has one device.
    ((device, index),) = sharding.addressable_devices_indices_map(array.shape).items()
    own: np.ndarray | jax.Array
    if isinstance(array, jax.Array) and not array.is_fully_addressable:
        own = array.addressable_data(0)  # a weight on its way to or from host memory
    else:
        own = array if sharding.is_fully_replicated else array[index]
    own = jax.device_put(own, SingleDeviceSharding(device, memory_kind=sharding.memory_kind))
    return jax.make_array_from_single_device_arrays(array.shape, sharding, [own])  # type: ignore[list-item]
