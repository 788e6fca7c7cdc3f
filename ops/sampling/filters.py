"""Exact top-k and top-p without sorting the vocabulary.

A token's *depth* is how far its logit lies below its row's peak. Top-k, top-p and min-p each keep
the tokens down to some depth, so a filter is one number a row, its *cutoff*, and filters combine
by taking the least. Tokens that tie with the last one kept are kept too, as in transformers.

Most cutoffs lie among a row's best few logits, its *shortlist*. The others are found by a search.
Which of the two serves a row depends on that row alone.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxserve.ops.sampling.control import compute_if, update_if
from jaxserve.ops.sampling.logits import Logits, mass, top_k

SHORTLIST = 128  # twice the widest beam search
HALF_LIST = 64  # half the cost, and enough for the usual top-k
SEARCH_ROWS = 64  # searched at a time


class Shortlist(NamedTuple):
    values: Array  # [rows, SHORTLIST], best first; -inf past what the batch needs
    ids: Array


def apply(
    logits: Logits, temperature: Array, k: Array, p: Array, is_beam: Array, exact: bool = False
) -> tuple[Array, Shortlist]:
    """The cutoff of top-k and then top-p, and the shortlist, which holds a beam's candidates.

    Every argument but the logits and `exact` is [rows].
    """
    shape = len(k), SHORTLIST
    blank = Shortlist(jnp.full(shape, -jnp.inf, jnp.float32), jnp.zeros(shape, jnp.int32))
    no_cutoff = jnp.full(len(k), jnp.inf, jnp.float32)
    goals = jnp.stack([k, p])
    has_goal = jnp.stack([k > 0, p < 1])

    def filtered() -> tuple[Array, Shortlist]:
        """Serves the usual top-k. The rest is behind one branch, since a skipped one costs time."""
        shortlist = _shortlist(logits, HALF_LIST)
        cutoff, is_found = _cutoff_in_shortlist(shortlist.values, temperature, k, p, exact)
        is_done = ~has_goal.any(axis=0) | (is_found & (k > 0) & (k < HALF_LIST))
        cutoff = jnp.where(is_found, cutoff, jnp.inf)
        return update_if((~is_done | is_beam).any(), filtered_further, (cutoff, shortlist))

    def filtered_further(so_far: tuple[Array, Shortlist]) -> tuple[Array, Shortlist]:
        needs_all = (is_beam | (_list_length(k) == SHORTLIST)).any()
        shortlist = compute_if(needs_all, partial(_shortlist, logits, SHORTLIST), so_far[1])
        whole = compute_if(((k == 0) & (p < 1)).any(), whole_mass, no_cutoff)
        cutoff, is_found = _cutoff_in_shortlist(shortlist.values, temperature, k, p, exact, whole)
        cutoff = jnp.where(is_found, cutoff, jnp.inf)
        pending = has_goal & ~is_found
        return _search_rows(logits, cutoff, temperature, goals, pending, exact), shortlist

    def whole_mass() -> Array:
        return mass(jnp.exp(-logits.depths() / temperature[:, None, None]), (1, 2), exact)

    return compute_if(has_goal.any() | is_beam.any(), filtered, (no_cutoff, blank))


def _shortlist(logits: Logits, length: int) -> Shortlist:
    values, ids = top_k(logits, length)
    padding = (0, 0), (0, SHORTLIST - length)
    return Shortlist(jnp.pad(values, padding, constant_values=-jnp.inf), jnp.pad(ids, padding))


def _list_length(k: Array) -> Array:
    """How much of the shortlist a row uses. It needs one entry past its kth, to see any tie."""
    return jnp.where((k >= HALF_LIST) & (k < SHORTLIST), SHORTLIST, HALF_LIST)


def _cutoff_in_shortlist(
    best: Array,
    temperature: Array,
    k: Array,
    p: Array,
    exact: bool,
    whole: Array | float = jnp.inf,  # the mass of the vocabulary, for a top-p with no top-k
) -> tuple[Array, Array]:
    """The cutoff of each row, and whether the shortlist held enough to tell."""
    length = _list_length(k)
    rank = jnp.arange(SHORTLIST)
    depths = best[:, :1] - best
    kth = jnp.where(rank < k[:, None], depths, 0).max(axis=1)
    last = jnp.where(rank < length[:, None], depths, 0).max(axis=1)
    listed = (rank < length[:, None]) & ((depths <= kth[:, None]) | (k[:, None] == 0))
    weights = jnp.where(listed, jnp.exp(-depths / temperature[:, None]), 0)
    listed_mass = mass(weights, 1, exact)
    target = p * jnp.where(k > 0, listed_mass, whole)
    # Summing by hand keeps this in one kernel, where a cumulative sum would take several.
    ahead = mass(jnp.where(rank < rank[:, None], weights[:, None, :], 0), -1, exact)
    in_nucleus = (ahead < target[:, None]) | (p[:, None] >= 1)
    cutoff = jnp.where(listed & in_nucleus, depths, 0).max(axis=1)

    holds_top_k = (k < length) & ((kth < last) | (kth == jnp.inf))
    holds_nucleus = (p < 1) & (listed_mass >= target)
    return cutoff, jnp.where(k > 0, holds_top_k, holds_nucleus)


def _search_rows(
    logits: Logits,
    cutoff: Array,
    temperature: Array,
    goals: Array,  # [2, rows]: top-k, then top-p
    pending: Array,  # [2, rows]: the goals that are still to be met
    exact: bool,
) -> Array:
    """Searches the pending rows a batch at a time, so that the cost follows their number."""
    rows = len(cutoff)
    batch = min(rows, SEARCH_ROWS)

    def search_batch(state: tuple[Array, Array]) -> tuple[Array, Array]:
        cutoff, pending = state
        by_count = pending[0].any()  # Top-p applies to what top-k has left.
        stage = jnp.where(by_count, 0, 1)
        # Entry i is the index of the ith pending row, or `rows` if there are no more.
        chosen = (pending[stage].cumsum() <= jnp.arange(batch)[:, None]).sum(axis=1)
        pick = partial(jnp.take, indices=chosen, axis=0, mode="clip")
        depths = pick(logits.peak)[:, None] - pick(logits.flat)
        settings = pick(cutoff), pick(temperature), pick(goals[stage])
        found = _search(depths, *settings, by_count, exact)
        cutoff = cutoff.at[chosen].set(found, mode="drop")
        return cutoff, pending.at[stage, chosen].set(False, mode="drop")

    return lax.while_loop(lambda state: state[1].any(), search_batch, (cutoff, pending))[0]


def _search(
    depths: Array, cutoff: Array, temperature: Array, goal: Array, by_count: Array, exact: bool
) -> Array:
    """The least cutoff that keeps `goal` tokens, or that share of the mass within `cutoff`.

    Non-negative floats are ordered like their bits, so the answer is built three bits at a time,
    in eleven passes over depths [rows, vocabulary].
    """

    def weigh(limits: list[Array]) -> Array:
        weights = jnp.where(by_count, 1, jnp.exp(-depths / temperature[:, None]))
        weights = jnp.where(depths <= cutoff[:, None], weights, 0)
        bits = depths.view(jnp.uint32)
        within = (jnp.where(bits < limit[:, None], weights, 0) for limit in limits)
        if exact:
            return jnp.stack([mass(x, 1, exact) for x in within])
        # In two stages of our own, since XLA's second stage would be a kernel for each limit.
        return jnp.stack([x.reshape(len(x), 32, -1).sum(axis=2) for x in within]).sum(axis=2)

    infinity = jnp.full_like(cutoff, jnp.inf).view(jnp.uint32)
    target = jnp.where(by_count, goal, goal * weigh([infinity])[0])

    def add_digit(step: Array, found: Array) -> Array:
        shift = jnp.maximum(28 - 3 * step, 0).astype(jnp.uint32)
        above = weigh([found + (jnp.uint32(digit) << shift) for digit in range(1, 8)])
        digit = jnp.sum(above < target, axis=0, dtype=jnp.uint32)
        return jnp.minimum(found + (digit << shift), infinity)

    found = lax.fori_loop(0, 11, add_digit, jnp.zeros_like(infinity))
    return jnp.minimum(cutoff, found.view(jnp.float32))
