"""Combine the results of the tiles that one query was in."""

import jax
import jax.numpy as jnp

from jaxserve.ops.attention.tiles import Tiling

# Stands for the log of zero where -inf would give NaN: a query may see none of a tile's keys.
MASKED = -1e30


def merge(tiling: Tiling, partial: jax.Array, log_weights: jax.Array, work: jax.Array) -> jax.Array:
    """Average partial [parts, rows, kv_heads, group, head_dim] over the parts that are in use.

    log_weights [kv_heads, capacity * height] has the log2 of each softmax's sum.
    """
    parts, rows, _, group, _ = partial.shape
    sources = tiling.unpack(work).sources
    used = sources >= 0
    by_part = log_weights[:, jnp.maximum(sources, 0)[..., None] + jnp.arange(group)]
    by_part = jnp.where(used[..., None, None], jnp.moveaxis(by_part, 0, 2), MASKED)
    weights = jnp.exp2(by_part - by_part.max(axis=0))[..., None]
    # An unused part reads part 0 again: that is in the cache, and holds no stale NaN.
    results = partial[jnp.where(used, jnp.arange(parts)[:, None], 0), jnp.arange(rows)]
    return ((results * weights).sum(axis=0) / weights.sum(axis=0)).astype(partial.dtype)


def overlay(merged: jax.Array, direct: jax.Array) -> jax.Array:
    """Put merged [rows, ...] at the start of direct [tokens, ...], in place."""
    # Without the barrier XLA tries to fuse the update into the kernels, and fails to compile.
    merged, direct = jax.lax.optimization_barrier((merged, direct))
    return jax.lax.dynamic_update_slice_in_dim(direct, merged, 0, axis=0)
