"""Exact attention's arithmetic, which its kernels share, and its tiles.

The keys are cut into *segments* at fixed positions. A query's softmax is summed over each segment
from nothing, and those sums are then folded from left to right. So whoever computes a segment, in
whatever tile, the query's result has the same bits.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxserve.ops.attention.tiles import BLOCK, Tile, Tiling, enumerate_ranges
from jaxserve.ops.attention.window import WindowTiling

# Where each segment starts: every 256 keys up to 2,048, and then four times in each doubling.
# Shorter ones let more of a prefix be shared and a lone sequence spread wider, but add to the fold.
STARTS = (0, 256, 512, 768, *(n << shift for shift in range(8, 15) for n in (4, 5, 6, 7)))
SEGMENTS = len(STARTS)
_STARTS = np.array(STARTS, np.int32)
_NO_END = 2**30

Across = Callable[[jax.Array], jax.Array]  # repeats a number for each query across its output


class Sums(NamedTuple):
    """A softmax over some keys, in float32. Both sums are in units of 2 ** exponent."""

    output: jax.Array  # [queries, head_dim]: of the weighted values
    total: jax.Array  # [queries]: of the weights
    exponent: jax.Array  # [queries]: a whole number

    @classmethod
    def of(cls, output: jax.Array, total: jax.Array, peak: jax.Array, across: Across) -> Sums:
        """From sums in units of 2 ** peak."""
        exponent = jnp.round(peak)
        factor = jnp.exp2(peak - exponent)
        return cls(_fenced(output * across(factor)), _fenced(total * factor), exponent)

    def fold(self, later: Sums, across: Across) -> Sums:
        """Every product here is exact, so fusing it into a multiply-add changes no bits."""
        exponent = jnp.maximum(self.exponent, later.exponent)
        first = _power_of_two(self.exponent - exponent)
        second = _power_of_two(later.exponent - exponent)
        output = self.output * across(first) + later.output * across(second)
        return Sums(output, self.total * first + later.total * second, exponent)

    def mean(self, across: Across) -> jax.Array:
        return self.output * across(1 / self.total)


def _fenced(x: jax.Array) -> jax.Array:
    """Clears the last bit, so that no compiler can join the product x to what follows it."""
    return lax.bitcast_convert_type(lax.bitcast_convert_type(x, jnp.int32) & -2, jnp.float32)


def _power_of_two(exponent: jax.Array) -> jax.Array:
    """For whole numbers up to 0. `exp2` is only approximate."""
    biased = (jnp.maximum(exponent, -127.0) + 127.0).astype(jnp.int32)
    return lax.bitcast_convert_type(biased * (1 << 23), jnp.float32)


def segment_of(key: jax.Array) -> jax.Array:
    return functools.reduce(jnp.add, ((key >= start).astype(jnp.int32) for start in STARTS[1:]))


def segment_end(key: jax.Array) -> jax.Array:
    """One past the last key of the segment that `key` is in."""
    end = jnp.int32(_NO_END)
    for start in reversed(STARTS[1:]):
        end = jnp.where(key < start, start, end)
    return end


@dataclass(frozen=True)
class ExactTiling(Tiling):
    """Keys are split and shared only where a segment starts.

    A query's first tile, that of level 0, folds its segments itself and leaves the result as part
    0. Any other tile leaves a part for each of its segments, under the segment's number, and
    `Tile.part` is the first of those. The merge folds them onto part 0.

    A source is the tile's first token * height + the query's first row in the tile.
    """

    @property
    def resumes_offset(self) -> int:
        """Where the work has, for each of `rows` tokens, the first segment after its part 0."""
        return super().sources_end

    @property
    def positions_offset(self) -> int:
        """Where it has their positions, from which follow their last segments."""
        return self.resumes_offset + self.rows

    @property
    def sources_end(self) -> int:
        return self.positions_offset + self.rows

    def _moved(self, steps: Any) -> list[tuple[slice, Any]]:
        positions = slice(self.positions_offset, self.sources_end)
        return [*super()._moved(steps), (positions, steps[: self.rows])]

    def _common_keys(self, positions: np.ndarray, table: np.ndarray) -> np.ndarray:
        return _STARTS[_segments(super()._common_keys(positions, table))]

    def _split_keys(self, whole: np.ndarray) -> np.ndarray:
        tile = Tile(*whole)
        blocks = (tile.stop - tile.start + (BLOCK - 1)) // BLOCK
        mergeable = tile.token + tile.tokens <= self.rows
        pieces = np.where(mergeable, -(-blocks // self._block_limit(blocks)), 1)
        tile.part[:] = _segments(tile.start)
        if pieces.max() == 1:
            return whole

        # Of each tile's segments, those are kept that are the first to start in an even piece.
        index, place = enumerate_ranges(_segments(tile.stop - 1) + 1 - tile.part)
        segments = tile.part[index] + place
        starts = np.maximum(_STARTS[segments], tile.start[index])
        piece = (starts - tile.start[index]) // BLOCK * pieces[index] // blocks[index]
        is_kept = (place == 0) | (piece != np.roll(piece, 1))
        tiles = whole.take(index[is_kept], axis=1)
        tile = Tile(*tiles)
        is_later = place[is_kept] > 0
        tile.start[:] = starts[is_kept]
        tile.stop[:-1] = np.where(is_later[1:], tile.start[1:], tile.stop[:-1])
        tile.part[:] = segments[is_kept]
        tile.level[:] += is_later
        return tiles

    def _list_sources(self, tile: Tile, work: np.ndarray) -> None:
        index, place = self._merged_queries(tile)
        token = tile.token[index] + place
        is_later = tile.level[index] > 0
        part = tile.part[index] * is_later

        # A segment belongs to the last tile that starts at or before it.
        bound = self.rows * self.height
        ranked = np.zeros((self.parts, self.rows), np.int32)
        ranked[part, token] = part * bound + tile.token[index] * self.height + place * self.group
        self.unpack(work).sources[:] = np.maximum.accumulate(ranked) % bound

        resumes = work[self.resumes_offset : self.positions_offset]
        resumes[:] = SEGMENTS
        np.minimum.at(resumes, token[is_later], part[is_later])
        # A shared tile's position is not its queries' own, which the tile of their last key has.
        is_last = (tile.stop - tile.position == tile.tokens)[index]
        positions = work[self.positions_offset : self.sources_end]
        positions[token[is_last]] = (tile.position[index] + place)[is_last]


@dataclass(frozen=True)
class ExactWindowTiling(WindowTiling, ExactTiling):
    """Its tiles start at a whole block, so that a key has the same place in every query's."""

    @property
    def _alignment(self) -> int:
        return BLOCK

    def _split_from(self, origins: np.ndarray, whole: np.ndarray) -> np.ndarray:
        return self._split_keys(whole)


def _segments(keys: np.ndarray) -> np.ndarray:
    return _STARTS.searchsorted(keys, side="right") - 1
