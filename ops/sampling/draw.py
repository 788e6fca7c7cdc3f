"""Exact sampling without sorting the vocabulary.

Top-k, top-p and min-p each keep the tokens down to some depth below the row's peak. So a filter
is one number a row, its *reach*, and filters combine by taking the least. Tokens that tie with the
last one kept are kept too. Every argument but the logits is [rows].
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import lax

from jaxserve.ops.sampling.logits import BLOCK, Logits

SHORTLIST = 64  # the greatest top-k that `shortlist_reach` serves
EMPTY, NOT_FINITE = -1, -2  # what `draw` gives in place of a token


def shortlist_reach(
    values: jax.Array, temperature: jax.Array, k: jax.Array, p: jax.Array
) -> jax.Array:
    """Top-k and then top-p, from the best logits [rows, SHORTLIST], best first.

    Rows without 0 < k <= SHORTLIST get infinity.
    """
    depths = values[:, :1] - values
    listed = jnp.arange(SHORTLIST) < k[:, None]
    weights = jnp.where(listed, jnp.exp(-depths / temperature[:, None]), 0)
    # Summing by hand keeps this in one kernel, where a cumulative sum would take several.
    earlier = jnp.tri(SHORTLIST, k=-1, dtype=bool)
    ahead = jnp.where(earlier, weights[:, None, :], 0).sum(axis=-1)
    in_nucleus = (ahead < (p * weights.sum(axis=1))[:, None]) | (p[:, None] >= 1)
    reach = jnp.where(listed & in_nucleus, depths, 0).max(axis=1)
    return jnp.where((k > 0) & (k <= SHORTLIST), reach, jnp.inf)


def search_reach(
    logits: Logits, reach: jax.Array, temperature: jax.Array, goal: jax.Array, unroll: bool = False
) -> jax.Array:
    """Shortens `reach` to the least that meets `goal`, for any top-k or top-p.

    A goal above 1 is a count of tokens, one below 1 a share of the probability within reach, and
    exactly 1 leaves the row alone. Non-negative floats are ordered like their bits, so the answer
    is built three bits at a time, in eleven passes over the logits.
    """

    def weigh(limits: list[jax.Array]) -> list[jax.Array]:
        depths = logits.peak[:, None] - logits.flat
        weights = jnp.where(goal[:, None] > 1, 1, jnp.exp(-depths / temperature[:, None]))
        weights = jnp.where(depths <= reach[:, None], weights, 0)
        bits = depths.view(jnp.uint32)
        return [jnp.where(bits < limit[:, None], weights, 0).sum(axis=1) for limit in limits]

    infinity = jnp.full_like(reach, jnp.inf).view(jnp.uint32)
    target = jnp.where(goal > 1, goal, goal * weigh([infinity])[0])

    def refine(found: jax.Array, shift: jax.Array) -> tuple[jax.Array, None]:
        above = weigh([found + (jnp.uint32(digit) << shift) for digit in range(1, 8)])
        digit = jnp.sum(jnp.stack(above) < target, axis=0, dtype=jnp.uint32)
        return jnp.minimum(found + (digit << shift), infinity), None

    shifts = jnp.array([*range(28, 0, -3), 0], jnp.uint32)
    found, _ = lax.scan(refine, jnp.zeros_like(infinity), shifts, unroll=unroll)
    return jnp.where(goal == 1, reach, jnp.minimum(reach, found.view(jnp.float32)))


def draw(
    logits: Logits,
    reach: jax.Array,
    temperature: jax.Array,
    greedy: jax.Array,
    keys: jax.Array,  # [rows, 2] uint32
    positions: jax.Array,
) -> jax.Array:
    """Draws a block by its mass, then a token in it, each by the Gumbel-max trick.

    That takes a hundredth of the random numbers of one flat draw. They depend on the key and the
    position alone, so a sequence draws the same tokens in any batch.
    """
    blocks = logits.peaks.shape[1]

    def gumbel(key: jax.Array, position: jax.Array) -> jax.Array:
        key = jax.random.fold_in(jax.random.wrap_key_data(key, impl="threefry2x32"), position)
        return jax.random.gumbel(key, (blocks + BLOCK,), jnp.float32)

    noise = jax.vmap(gumbel)(keys, positions)
    masses = jnp.exp(scaled(logits.depths(), reach, temperature)).sum(axis=-1)
    block = jnp.where(greedy[:, None], logits.peaks, jnp.log(masses) + noise[:, :blocks]).argmax(1)
    values = logits.pick(block[:, None])[:, 0]
    noisy = scaled(logits.peak[:, None] - values, reach, temperature) + noise[:, blocks:]
    token = block * BLOCK + jnp.where(greedy[:, None], values, noisy).argmax(1)
    failure = jnp.where(logits.peak == -jnp.inf, EMPTY, NOT_FINITE)
    return jnp.where(jnp.isfinite(logits.peak), token, failure).astype(jnp.int32)


def scaled(depths: jax.Array, reach: jax.Array, temperature: jax.Array) -> jax.Array:
    """Unnormalised logprobs from depths [rows, ...]. The peak gets 0, so nothing overflows."""
    by_row = (slice(None),) + (None,) * (depths.ndim - 1)
    return jnp.where(depths <= reach[by_row], depths * (-1 / temperature[by_row]), -jnp.inf)
