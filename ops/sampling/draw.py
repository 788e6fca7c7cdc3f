"""Draws one token a row. Every argument but the logits and the keys is [rows]."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import Array

from jaxserve.ops.sampling.logits import BLOCK, Logits, mass

# What `draw` gives in place of a token.
EMPTY = -1
NOT_FINITE = -2


def draw(
    logits: Logits,
    cutoff: Array,  # see `filters`
    temperature: Array,
    greedy: Array,
    keys: Array,  # [rows, 2] uint32
    positions: Array,
    exact: bool = False,  # as in `Backend`
) -> Array:
    """Draws a block by its mass, then a token in it, each by the Gumbel-max trick.

    That takes a hundredth of the random numbers of one flat draw. They depend on the key and the
    position alone, so a sequence draws the same tokens in any batch.
    """
    blocks = logits.peaks.shape[1]

    def gumbel(key: Array, position: Array) -> Array:
        key = jax.random.fold_in(jax.random.wrap_key_data(key, impl="threefry2x32"), position)
        return jax.random.gumbel(key, (blocks + BLOCK,), jnp.float32)

    noise = jax.vmap(gumbel)(keys, positions)
    masses = mass(jnp.exp(scaled(logits.depths(), cutoff, temperature)), -1, exact)
    noisy_blocks = jnp.log(masses) + noise[:, :blocks]
    block = jnp.where(greedy[:, None], logits.peaks, noisy_blocks).argmax(1)

    values = logits.pick(block[:, None])[:, 0]
    noisy_values = scaled(logits.peak[:, None] - values, cutoff, temperature) + noise[:, blocks:]
    token = block * BLOCK + jnp.where(greedy[:, None], values, noisy_values).argmax(1)
    failure = jnp.where(logits.peak == -jnp.inf, EMPTY, NOT_FINITE)
    return jnp.where(jnp.isfinite(logits.peak), token, failure).astype(jnp.int32)


def scaled(depths: Array, cutoff: Array, temperature: Array) -> Array:
    """Unnormalised logprobs from depths [rows, ...]. The peak gets 0, so nothing overflows."""
    by_row = (slice(None),) + (None,) * (depths.ndim - 1)
    return jnp.where(depths <= cutoff[by_row], depths * (-1 / temperature[by_row]), -jnp.inf)
