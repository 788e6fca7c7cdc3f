"""Find the decoding rows that hold the same leading pages, so that those are read once."""

import numpy as np

MAX_LEVELS = 3  # Of nested prefixes: a system prompt, a prompt under it, and beams under that.
TILE_COST = 96  # Starting a tile and merging its result take as long as reading this many keys.


def order_rows(counts: np.ndarray, table: np.ndarray) -> np.ndarray:
    """Order rows by their query counts [n] and pages [n, width]; returns a permutation [n].

    Rows with one query come first, and among them those with the same leading pages are adjacent.
    """
    single = np.flatnonzero(counts == 1)
    if len(single) > 1:
        pages = np.ascontiguousarray(table[single])
        as_bytes = pages.view(f"V{pages.shape[1] * pages.itemsize}")[:, 0]
        single = single[as_bytes.argsort(kind="stable")]
    return np.concatenate([single, np.flatnonzero(counts != 1)])


def common_keys(positions: np.ndarray, table: np.ndarray, page_size: int) -> np.ndarray:
    """How many keys each row has in common with the next, in whole pages before both queries.

    positions [n] and table [n, width] give [n - 1].
    """
    differs = table[1:] != table[:-1]
    differs[:, -1] = True
    before_both = np.minimum(positions[1:], positions[:-1]) // page_size
    return np.minimum(differs.argmax(axis=1), before_both) * page_size


def shared_prefixes(
    common: np.ndarray, tile_tokens: int, max_tiles: int
) -> list[tuple[int, int, int]]:
    """The prefixes that pay to share, as (first row, row count, keys), outer ones first.

    `common` [n - 1] describes a tree whose leaves are the rows. This walks it from the leaves up,
    and takes a node when tiles of its own would save more reading than they cost.
    """
    padded = np.concatenate([[0], common, [0]])
    changes = np.flatnonzero(padded[1:] != padded[:-1])
    taken = []
    # An open node: its keys, its first row, and the reads saved and levels used by nodes under it.
    stack = [[0, 0, 0, 0]]
    for row, with_next in zip(changes.tolist(), padded[changes + 1].tolist(), strict=True):
        first, saved, levels = row, 0, 0
        while stack[-1][0] > with_next:
            keys, first, saved_before, levels_before = stack.pop()
            saved, levels = saved + saved_before, max(levels, levels_before)
            count = row + 1 - first
            tiles = -(-count // tile_tokens)
            gain = (count - saved - tiles) * (keys - max(stack[-1][0], with_next))
            if gain > tiles * TILE_COST and levels < MAX_LEVELS and tiles <= max_tiles:
                taken.append((first, count, keys))
                saved, levels, max_tiles = count - tiles, levels + 1, max_tiles - tiles
        parent = stack[-1]
        if parent[0] == with_next:
            parent[2:] = parent[2] + saved, max(parent[3], levels)
        else:
            stack.append([with_next, first, saved, levels])
    return taken[::-1]
