"""Logits in blocks. Knowing each block's peak, most work can skip most of the vocabulary."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxserve.ops.exact.arithmetic import sum_of_fractions

BLOCK = 128


class Logits(NamedTuple):
    values: jax.Array  # [rows, blocks, BLOCK] float32, padded with -inf
    peaks: jax.Array  # [rows, blocks]

    @classmethod
    def of(cls, values: jax.Array) -> Logits:
        """From [rows, vocabulary]."""
        rows, vocabulary = values.shape
        padded = jnp.pad(values, ((0, 0), (0, -vocabulary % BLOCK)), constant_values=-jnp.inf)
        blocks = padded.reshape(rows, -1, BLOCK)
        # Before jax 0.12, a large maximum on a CPU skips NaN, which would then go unreported.
        checked = lax.platform_dependent(
            blocks, cpu=lambda x: jnp.where(jnp.isnan(x), jnp.inf, x), default=lambda x: x
        )
        return cls(blocks, checked.max(axis=-1))

    @property
    def flat(self) -> jax.Array:
        return self.values.reshape(len(self.values), -1)

    @property
    def peak(self) -> jax.Array:
        return self.peaks.max(axis=-1)

    def depths(self) -> jax.Array:
        """[rows, blocks, BLOCK]: how far each logit lies below its row's peak."""
        return self.peak[:, None, None] - self.values

    def pick(self, blocks: jax.Array) -> jax.Array:
        """The values of the blocks [rows, count], as [rows, count, BLOCK]."""
        return jnp.take_along_axis(self.values, blocks[..., None], axis=1, mode="clip")


def mass(
    weights: jax.Array, axis: int | tuple[int, ...], exact: bool, keepdims: bool = False
) -> jax.Array:
    """The sum of weights from 0 to 1. If `exact`, a row's does not depend on the count of rows."""
    if not exact:
        return weights.sum(axis=axis, keepdims=keepdims)
    total = sum_of_fractions(weights, axis)
    return jnp.expand_dims(total, axis) if keepdims else total


def top_k(logits: Logits, k: int) -> tuple[jax.Array, jax.Array]:
    """The k largest values and their ids, best first; k is at most the padded vocabulary.

    They all lie in the k blocks with the highest peaks, so nothing else is sorted. If those blocks
    still hold many values, the same is done again with blocks of 8.
    """
    rows, count, size = logits.values.shape
    _, blocks = _top(logits.peaks, min(k, count))
    within = logits.pick(blocks).reshape(rows, -1)
    if size > 8 and within.shape[1] > 1024:
        finer = within.reshape(rows, -1, 8)
        values, indices = top_k(Logits(finer, finer.max(axis=-1)), k)
    else:
        values, indices = _top(within, k)
    block = jnp.take_along_axis(blocks, indices // size, 1, mode="clip")
    return values, block * size + indices % size


def _top(values: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    if k == 1:
        return values.max(axis=1, keepdims=True), values.argmax(axis=1, keepdims=True)
    best, indices = lax.top_k(values, k)
    return best, indices
