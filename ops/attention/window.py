"""Tiles for a layer with a sliding window. They start at the page in which the window does."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from jaxserve.ops.attention.tiles import Tile, Tiling, enumerate_ranges


@dataclass(frozen=True)
class WindowTiling(Tiling):
    """Its work also has the first key that each query sees.

    A tile cannot say that, since the rows that share a prefix are each at their own position.
    """

    window: int  # The keys that a query sees, its own included.

    @classmethod
    def of(cls, tiling: Tiling, window: int) -> Self:
        return cls(**dataclasses.asdict(tiling), window=window)

    @property
    def first_seen_offset(self) -> int:
        """Where the first keys are in the work. Each of a query's rows in a tile has an entry."""
        return self.sources_end

    @property
    def work_size(self) -> int:
        # A tile reads a whole height of entries, even if it starts at the last token.
        return super().work_size + self.tokens * self.group + self.height

    def first_seen(self, work: Any) -> Any:
        """A view [tokens * group + height]. It is negative until a window has filled."""
        return work[self.first_seen_offset : -1]

    @property
    def _alignment(self) -> int:
        """Tiles start at a multiple of this."""
        return self.page_size

    def _moved(self, steps: Any) -> list[tuple[slice, Any]]:
        start = self.first_seen_offset
        first_seen = slice(start, start + self.tokens * self.group)
        return [*super()._moved(steps), (first_seen, steps.repeat(self.group))]

    def _common_keys(self, positions: np.ndarray, table: np.ndarray) -> np.ndarray:
        """Pages that either of two rows has left behind are no reason to share."""
        common = super()._common_keys(positions, table)
        first = np.maximum(positions[1:], positions[:-1]) - self.window + 1
        return np.where(common > first, common, 0)

    def _cut(
        self, spans: np.ndarray, starts: np.ndarray, stops: np.ndarray, work: np.ndarray
    ) -> np.ndarray:
        row, place = enumerate_ranges(stops - starts)
        first = starts[row] + place - self.window + 1
        self.first_seen(work)[: len(first) * self.group] = first.repeat(self.group)

        # A query's tiles start at its origin. The rows under a prefix all take their earliest.
        origins = np.maximum(first, 0) // self._alignment * self._alignment
        prefixes = Tile(*spans[:, : -len(starts)])
        for token, count in zip(prefixes.token.tolist(), prefixes.tokens.tolist(), strict=True):
            origins[token : token + count] = origins[token : token + count].min()

        whole = self._split_queries(spans)
        tile = Tile(*whole)
        tile.start[:] = np.maximum(tile.start, origins[tile.token])
        return self._split_from(origins, whole)

    def _split_from(self, origins: np.ndarray, whole: np.ndarray) -> np.ndarray:
        """Keys are counted from the origin while they are split, so that the parts start at 0."""
        tile = Tile(*whole)
        tile.start[:] -= origins[tile.token]
        tile.stop[:] -= origins[tile.token]
        tiles = self._split_keys(whole)
        tile = Tile(*tiles)
        tile.start[:] += origins[tile.token]
        tile.stop[:] += origins[tile.token]
        return tiles
