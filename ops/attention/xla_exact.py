"""Exact paged attention in plain XLA, a tile at a time. `segments.py` has the arithmetic.

Tiles have one shape in every program, so XLA computes them all with the same code.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jaxserve.ops.attention.merge import MASKED
from jaxserve.ops.attention.segments import SEGMENTS, ExactTiling, Sums, segment_end, segment_of
from jaxserve.ops.attention.tiles import Tile
from jaxserve.ops.attention.window import WindowTiling
from jaxserve.ops.attention.xla import attend_tiles
from jaxserve.ops.exact.arithmetic import rounded, settle

TILE_TOKENS = 8
SPREAD = 2  # A CPU gains nothing from split keys, but they let its tests cover a GPU's cuts.


def tiling(
    tokens: int, rows: int, page_size: int, kv_heads: int, group: int, head_dim: int
) -> ExactTiling:
    return ExactTiling(tokens, rows, page_size, group, TILE_TOKENS * group, SEGMENTS, SPREAD)


def attend(
    tiling: ExactTiling, q: jax.Array, pages: jax.Array, table: jax.Array, work: jax.Array
) -> jax.Array:
    """Run the tiles of `work` on q [tokens, kv_heads, group, head_dim]."""
    tiles = tiling.unpack(work).tiles
    places = jnp.arange(TILE_TOKENS)
    # One buffer takes every result: each token's part 0 first, then the later parts.
    slots = tiling.tokens + SEGMENTS * tiling.rows
    queries = settle(q)

    def run_tile(index: jax.Array, parts: Sums) -> Sums:
        tile = Tile(*tiles[index])
        token = tile.token + places
        own = queries.at[token].get(mode="clip")
        first_seen = None
        if isinstance(tiling, WindowTiling):
            own_rows = tile.token * tiling.group + jnp.arange(tiling.height)
            first_seen = tiling.first_seen(work)[own_rows][None]

        def add_segment(carry: tuple[jax.Array, Sums, Sums]) -> tuple[jax.Array, Sums, Sums]:
            start, folded, parts = carry
            stop = jnp.minimum(segment_end(start), tile.stop)
            piece = Tile(*(field[None, None] for field in tile._replace(start=start, stop=stop)))
            output, log_weight = attend_tiles(own[None], pages, table, piece, first_seen)
            log_weight = log_weight.reshape(-1, TILE_TOKENS, tiling.group).swapaxes(0, 1)
            sums = Sums.of(settle(output[0]), jnp.ones(()), settle(log_weight), _across)
            folded = folded.fold(sums, _across)
            is_first = tile.level == 0
            slot = token + jnp.where(is_first, 0, tiling.tokens + segment_of(start) * tiling.rows)
            slot = jnp.where(places < tile.tokens, slot, slots)
            parts = jax.tree.map(lambda all, x: all.at[slot].set(x, mode="drop"), parts, folded)
            folded = jax.tree.map(lambda x, y: jnp.where(is_first, x, y), folded, _empty(own.shape))
            return stop, folded, parts

        first = tile.start, _empty(own.shape), parts
        return lax.while_loop(lambda carry: carry[0] < tile.stop, add_segment, first)[2]

    count = jnp.count_nonzero(Tile(*tiles.T).tokens)
    parts = lax.fori_loop(0, count, run_tile, _empty((slots, *q.shape[1:])))
    sums = _merge(tiling, parts, work)
    return rounded(sums.output / _across(sums.total), q.dtype)


def _merge(tiling: ExactTiling, parts: Sums, work: jax.Array) -> Sums:
    """Folds the later parts onto each token's part 0."""
    rows = tiling.rows
    resumes = work[tiling.resumes_offset :][:rows]
    lasts = segment_of(work[tiling.positions_offset :][:rows])

    def add_part(segment: jax.Array, folded: Sums) -> Sums:
        start = tiling.tokens + segment * rows
        part = Sums(*(lax.dynamic_slice_in_dim(x, start, rows) for x in parts))
        is_used = (resumes <= segment) & (segment <= lasts)
        exponent = jnp.where(is_used[:, None, None], part.exponent, MASKED)
        return folded.fold(part._replace(exponent=exponent), _across)

    merged = lax.fori_loop(1, lasts.max() + 1, add_part, Sums(*(x[:rows] for x in parts)))
    return jax.tree.map(lambda x, y: jnp.concatenate([x, y[rows : tiling.tokens]]), merged, parts)


def _empty(shape: tuple[int, ...]) -> Sums:
    zero = jnp.zeros(shape[:-1], jnp.float32)
    return Sums(jnp.zeros(shape, jnp.float32), zero, zero + MASKED)


def _across(x: jax.Array) -> jax.Array:
    return x[..., None]
