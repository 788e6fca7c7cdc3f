"""Chooses each token's experts, and lays the tokens out in tiles that have one expert each.

There is room for the worst routing, so no token is dropped and no routing changes a shape.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp


class Routing(NamedTuple):
    experts: jax.Array  # [tokens, top_k] int32
    shares: jax.Array  # [tokens, top_k] float32: what multiplies each expert's result


class Tiles(NamedTuple):
    owners: jax.Array  # [tiles]: each one's expert, or the count of experts if it is unused
    sources: jax.Array  # [tiles * height]: each row's token. Padding has token 0.
    rows: jax.Array  # [tokens, top_k]: the row of each of a token's choices
    used: jax.Array  # [1]: the tiles that have an expert, which come first


def route(
    logits: jax.Array,  # [tokens, experts] float32
    top_k: int,
    normalize: bool,  # whether a token's shares add up to one
    replayed: jax.Array | None = None,  # [tokens, top_k]: experts to use, where not negative
) -> Routing:
    chosen, experts = jax.lax.top_k(logits, top_k)
    if replayed is not None:
        experts = jnp.where(replayed < 0, experts, replayed)
        chosen = jnp.take_along_axis(logits, experts, axis=1)
    if not normalize:
        return Routing(experts, jnp.exp(chosen - jax.nn.logsumexp(logits, axis=1, keepdims=True)))
    # Column by column, since each reduction would be a kernel.
    weights = jnp.exp(chosen - functools.reduce(jnp.maximum, chosen.T)[:, None])
    return Routing(experts, weights / functools.reduce(jnp.add, weights.T)[:, None])


def most_tiles(choices: int, count: int, height: int) -> int:
    """Each of the `count` experts that is in use may leave all but one row of a tile empty."""
    return (choices + min(count, choices) * (height - 1)) // height


def lay_out(experts: jax.Array, count: int, height: int) -> Tiles:
    """Tiles of `height` rows, for the choices [tokens, top_k] among `count` experts."""
    tiles = most_tiles(experts.size, count, height)
    if len(experts) == 1:  # Each choice has a tile to itself.
        rows = jnp.int32([range(0, tiles * height, height)])
        return Tiles(experts[0], jnp.zeros(tiles * height, jnp.int32), rows, jnp.int32([tiles]))
    is_chosen = (experts[:, :, None] == jnp.arange(count)).any(axis=1)
    so_far = jnp.cumsum(is_chosen, axis=0, dtype=jnp.int32)  # [tokens, count]
    needed = (so_far[-1] + height - 1) // height
    ends = jnp.cumsum(needed)
    first_rows = (ends - needed) * height
    rows = jnp.take_along_axis(first_rows + so_far - 1, experts, axis=1, mode="clip")
    tokens = jnp.arange(len(experts), dtype=jnp.int32)[:, None]
    return Tiles(
        owners=(jnp.arange(tiles)[:, None] >= ends).sum(axis=1, dtype=jnp.int32),
        sources=jnp.zeros(tiles * height, jnp.int32).at[rows].set(tokens),
        rows=jax.lax.optimization_barrier(rows),
        used=ends[-1:],
    )
