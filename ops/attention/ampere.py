"""Paged attention for any GPU from the A100 on, in Pallas Triton.

Triton picks the copy and matrix instructions for the card. Mosaic GPU has those of cards before
Hopper only from jax 0.11.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton

from jaxserve.ops.attention.merge import MASKED, merge, overlay
from jaxserve.ops.attention.tiles import BLOCK, Tile, Tiling
from jaxserve.ops.attention.window import WindowTiling

RESIDENT = 216  # Thread blocks that an A100 runs at once.
STAGES = 5  # Triton shares these between the load of a page's number and that of its keys.


def tiling(
    tokens: int, rows: int, page_size: int, kv_heads: int, group: int, head_dim: int
) -> Tiling:
    height = min(64, max(16, pl.next_power_of_2(tokens * group)))
    if tokens >= 1024 and tokens > rows:
        height = 128
    if head_dim > 128:
        height = min(height, 32)  # More would not fit shared memory: see `_softmax`.
    parts = 32 if rows <= 4 else 16 if rows <= 16 else 8
    return Tiling(tokens, rows, page_size, group, height, parts, pl.cdiv(RESIDENT, kv_heads))


def attend(
    tiling: Tiling, q: jax.Array, pages: jax.Array, table: jax.Array, work: jax.Array
) -> jax.Array:
    """Run the tiles of `work` on q [tokens, kv_heads, group, head_dim]."""
    tokens, kv_heads, group, head_dim = q.shape
    height = tiling.height

    def paged_attention(
        q: Any,
        pages: Any,
        table: Any,
        work: Any,
        partial: Any,
        log_weights: Any,
        direct: Any = None,
    ) -> None:
        head, index = lax.rem(pl.program_id(0), kv_heads), lax.div(pl.program_id(0), kv_heads)
        tile = Tile.read(work, index)

        @pl.when(tile.tokens > 0)
        def _run_tile() -> None:
            place, member = lax.div(jnp.arange(height), group), lax.rem(jnp.arange(height), group)
            token, real = tile.token + place, place < tile.tokens

            def rows_of(array: Any, slot: jax.Array) -> Any:
                return _rows(array, (slot * kv_heads + head) * group + member)

            queries = pltriton.load(rows_of(q, token), mask=real[:, None], other=0)

            def load_block(key: jax.Array) -> tuple[jax.Array, jax.Array]:
                size, present = tiling.page_size, key < tile.stop
                page = table[tile.row, lax.div(jnp.minimum(key, tile.stop - 1), size)]
                row = (page * kv_heads + head) * 2 * size + lax.rem(key, size)
                keys = pltriton.load(_rows(pages, row), mask=present[:, None], other=0)
                return keys, pltriton.load(_rows(pages, row + size), mask=present[:, None], other=0)

            last_seen = jnp.minimum(tile.position + place, tile.stop - 1)
            first_seen = None
            if isinstance(tiling, WindowTiling):
                first_seen = work[pl.ds(tiling.first_seen_offset + tile.token * group, height)]
            output, log_weight = _softmax(queries, load_block, tile, first_seen, last_seen)
            log_weights[head, pl.ds(index * height, height)] = log_weight
            merged = token < tiling.rows
            target = rows_of(partial, tile.part * tiling.rows + token)
            pltriton.store(target, output, mask=(real & merged)[:, None])
            if direct is not None:
                pltriton.store(rows_of(direct, token), output, mask=(real & ~merged)[:, None])

    partial_shape = tiling.parts, tiling.rows, kv_heads, group, head_dim
    outputs = [
        jax.ShapeDtypeStruct((math.prod(partial_shape[:-1]), head_dim), q.dtype),
        jax.ShapeDtypeStruct((kv_heads, tiling.capacity * height), jnp.float32),
    ]
    if tokens > tiling.rows:
        outputs.append(jax.ShapeDtypeStruct((tokens * kv_heads * group, head_dim), q.dtype))
    partial, log_weights, *direct = pl.pallas_call(
        paged_attention,
        out_shape=outputs,
        grid=(tiling.capacity * kv_heads,),
        compiler_params=pltriton.CompilerParams(num_warps=max(4, height // 16), num_stages=STAGES),
        name="paged_attention",
    )(q.reshape(-1, head_dim), pages.reshape(-1, head_dim), table, work)
    merged = merge(tiling, partial.reshape(partial_shape), log_weights, work)
    return overlay(merged, direct[0].reshape(q.shape)) if direct else merged


def _softmax(
    q: jax.Array, load_block: Any, tile: Tile, first_seen: jax.Array | None, last_seen: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Attend q [height, head_dim] to a tile's keys; also the log2 of each softmax's sum."""
    height, head_dim = q.shape
    scale = math.log2(math.e) / math.sqrt(head_dim)
    # Most cards have 99 KiB of shared memory, in which large heads leave room for fewer keys.
    block = BLOCK if head_dim <= 128 else BLOCK // 2

    def add_block(step: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        output, peak, total = carry
        key = tile.start + step * block + jnp.arange(block)
        keys, values = load_block(key)
        scores = _product(q, keys.T)
        scores = jnp.where(key <= last_seen[:, None], scores * scale, -jnp.inf)
        if first_seen is not None:
            scores = jnp.where(key >= first_seen[:, None], scores, -jnp.inf)
        new_peak = jnp.maximum(peak, scores.max(axis=1))
        weights, decay = jnp.exp2(scores - new_peak[:, None]), jnp.exp2(peak - new_peak)
        output = output * decay[:, None] + _product(weights.astype(q.dtype), values)
        return output, new_peak, total * decay + weights.sum(axis=1)

    steps = lax.div(tile.stop - tile.start + (block - 1), block)
    zero = jnp.zeros(height, jnp.float32)
    empty = jnp.zeros(q.shape, jnp.float32), zero + MASKED, zero
    output, peak, total = lax.fori_loop(0, steps, add_block, empty)
    total = jnp.maximum(total, 1e-9)  # It is zero for a query that saw none of these keys.
    return (output * (1 / total)[:, None]).astype(q.dtype), peak + jnp.log2(total)


def _product(a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.dot(a, b, precision="default", preferred_element_type=jnp.float32)


def _rows(array: Any, rows: jax.Array) -> Any:
    return array.at[rows[:, None], jnp.arange(array.shape[1])[None]]
