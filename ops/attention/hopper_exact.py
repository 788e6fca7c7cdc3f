"""Exact paged attention for Hopper GPUs. `segments.py` has the arithmetic.

It reads and multiplies as `hopper.py` does, and starts its sums anew at each segment. The sums of
the segments before wait in shared memory, where they take no registers from the loop over blocks.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxserve.ops.attention import hopper
from jaxserve.ops.attention.hopper import no_keys, spans
from jaxserve.ops.attention.merge import MASKED, overlay
from jaxserve.ops.attention.segments import SEGMENTS, ExactTiling, Sums, segment_end, segment_of
from jaxserve.ops.attention.tiles import BLOCK, Tile
from jaxserve.ops.mosaic import (
    MATRIX,
    WARPS,
    compiler_params,
    load,
    row_for_each_warp,
    spread,
    store,
)

HEIGHT = 64  # The float32 sums of a taller tile would leave room for one thread block only.
# Columns of a staging buffer. In float32 that is the bytes of one of `hopper.py`. The queries' are
# as narrow, since Mosaic swizzles a store to half of a wider one by the wrong addresses.
PANEL = 64
TOGETHER = 4  # Parts whose loads are in flight at once in the merge.


def tiling(
    tokens: int, rows: int, page_size: int, kv_heads: int, group: int, head_dim: int
) -> ExactTiling:
    spread = hopper.tiling(tokens, rows, page_size, kv_heads, group, head_dim).spread
    return ExactTiling(tokens, rows, page_size, group, HEIGHT, SEGMENTS, spread)


class _Refs(NamedTuple):
    """The kernel's arrays in device memory. The first four are as in `hopper.py`."""

    q: Any
    pages: Any
    table: Any
    work: Any
    outputs: Any  # [parts * rows * kv_heads * group, head_dim] float32
    totals: Any  # [kv_heads, parts * rows * height]
    exponents: Any  # likewise
    direct: Any = None  # [tokens * kv_heads * group, head_dim]


def attend(
    tiling: ExactTiling, q: jax.Array, pages: jax.Array, table: jax.Array, work: jax.Array
) -> jax.Array:
    """Run the tiles of `work` on q [tokens, kv_heads, group, head_dim]."""
    tokens, kv_heads, group, head_dim = q.shape
    entries = tiling.parts * tiling.rows
    # The merge reads heads in fours, so it needs as many rows to spare.
    outputs = [jax.ShapeDtypeStruct((entries * kv_heads * group + WARPS, head_dim), jnp.float32)]
    outputs += [jax.ShapeDtypeStruct((kv_heads, (entries + 1) * HEIGHT), jnp.float32)] * 2
    if tokens > tiling.rows:
        outputs.append(jax.ShapeDtypeStruct((tokens * kv_heads * group, head_dim), q.dtype))
    transforms = plgpu.TilingTransform((1, 32)), plgpu.SwizzleTransform(128)
    kept = [plgpu.SMEM((HEIGHT, PANEL), jnp.float32, transforms=transforms)] * (head_dim // PANEL)
    inputs = q, pages, table, work
    results = hopper.run_tiles(tiling, _Refs, _run_tile, inputs, outputs, PANEL, kept=kept)
    merged = _merge(tiling, Sums(*results[:3]), work, q.dtype)
    return overlay(merged, results[3].reshape(q.shape)) if results[3:] else merged


def _run_tile(
    tiling: ExactTiling,
    refs: _Refs,
    tile: Tile,
    index: jax.Array,
    head: jax.Array,
    *,
    kept: list[Any],
    **scratch: Any,
) -> None:
    kv_heads, _, head_dim = refs.q.shape
    group = tiling.group
    kept_panels = list(zip(kept, spans(head_dim, PANEL), strict=True))
    merged_tokens = lax.clamp(0, tiling.rows - tile.token, tile.tokens)
    is_first = tile.level == 0
    _, add_block = hopper.start_tile(tiling, refs, tile, head, **scratch)

    def across(column: jax.Array) -> jax.Array:
        return spread(column, (HEIGHT, PANEL), 0, MATRIX)

    def zeros() -> jax.Array:
        return no_keys(HEIGHT, PANEL)[0]

    def copy_token(
        panels: list[tuple[Any, slice]], target: Any, first: jax.Array, place: jax.Array
    ) -> None:
        rows = pl.ds(((first + place) * kv_heads + head) * group, group)
        for panel, columns in panels:
            source = panel.at[pl.ds(place * group, group)]
            plgpu.copy_smem_to_gmem(source, target.at[rows, columns])

    def add_segment(carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        start, segment, total_before, exponent_before = carry
        stop = lax.min(segment_end(start), tile.stop)
        first_step = lax.div(start - tile.start, BLOCK)
        last_step = lax.div(stop - tile.start + (BLOCK - 1), BLOCK)
        softmax = lax.fori_loop(first_step, last_step, add_block, no_keys(HEIGHT, head_dim))
        output, peak, total = softmax

        # With nothing to fold onto, the panels hold an earlier tile's sums, or anything.
        continues = is_first & (start > tile.start)
        exponent_before = jnp.where(continues, exponent_before, MASKED)
        total_before = jnp.where(continues, total_before, 0.0)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        for panel, columns in kept_panels:
            held = lax.cond(continues, functools.partial(load, panel, MATRIX), zeros)
            before = Sums(held, total_before, exponent_before)
            folded = before.fold(Sums.of(output[:, columns], total, peak, across), across)
            store(panel, folded.output)
        plgpu.commit_smem()

        @pl.when((merged_tokens > 0) & (~is_first | (stop == tile.stop)))
        def _leave_part() -> None:
            entry = lax.select(is_first, 0, segment) * tiling.rows + tile.token
            copy = functools.partial(copy_token, kept_panels, refs.outputs, entry)
            pl.loop(0, merged_tokens)(copy)
            refs.totals[head, pl.ds(entry * HEIGHT, HEIGHT)] = folded.total
            refs.exponents[head, pl.ds(entry * HEIGHT, HEIGHT)] = folded.exponent

        return stop, segment + 1, folded.total, folded.exponent

    _, peak, total = no_keys(HEIGHT, PANEL)
    first: tuple[jax.Array, ...] = tile.start, tile.part, total, peak
    _, _, total, exponent = lax.while_loop(lambda carry: carry[0] < tile.stop, add_segment, first)

    if refs.direct is not None:

        @pl.when(merged_tokens < tile.tokens)
        def _finish() -> None:
            staging, _ = scratch["queries"]
            panels = list(zip(staging, spans(head_dim, PANEL), strict=True))
            for panel, target in zip(kept, staging, strict=True):
                mean = Sums(load(panel, MATRIX), total, exponent).mean(across)
                store(target, mean.astype(refs.q.dtype))
            plgpu.commit_smem()
            copy = functools.partial(copy_token, panels, refs.direct, tile.token)
            pl.loop(merged_tokens, tile.tokens)(copy)

    plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _merge(tiling: ExactTiling, parts: Sums, work: jax.Array, dtype: Any) -> jax.Array:
    """A thread block folds the parts of one token's heads of one KV head, a head to each warp."""
    kv_heads = len(parts.total)
    group = tiling.group
    rows = tiling.rows
    head_dim = parts.output.shape[1]
    height = pl.cdiv(group, WARPS) * WARPS
    matrix = row_for_each_warp(head_dim)
    column = matrix.reduce(1)

    def across(x: jax.Array) -> jax.Array:
        return spread(x, (height, head_dim), 0, matrix)

    def fold_attention(
        outputs: Any, totals: Any, exponents: Any, work: Any, merged: Any, staging: Any
    ) -> None:
        token = lax.axis_index("token")
        head = lax.axis_index("head")
        resume = work[tiling.resumes_offset + token]
        count = 1 + lax.max(segment_of(work[tiling.positions_offset + token]) + 1 - resume, 0)

        def heads_of(entry: jax.Array, count: int) -> Any:
            return pl.ds((entry * kv_heads + head) * group, count)

        def load_part(number: jax.Array) -> Sums:
            used = number < count
            # An unused part reads part 0 again: that is in the cache, and holds no stale NaN.
            first = lax.select(used & (number > 0), resume + number - 1, 0) * rows
            source = work[tiling.sources_offset + first + token]
            own = pl.ds(first * HEIGHT + lax.max(source, 0), height)
            return Sums(
                load(outputs.at[heads_of(first + token, height)], matrix),
                load(totals.at[head, own], column),
                jnp.where(used, load(exponents.at[head, own], column), MASKED),
            )

        def add_parts(step: jax.Array, folded: Sums) -> Sums:
            for part in [load_part(step * TOGETHER + i) for i in range(TOGETHER)]:
                folded = folded.fold(part, across)
            return folded

        empty = Sums(
            plgpu.layout_cast(jnp.zeros((height, head_dim), jnp.float32), matrix),
            plgpu.layout_cast(jnp.zeros((height,), jnp.float32), column),
            plgpu.layout_cast(jnp.full((height,), MASKED, jnp.float32), column),
        )
        folded = lax.fori_loop(0, lax.div(count + (TOGETHER - 1), TOGETHER), add_parts, empty)
        staging[...] = folded.mean(across).astype(staging.dtype)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(staging.at[:group], merged.at[heads_of(token, group)])
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    merged = plgpu.kernel(
        fold_attention,
        out_type=jax.ShapeDtypeStruct((rows * kv_heads * group, head_dim), dtype),
        scratch_types=[plgpu.SMEM((height, head_dim), dtype)],
        grid=(rows, kv_heads),
        grid_names=("token", "head"),
        compiler_params=compiler_params(approx_math=True),
    )(*parts, work)
    return merged.reshape(rows, kv_heads, group, head_dim)
