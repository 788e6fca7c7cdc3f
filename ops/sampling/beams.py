"""Ranks the continuations of many beam searches at once."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax


class Continuations(NamedTuple):
    parents: Array  # the row that each continues
    tokens: Array
    logprobs: Array  # of the whole beam


def rank(
    logprobs: Array,  # [rows, depth]: of each beam, if it went on with these tokens
    tokens: Array,  # [rows, depth]
    first: Array,  # [rows]: the first row of the same search, whose rows are adjacent
) -> Continuations:  # each field is [rows, depth]
    """Sorts each search's continuations within its own rows, best first."""
    rows, depth = logprobs.shape
    operands = first.repeat(depth), -logprobs.ravel(), jnp.arange(rows * depth)
    _, costs, order = lax.sort(operands, num_keys=3, is_stable=False)
    order = order.reshape(rows, depth)
    return Continuations(order // depth, tokens.ravel()[order], -costs.reshape(rows, depth))


def survivors(
    ranked: Continuations,
    first: Array,  # [rows]
    stop_ids: Array,  # [rows, any]: tokens that end a beam
) -> Continuations:  # each field is [rows]
    """Gives the ith row of a search its ith best continuation that does not end.

    If too few can go on, the spare rows shadow the best one.
    """
    rows, depth = ranked.tokens.shape
    ends = (ranked.tokens[:, :, None] == stop_ids[:, None, :]).any(axis=-1)
    goes_on = ~ends & (ranked.logprobs > -jnp.inf)
    counts = goes_on.ravel().cumsum()
    in_earlier_searches = jnp.pad(counts, (1, 0))[first * depth]

    def find(place: Array, otherwise: Array) -> Array:
        index = (counts <= (in_earlier_searches + place)[:, None]).sum(axis=1)
        is_own = first.at[index // depth].get(mode="fill", fill_value=-1) == first
        return jnp.where(is_own, index, otherwise)

    best = find(jnp.zeros_like(first), otherwise=first * depth)
    index = find(jnp.arange(rows) - first, otherwise=best)
    return Continuations(*(field.ravel()[index] for field in ranked))
