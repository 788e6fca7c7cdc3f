"""Combine the results of the tiles that one query was in."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

# The score of a hidden key. It is finite so that a query which sees none of a tile's keys gets a
# result of no weight, where -inf would give NaN.
MASKED = -1e30


class Results(NamedTuple):
    """What a kernel writes. Whatever no tile covers is uninitialised."""

    partial: jax.Array  # [parts, rows, kv_heads, group, head_dim], for the first `rows` tokens.
    log_weights: jax.Array  # [capacity, kv_heads, >= tile_tokens * group]: log2 of softmax's sum.
    direct: jax.Array | None  # [tokens, kv_heads, group, head_dim], for the tokens after those.


def merge(results: Results, sources: jax.Array, tile_tokens: int) -> jax.Array:
    """Average the parts that sources [parts, rows] names; [tokens, kv_heads, group, head_dim]."""
    parts, rows, kv_heads, group, _ = results.partial.shape
    used = sources >= 0
    tile, place = jnp.divmod(jnp.maximum(sources, 0), tile_tokens)
    by_query = results.log_weights[..., : tile_tokens * group].reshape(
        -1, kv_heads, tile_tokens, group
    )
    log_weights = by_query.at[tile, :, place].get(mode="promise_in_bounds")
    log_weights = jnp.where(used[..., None, None], log_weights, MASKED)
    # An unused part reads part 0 again: that is in the cache, and holds no stale NaN.
    part = jnp.where(used, jnp.arange(parts)[:, None], 0)
    partial = results.partial.at[part, jnp.arange(rows)].get(mode="promise_in_bounds")

    # Sums written out term by term fuse into one kernel; each reduction would be a launch.
    peak = functools.reduce(lax.max, jnp.unstack(log_weights))
    weights = jnp.exp2(log_weights - peak)
    total = functools.reduce(lax.add, jnp.unstack(weights))
    weighted = functools.reduce(lax.add, jnp.unstack(partial * weights[..., None]))
    merged = (weighted / total[..., None]).astype(partial.dtype)
    if results.direct is None:
        return merged
    return lax.dynamic_update_slice_in_dim(results.direct, merged, 0, axis=0)
