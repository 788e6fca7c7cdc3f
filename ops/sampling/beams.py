"""Ranks the continuations of many beam searches at once, so that a burst can follow them."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax


class Choices(NamedTuple):
    """One continuation for each row. The rows of a search hold theirs best first."""

    parents: jax.Array  # the row that it continues
    tokens: jax.Array
    logprobs: jax.Array  # of the whole beam


def rank(
    logprobs: jax.Array,  # [rows, depth]: of each beam, if it went on with these tokens
    tokens: jax.Array,  # [rows, depth]
    first: jax.Array,  # [rows]: the first row of the same search, whose rows are adjacent
    stops: jax.Array,  # [rows, any]: tokens that end a beam
) -> tuple[Choices, Choices]:
    """The best continuations of each search, and the best of those that do not end.

    If too few can go on, the spare rows shadow the best one, at a logprob of -inf.
    """
    rows, depth = logprobs.shape
    ends = (tokens[:, :, None] == stops[:, None, :]).any(axis=-1)
    both = jnp.stack([logprobs, jnp.where(ends, -jnp.inf, logprobs)]).reshape(2, -1)
    search = jnp.broadcast_to(first.repeat(depth), both.shape)
    index = lax.broadcasted_iota(jnp.int32, both.shape, 1)
    _, costs, order = lax.sort((search, -both, index), num_keys=3, is_stable=False)

    best = first * depth  # where the sort leaves each search's continuations
    own = best + jnp.arange(rows) - first
    totals = -costs[:, own]
    picks = jnp.where(totals > -jnp.inf, order[:, own], order[:, best])
    leaders, survivors = map(Choices, picks // depth, tokens.ravel()[picks], totals)
    return leaders, survivors
