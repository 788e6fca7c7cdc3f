"""Cut a step's attention into tiles, on the host.

A tile is a few adjacent query tokens against one range of one row's keys. That one shape covers
prefill (a row's next tokens), decode (one token), a long context split for parallelism (several
tiles for one token) and a shared prefix (the tokens of several rows in one tile).
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxserve.ops.attention.sharing import TILE_COST, common_keys, shared_prefixes

BLOCK = 64  # Keys that a tile reads at a time: a whole number of pages of any size.
# Tiles longer than this many blocks are split up to FINER times more than it takes to fill the
# device: the extra tiles cost little, and the last ones to run leave it idle for less time.
LONG, FINER = 32, 4


class Tile(NamedTuple):
    """One tile, or with arrays for fields, many. Eight int32 are one memory transaction."""

    token: Any  # The first query, on the packed token axis.
    tokens: Any  # How many queries. Zero ends the list.
    row: Any  # Whose page table to follow.
    start: Any  # The first key, at the start of a page.
    stop: Any  # One past the last key.
    position: Any  # The tile's query i sees the keys up to position + i.
    part: Any  # Which of its queries' partial results this is.
    level: Any  # How many shared prefixes lie before `start`.

    @classmethod
    def read(cls, work: Any, index: Any) -> "Tile":
        """Tile `index` of work [work_size], one scalar at a time, as a kernel must."""
        first = index * FIELDS
        return cls(*(work[first + field] for field in range(FIELDS)))


FIELDS = len(Tile._fields)


class Work(NamedTuple):
    """A step's plan. It travels to the device as one flat int32 array."""

    tiles: Any  # [capacity, FIELDS]
    sources: Any  # [parts, rows]: tile * height + the query's first row in it, or -1 if unused.
    parts_used: Any  # [1]: no query has a part beyond these.


@dataclass(frozen=True)
class Tiling:
    """The static sizes that the planner and a compiled program agree on.

    Only the first `rows` tokens, which include every decoding row's, can be in several tiles.
    """

    tokens: int
    rows: int
    page_size: int
    group: int  # Query heads for each KV head: the rows that one query takes in a tile.
    height: int  # Rows in a tile.
    parts: int  # Tiles that one query is in, at most. More than MAX_LEVELS.
    spread: int  # Tiles that fill the device. Keys are split so that there are as many.

    @property
    def tile_tokens(self) -> int:
        return self.height // self.group

    @property
    def capacity(self) -> int:
        """Tiles in the list: full ones, each row's last, shared ones, splits, and the end mark."""
        splits = min(FINER * self.spread, self.parts * self.rows)
        return self.tokens // self.tile_tokens + 2 * self.rows + splits + 1

    @property
    def sources_offset(self) -> int:
        return self.capacity * FIELDS

    @property
    def sources_end(self) -> int:
        return self.sources_offset + self.parts * self.rows

    @property
    def work_size(self) -> int:
        return self.sources_end + 1

    def unpack(self, work: Any) -> Work:
        """Views of work [work_size]."""
        offset = self.sources_offset
        tiles = work[:offset]
        sources = work[offset : offset + self.parts * self.rows]
        return Work(tiles.reshape(-1, FIELDS), sources.reshape(self.parts, self.rows), work[-1:])

    def plan(
        self,
        starts: np.ndarray,
        stops: np.ndarray,
        table: np.ndarray,
        share: bool,
        slots: np.ndarray | None = None,
    ) -> np.ndarray:
        """The work [work_size] for rows with queries starts..stops [n] and pages [n, width].

        `slots` [n] says where each row's pages are in the device's table, if not in this order.
        """
        work = np.zeros(self.work_size, np.int32)
        listed, sources, _ = self.unpack(work)
        sources[:] = -1
        if len(starts) == 0:
            return work
        spans = self._spans(starts, stops, table, share)
        if slots is not None:
            rows = Tile(*spans).row
            rows[:] = slots[rows]
        tiles = self._cut(spans, starts, stops, work)
        # Longest first, so that the short tiles fill the gaps at the end.
        tile = Tile(*tiles)
        tiles = tiles.take((tile.start - tile.stop).argsort(kind="stable"), axis=1)
        listed[: tiles.shape[1]] = tiles.T
        self._list_sources(Tile(*tiles), work)
        return work

    def advanced(self, work: Any, steps: Any) -> Any:
        """New work, in which each decoding row is steps [tokens] positions further on.

        Steps are never negative, and are zero for prefill. The arrays are NumPy's or JAX's.
        """
        token, stop, position = map(self._column, ("token", "stop", "position"))
        # Only the tile that ends at its query's own key grows. An unused one is all zeros.
        growth = steps.take(work[token]) * (work[stop] - work[position] == 1)
        return _added(work, [(stop, growth), (position, growth), *self._moved(steps)])

    def _column(self, field: str) -> slice:
        """Where one field of every tile is in the work."""
        return slice(Tile._fields.index(field), self.sources_offset, FIELDS)

    def _moved(self, steps: Any) -> list[tuple[slice, Any]]:
        """What `advanced` adds to the parts of the work that a subclass brings."""
        return []

    def _list_sources(self, tile: Tile, work: np.ndarray) -> None:
        """Tells the merge where the partial results of these tiles will be."""
        _, sources, parts_used = self.unpack(work)
        index, place = self._merged_queries(tile)
        first_row = index * self.height + place * self.group
        sources[tile.part[index], tile.token[index] + place] = first_row
        parts_used[:] = tile.part.max() + 1

    def _merged_queries(self, tile: Tile) -> tuple[np.ndarray, np.ndarray]:
        """Every (tile, place in it) whose query goes through the merge."""
        return enumerate_ranges(np.minimum(tile.tokens, np.maximum(self.rows - tile.token, 0)))

    def _spans(
        self, starts: np.ndarray, stops: np.ndarray, table: np.ndarray, share: bool
    ) -> np.ndarray:
        """Tiles [FIELDS, spans] of unlimited size: one for each shared prefix and each row."""
        counts = stops - starts
        spans = np.zeros((FIELDS, len(counts)), np.int32)
        own = Tile(*spans)
        own.token[:], own.tokens[:] = counts.cumsum() - counts, counts
        own.row[:], own.stop[:], own.position[:] = np.arange(len(counts)), stops, starts

        decoding = np.count_nonzero(counts == 1)
        if not share or decoding < 2:
            return spans
        common = self._common_keys(starts[:decoding], table[:decoding])
        prefixes = shared_prefixes(common, self.tile_tokens, self.rows)
        if not prefixes:
            return spans
        covered, levels = [0] * len(counts), [0] * len(counts)
        shared: list[int] = []
        for row, count, keys in prefixes:
            shared += row, count, row, covered[row], keys, keys, 0, levels[row]
            covered[row : row + count] = [keys] * count
            levels[row : row + count] = [levels[row] + 1] * count
        own.start[:], own.level[:] = covered, levels
        return np.concatenate([np.array(shared, np.int32).reshape(-1, FIELDS).T, spans], axis=1)

    def _common_keys(self, positions: np.ndarray, table: np.ndarray) -> np.ndarray:
        return common_keys(positions, table, self.page_size)

    def _cut(
        self, spans: np.ndarray, starts: np.ndarray, stops: np.ndarray, work: np.ndarray
    ) -> np.ndarray:
        """The tiles of `spans`. The other arguments are for a `WindowTiling`."""
        return self._split_keys(self._split_queries(spans))

    def _split_queries(self, spans: np.ndarray) -> np.ndarray:
        counts = Tile(*spans).tokens
        if counts.max() <= self.tile_tokens:
            return spans
        index, place = enumerate_ranges(-(-counts // self.tile_tokens))
        tiles = spans.take(index, axis=1)
        tile, skipped = Tile(*tiles), place * self.tile_tokens
        tile.token[:] += skipped
        tile.position[:] += skipped
        tile.tokens[:] = np.minimum(tile.tokens - skipped, self.tile_tokens)
        tile.stop[:] = np.minimum(tile.stop, tile.position + tile.tokens)
        return tiles

    def _block_limit(self, blocks: np.ndarray) -> int:
        """The length to which tiles of so many blocks are split, to fill the device."""
        total = int(blocks.sum()) + len(blocks) * TILE_COST // BLOCK
        return min(-(-total // self.spread), max(LONG, -(-total // (FINER * self.spread))))

    def _split_keys(self, whole: np.ndarray) -> np.ndarray:
        tile = Tile(*whole)
        blocks = (tile.stop - tile.start + (BLOCK - 1)) // BLOCK
        mergeable = tile.token + tile.tokens <= self.rows
        longest = int((tile.stop * mergeable).max())
        spare_parts = self.parts - int(tile.level.max())
        limit = max(self._block_limit(blocks), -(-longest // (BLOCK * spare_parts)))
        # This grows along a row by at least the pieces of each range, and stays under `parts`.
        tile.part[:] = tile.level + tile.start // (limit * BLOCK)
        pieces = np.where(mergeable, (blocks + (limit - 1)) // limit, 1)
        if pieces.max() == 1:
            return whole
        index, place = enumerate_ranges(pieces)
        tiles, blocks, pieces = whole.take(index, axis=1), blocks[index], pieces[index]
        tile = Tile(*tiles)
        tile.stop[:] = np.minimum(tile.stop, tile.start + blocks * (place + 1) // pieces * BLOCK)
        tile.start[:] += blocks * place // pieces * BLOCK
        tile.part[:] += place
        return tiles


def enumerate_ranges(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every (i, j) with j < counts[i], as two arrays."""
    index = np.arange(len(counts)).repeat(counts)
    return index, np.arange(len(index)) - (counts.cumsum() - counts)[index]


def _added(work: Any, additions: list[tuple[slice, Any]]) -> Any:
    if isinstance(work, np.ndarray):
        work = work.copy()
        for span, values in additions:
            work[span] += values
        return work
    for span, values in additions:
        work = work.at[span].add(values)
    return work
