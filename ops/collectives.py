"""What the devices of a mesh send each other inside a program. On one device, nothing."""

import jax

AXIS = "tensor_parallel"  # the mesh's only axis


def sum_shards(x: jax.Array) -> jax.Array:
    """An all-reduce."""
    return jax.lax.psum(x, AXIS) if is_divided() else x


def join_shards(x: jax.Array, axis: int) -> jax.Array:
    """An all-gather."""
    return jax.lax.all_gather(x, AXIS, axis=axis, tiled=True) if is_divided() else x


def shard_start(length: int) -> jax.Array | int:
    """Where this device's slice begins, if each has `length` entries."""
    return jax.lax.axis_index(AXIS) * length if is_divided() else 0


def is_divided() -> bool:
    mesh = jax.sharding.get_abstract_mesh()
    return AXIS in mesh.manual_axes and mesh.shape[AXIS] > 1
