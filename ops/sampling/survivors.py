"""The tokens that a draw could have given, which a trainer needs to renormalize its own logits."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jaxserve.ops.sampling.filters import Shortlist
from jaxserve.ops.sampling.logits import Logits


class Survivors(NamedTuple):
    """The host reads `listed` in every step, and `bits` only if some row's list is too short."""

    listed: Array  # [rows, 1 + SHORTLIST]: their count, then ids, padded with -1
    bits: Array  # [rows, words] uint32: token i survived if bit i % 32 of word i // 32 is set


def survivors(logits: Logits, cutoff: Array, shortlist: Shortlist, is_wanted: Array) -> Survivors:
    """By the same comparison as the draw's. Other rows than those wanted have none."""

    def survives(values: Array) -> Array:
        is_within = logits.peak[:, None] - values <= cutoff[:, None]
        return is_within & (values > -jnp.inf) & is_wanted[:, None]

    flags = survives(logits.flat).reshape(len(cutoff), -1, 32).astype(jnp.uint32)
    bits = (flags << jnp.arange(32, dtype=jnp.uint32)).sum(axis=-1, dtype=jnp.uint32)
    counts = jnp.bitwise_count(bits).sum(axis=1, keepdims=True, dtype=jnp.int32)
    ids = jnp.where(survives(shortlist.values), shortlist.ids, -1)
    return Survivors(jnp.hstack([counts, ids]), bits)
