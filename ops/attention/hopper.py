"""Paged attention for Hopper GPUs (H100, H200), in Pallas Mosaic GPU.

A thread block is one warpgroup that works on one tile of one KV head. The copy engine (TMA) brings
pages into shared memory a few blocks ahead, and two thread blocks share a multiprocessor, so that
one computes while the other waits.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxserve.ops.attention import hopper_merge, kv
from jaxserve.ops.attention.merge import MASKED, overlay
from jaxserve.ops.attention.tiles import BLOCK, Tile, Tiling
from jaxserve.ops.attention.window import WindowTiling
from jaxserve.ops.mosaic import COLUMN, MATRIX, WARPS, compiler_params, load, spread, store

RESIDENT = 264  # Thread blocks that an H100 runs at once.
STAGES = 2  # Blocks of keys, and of values, in shared memory.
FP8_STAGES = 3  # These are half the size, and one more buffer takes a block once it is widened.
WAVES = 4  # The grid fills the card this often. Any more tiles are second turns for its blocks.
PANEL = 128  # Columns of a staging buffer. Wider rows would meet in the same memory banks.
KEYS, VALUES = 0, 1
# For widening FP8: each lane reads eight numbers at a time.
EIGHTS = plgpu.Layout.TILED(
    plgpu.Tiling(((16, 64), (4, 64), (8,))), warp_dims=(-5,), lane_dims=(-3, -2), vector_dim=-1
)

Softmax = tuple[jax.Array, jax.Array, jax.Array]  # the output, peak and total so far


def tiling(
    tokens: int, rows: int, page_size: int, kv_heads: int, group: int, head_dim: int
) -> Tiling:
    # Tall tiles halve the keys that prefill fetches. Decode has no use for them.
    height = 128 if tokens >= 1024 and tokens > rows else 64
    resident = RESIDENT
    if head_dim > 128:
        # The sums of 64 rows take half of the registers, and the stages most of the shared memory.
        height = 64
        resident //= 2
    parts = 64 if rows == 1 else 32 if rows <= 16 else 16 if rows <= 64 else 8
    return Tiling(tokens, rows, page_size, group, height, parts, pl.cdiv(resident, kv_heads))


class _Refs(NamedTuple):
    """The kernel's arrays in device memory. Queries and results have one row for each head."""

    q: Any  # [kv_heads, tokens * group, head_dim]
    pages: Any  # [pages * kv_heads * 2, page_size, head_dim]
    table: Any  # [slots, max_pages]
    work: Any  # [work_size]
    partial: Any  # [parts * rows * kv_heads * group, head_dim]
    log_weights: Any  # [kv_heads, capacity * height]
    direct: Any = None  # [tokens * kv_heads * group, head_dim]


def attend(
    tiling: Tiling, q: jax.Array, pages: jax.Array, table: jax.Array, work: jax.Array
) -> jax.Array:
    """Run the tiles of `work` on q [tokens, kv_heads, group, head_dim]."""
    tokens, kv_heads, group, head_dim = q.shape
    # The merge reads heads in fours, so it needs as many rows to spare.
    partial_rows = tiling.parts * tiling.rows * kv_heads * group + WARPS
    outputs = [
        jax.ShapeDtypeStruct((partial_rows, head_dim), q.dtype),
        jax.ShapeDtypeStruct((kv_heads, tiling.capacity * tiling.height), jnp.float32),
    ]
    if tokens > tiling.rows:
        outputs.append(jax.ShapeDtypeStruct((tokens * kv_heads * group, head_dim), q.dtype))
    partial, log_weights, *direct = run_tiles(
        tiling, _Refs, _run_tile, (q, pages, table, work), outputs
    )
    merged = hopper_merge.merge(tiling, partial, log_weights, work)
    return overlay(merged, direct[0].reshape(q.shape)) if direct else merged


def run_tiles(
    tiling: Tiling,
    name_refs: Callable[..., Any],  # given the inputs and then the outputs
    run_tile: Callable[..., None],  # as `_run_tile`
    inputs: tuple[jax.Array, ...],  # q, pages, table and work
    outputs: list[jax.ShapeDtypeStruct],
    panel: int = PANEL,
    **more_scratch: Any,
) -> list[jax.Array]:
    """The kernel that shares out the tiles among its thread blocks."""
    q, pages, table, work = inputs
    tokens, kv_heads, group, head_dim = q.shape
    height = tiling.height
    workers = min(tiling.capacity - 1, WAVES * tiling.spread)

    def paged_attention(*arrays: Any, **scratch: Any) -> None:
        refs = name_refs(*arrays)
        worker, head = _divmod(lax.axis_index("block"), kv_heads)

        def run(index: jax.Array) -> jax.Array:
            run_tile(tiling, refs, Tile.read(refs.work, index), index, head, **scratch)
            return lax.min(index + workers, tiling.capacity - 1)

        lax.while_loop(lambda index: Tile.read(refs.work, index).tokens > 0, run, worker)

    def shared(shape: tuple[int, ...], rows_together: int, dtype: Any = q.dtype) -> Any:
        swizzle = min(128, shape[-1] * dtype.itemsize)
        tiles = plgpu.TilingTransform((rows_together, swizzle // dtype.itemsize))
        return plgpu.SMEM(shape, dtype, transforms=(tiles, plgpu.SwizzleTransform(swizzle)))

    stages = STAGES
    multiplied = q.dtype
    if pages.dtype == kv.FP8:
        stages = FP8_STAGES
        multiplied = jnp.dtype(jnp.float16)  # the card's only cast from FP8
        more_scratch["widened"] = shared((BLOCK, head_dim), 8, multiplied)
    staging = [shared((height, min(head_dim, panel)), 1) for _ in spans(head_dim, panel)]
    by_head = q.swapaxes(0, 1).reshape(kv_heads, tokens * group, head_dim)
    return plgpu.kernel(
        paged_attention,
        out_type=outputs,
        scratch_types={
            # The tensor cores want rows in eights, but a tile starts and ends at any row.
            "queries": plgpu.RefUnion(staging, shared((height, head_dim), 8, multiplied)),
            "blocks": shared((2 * stages, BLOCK, head_dim), 8, pages.dtype),
            "queries_ready": plgpu.Barrier(num_arrivals=len(staging)),
            "block_ready": plgpu.Barrier(
                num_arrivals=BLOCK // tiling.page_size, num_barriers=2 * stages
            ),
            **more_scratch,
        },
        grid=(workers * kv_heads,),
        grid_names=("block",),
        compiler_params=compiler_params(approx_math=True),
    )(by_head, pages.reshape(-1, tiling.page_size, head_dim), table, work)


def _run_tile(
    tiling: Tiling, refs: _Refs, tile: Tile, index: jax.Array, head: jax.Array, **scratch: Any
) -> None:
    height = tiling.height
    head_dim = refs.q.shape[2]
    panels = list(zip(scratch["queries"][0], spans(head_dim), strict=True))
    steps, add_block = start_tile(tiling, refs, tile, head, **scratch)
    output, peak, total = lax.fori_loop(0, steps, add_block, no_keys(height, head_dim))
    total = jnp.maximum(total, 1e-9)  # It is zero for a query that saw none of these keys.
    output = (output * across(1 / total, output)).astype(refs.q.dtype)
    for panel, columns in panels:
        panel[...] = output[:, columns]
    plgpu.commit_smem()
    pl.loop(0, tile.tokens)(functools.partial(_store_token, tiling, refs, tile, head, panels))
    log_weight = peak + jnp.log(total) * math.log2(math.e)
    refs.log_weights[head, pl.ds(index * height, height)] = log_weight
    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def no_keys(height: int, head_dim: int) -> Softmax:
    return (
        plgpu.layout_cast(jnp.zeros((height, head_dim), jnp.float32), MATRIX),
        plgpu.layout_cast(jnp.full((height,), MASKED, jnp.float32), COLUMN),
        plgpu.layout_cast(jnp.zeros((height,), jnp.float32), COLUMN),
    )


def start_tile(
    tiling: Tiling,
    refs: Any,  # with q, pages, table and work, as in `_Refs`
    tile: Tile,
    head: jax.Array,
    *,
    queries: Any,
    blocks: Any,
    queries_ready: Any,
    block_ready: Any,
    widened: Any = None,
) -> tuple[jax.Array, Callable[[jax.Array, Softmax], Softmax]]:
    """Fetches the queries and the first blocks.

    Gives the number of blocks, and the function to call for each in turn.
    """
    staging, q = queries
    stages = blocks.shape[0] // 2
    kv_heads, _, head_dim = refs.q.shape
    panels = list(zip(staging, spans(head_dim, staging[0].shape[1]), strict=True))
    group = tiling.group
    height = tiling.height
    page_size = tiling.page_size
    scale = math.log2(math.e) / math.sqrt(head_dim)
    steps = lax.div(tile.stop - tile.start + (BLOCK - 1), BLOCK)
    first_seen = None
    if isinstance(tiling, WindowTiling):
        own_rows = pl.ds(tiling.first_seen_offset + tile.token * group, height)
        first_seen = load(refs.work.at[own_rows], COLUMN)

    def find_pages(step: jax.Array) -> list[jax.Array]:
        # Past the end, the last page is fetched again: it costs no memory traffic, and is masked.
        first = tile.start + step * BLOCK
        last = tile.stop - 1
        columns = (lax.div(lax.min(first + k, last), page_size) for k in range(0, BLOCK, page_size))
        return [(refs.table[tile.row, column] * kv_heads + head) * 2 for column in columns]

    def buffer_of(step: jax.Array, kind: Any) -> jax.Array:
        return lax.rem(step, stages) * 2 + kind

    def fetch(step: jax.Array, kind: Any, pages: list[jax.Array]) -> None:
        buffer = buffer_of(step, kind)
        for i, page in enumerate(pages):
            target = blocks.at[buffer, pl.ds(i * page_size, page_size)]
            plgpu.copy_gmem_to_smem(refs.pages.at[page + kind], target, block_ready.at[buffer])

    def receive(buffer: jax.Array) -> Any:
        """Waits for a block, and gives it in the type of the queries."""
        plgpu.barrier_wait(block_ready.at[buffer])
        if widened is None:
            return blocks.at[buffer]
        store(widened, load(blocks.at[buffer], EIGHTS).astype(widened.dtype))
        plgpu.commit_smem()
        return widened

    def add_block(step: jax.Array, carry: Softmax) -> Softmax:
        output, peak, total = carry
        first_key = tile.start + step * BLOCK
        ahead = step + stages
        key_buffer = buffer_of(step, KEYS)
        value_buffer = buffer_of(step, VALUES)
        upcoming = find_pages(ahead)

        def query_times_keys(accumulator: Any) -> jax.Array:
            plgpu.wgmma(accumulator, q, keys.transpose((1, 0)))
            return accumulator[...]

        def hide_later_keys(scores: jax.Array) -> jax.Array:
            query = lax.div(plgpu.broadcasted_iota(jnp.int32, (height,), 0, layout=COLUMN), group)
            last_seen = jnp.minimum(tile.position + query, tile.stop - 1) - first_key
            key = plgpu.broadcasted_iota(jnp.int32, scores.shape, 1, layout=MATRIX)
            return jnp.where(key <= across(last_seen, scores), scores, -jnp.inf)

        keys = receive(key_buffer)
        scores = pl.run_scoped(query_times_keys, plgpu.ACC((height, BLOCK), jnp.float32))
        pl.when(ahead < steps)(lambda: fetch(ahead, KEYS, upcoming))
        seen_by_all = lax.min(tile.position + 1, tile.stop)
        scores = lax.cond(first_key + BLOCK > seen_by_all, hide_later_keys, lambda s: s, scores)
        if first_seen is not None:
            key = plgpu.broadcasted_iota(jnp.int32, scores.shape, 1, layout=MATRIX)
            scores = jnp.where(key >= across(first_seen - first_key, scores), scores, -jnp.inf)

        new_peak = jnp.maximum(peak, scores.max(axis=1) * scale)
        decay = jnp.exp2(peak - new_peak)
        weights = jnp.exp2(scores * scale - across(new_peak, scores))
        total = total * decay + weights.sum(axis=1)
        weights = weights.astype(q.dtype)
        output *= across(decay, output)

        values = receive(value_buffer)
        pl.when(first_key + BLOCK > tile.stop)(lambda: _clear_tail(values, tile.stop - first_key))
        add_values = pl.run_state(lambda acc: plgpu.wgmma(acc, weights, values))
        output = add_values(plgpu.ACC.init(output))
        pl.when(ahead < steps)(lambda: fetch(ahead, VALUES, upcoming))
        return output, new_peak, total

    for panel, columns in panels:
        own_queries = refs.q.at[head, pl.ds(tile.token * group, height), columns]
        plgpu.copy_gmem_to_smem(own_queries, panel, queries_ready)

    @pl.loop(0, 2 * lax.min(steps, stages))
    def _fill_pipeline(buffer: jax.Array) -> None:
        step, kind = _divmod(buffer, 2)
        fetch(step, kind, find_pages(step))

    plgpu.barrier_wait(queries_ready)
    staged = [panel[...] for panel in staging]  # All are read first, since q takes their place.
    for part, (_, columns) in zip(staged, panels, strict=True):
        target = q if len(panels) == 1 else q.at[:, columns]
        target[...] = _as_type(part, q.dtype)
    plgpu.commit_smem()
    return steps, add_block


def _as_type(queries: jax.Array, dtype: Any) -> jax.Array:
    """Casting the queries once takes far less than casting every block twice more."""
    if queries.dtype == dtype:
        return queries
    largest = float(jnp.finfo(dtype).max)
    return jnp.clip(queries.astype(jnp.float32), -largest, largest).astype(dtype)


def _store_token(
    tiling: Tiling,
    refs: _Refs,
    tile: Tile,
    head: jax.Array,
    panels: list[tuple[Any, slice]],
    offset: jax.Array,
) -> None:
    token = tile.token + offset
    kv_heads = refs.q.shape[0]
    group = tiling.group

    def store(target: Any, entry: jax.Array) -> None:
        rows = pl.ds((entry * kv_heads + head) * group, group)
        for panel, columns in panels:
            plgpu.copy_smem_to_gmem(
                panel.at[pl.ds(offset * group, group)], target.at[rows, columns]
            )

    pl.when(token < tiling.rows)(lambda: store(refs.partial, tile.part * tiling.rows + token))
    if refs.direct is not None:
        pl.when(token >= tiling.rows)(lambda: store(refs.direct, token))


def spans(head_dim: int, panel: int = PANEL) -> list[slice]:
    """The columns of each staging buffer."""
    return [slice(start, min(start + panel, head_dim)) for start in range(0, head_dim, panel)]


def _clear_tail(values: Any, keep: jax.Array) -> None:
    """Zero values [BLOCK, head_dim] from row `keep` on: a weight of zero does not cancel a NaN."""
    block = values[...]
    key = plgpu.broadcasted_iota(jnp.int32, (BLOCK,), 0, layout=COLUMN)
    values[...] = jnp.where(across(key, block) < keep, block, jnp.zeros((), block.dtype))
    plgpu.commit_smem()


def across(column: jax.Array, like: jax.Array) -> jax.Array:
    return spread(column, like.shape, 0, MATRIX)


def _divmod(x: jax.Array, y: int) -> tuple[jax.Array, jax.Array]:
    return lax.div(x, y), lax.rem(x, y)
