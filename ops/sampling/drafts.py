"""Speculation that changes no sample: guessing the next tokens from text, and checking guesses.

Every position is drawn as usual. A draft only saves a step, and does so if it is the token drawn.
"""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

REJECTED = -3  # in place of a token that was drawn after a wrong draft
NO_DRAFT = -4  # expected of a draw that no draft follows
LOOKBACK = 4096  # the latest tokens of a sequence, in which matches are sought
SOURCES = 8  # texts that a row searches: its own, and those of its siblings


class Verdict(NamedTuple):
    """Every field is [rows]."""

    tokens: Array  # as drawn, or REJECTED
    is_last: Array  # whether its sequence goes on from this row's token
    accepted: Array  # how many of its sequence's drafts were right


def check(tokens: Array, expected: Array, slots: Array, positions: Array) -> Verdict:
    """`expected` is the draft that the model was given at each row's position. All are [rows]."""
    same_sequence = slots[:, None] == slots
    missed = tokens != expected
    rejected = (same_sequence & missed & (positions < positions[:, None])).any(axis=1)
    accepted = (same_sequence & ~missed & ~rejected).sum(axis=1, dtype=jnp.int32)
    return Verdict(jnp.where(rejected, REJECTED, tokens), missed & ~rejected, accepted)


def propose(
    texts: Array,  # [rows, width]: each row's latest tokens, padded on the left with -1
    families: Array,  # [rows]: equal for siblings
    is_last: Array,  # [rows]: whether others may search this row's text
    count: int,
    shortest_match: int,
    longest_match: int,
) -> Array:
    """[rows, count]: what followed the best earlier match of the end of each row's text.

    The longest match is best, then one in the row's own text, and then the latest.
    """
    rows, width = texts.shape
    sources = _sources(families, is_last)
    padded = jnp.pad(texts, ((0, 0), (longest_match, 0)), constant_values=-1)
    searched = padded[sources]

    # Entry i is for the match that ends just before token i.
    matches = jnp.ones((rows, sources.shape[1], width), bool)
    lengths = jnp.zeros(matches.shape, jnp.int32)
    for back in range(1, longest_match + 1):
        start = longest_match - back
        matches &= searched[..., start : start + width] == padded[:, -back, None, None]
        lengths += matches
    lengths = jnp.where(lengths >= shortest_match, lengths, 0)

    nearness = SOURCES - 1 - jnp.arange(sources.shape[1])[:, None]
    best = ((lengths * SOURCES + nearness) * width + jnp.arange(width)).max(axis=(1, 2))
    rank, first = jnp.divmod(best[:, None], width)
    source = jnp.take_along_axis(sources, SOURCES - 1 - rank % SOURCES, axis=1)
    # A match near the end has little after it. Repeating that little continues a loop.
    places = first + jnp.arange(count) % (width - first)
    return jnp.maximum(texts[source, places], 0)


def _sources(families: Array, is_last: Array) -> Array:
    """[rows, sources]: each row itself, then the next siblings round the batch, over and over."""
    rows = len(families)
    around = (jnp.arange(rows)[:, None] + jnp.arange(rows)) % rows
    is_sibling = (families[around] == families[:, None]) & is_last[around]
    ranks = is_sibling.at[:, 0].set(True).cumsum(axis=1, dtype=jnp.int32)
    wanted = jnp.arange(min(SOURCES, rows)) % ranks[:, -1:]
    distances = (ranks[:, None, :] <= wanted[..., None]).sum(axis=-1)
    return jnp.take_along_axis(around, distances, axis=1)
