"""The merge as one Mosaic GPU kernel: XLA makes two or more, and launches are most of its cost.

A thread block merges one token's heads of one KV head, and each warp takes a head at a time.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxserve.ops.attention.merge import MASKED
from jaxserve.ops.attention.tiles import Tiling
from jaxserve.ops.mosaic import WARPS, compiler_params, load, row_for_each_warp, spread

IN_REGISTERS = 2**14  # numbers of the parts whose loads a thread block has in flight


def merge(tiling: Tiling, partial: jax.Array, log_weights: jax.Array, work: jax.Array) -> jax.Array:
    """As `merge.merge`, for a flat partial [parts * rows * kv_heads * group + WARPS, head_dim]."""
    kv_heads = len(log_weights)
    group = tiling.group
    head_dim = partial.shape[1]
    height = pl.cdiv(group, WARPS) * WARPS
    matrix = row_for_each_warp(head_dim)
    column = matrix.reduce(1)
    together = _parts_together(tiling.parts, height * head_dim)

    def across(x: jax.Array) -> jax.Array:
        return spread(x, (height, head_dim), 0, matrix)

    def merge_attention(
        partial: Any, log_weights: Any, work: Any, merged: Any, staging: Any
    ) -> None:
        token = lax.axis_index("token")
        head = lax.axis_index("head")

        def heads_of(entry: jax.Array, count: int) -> Any:
            return pl.ds((entry * kv_heads + head) * group, count)

        def load_part(part: jax.Array) -> tuple[jax.Array, jax.Array]:
            entry = part * tiling.rows + token
            source = work[tiling.sources_offset + entry]
            used = source >= 0
            log_weight = load(log_weights.at[head, pl.ds(lax.max(source, 0), height)], column)
            # An unused part reads part 0 again: that is in the cache, and holds no stale NaN.
            result = load(partial.at[heads_of(lax.select(used, entry, token), height)], matrix)
            return result, jnp.where(used, log_weight, -jnp.inf)

        def add_parts(step: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            output, peak, total = carry
            parts = [load_part(step * together + i) for i in range(together)]
            new_peak = functools.reduce(lax.max, (log_weight for _, log_weight in parts), peak)
            decay = jnp.exp2(peak - new_peak)
            output *= across(decay)
            total *= decay
            for result, log_weight in parts:
                weight = jnp.exp2(log_weight - new_peak)
                output += result.astype(jnp.float32) * across(weight)
                total += weight
            return output, new_peak, total

        empty = (
            plgpu.layout_cast(jnp.zeros((height, head_dim), jnp.float32), matrix),
            plgpu.layout_cast(jnp.full((height,), MASKED, jnp.float32), column),
            plgpu.layout_cast(jnp.zeros((height,), jnp.float32), column),
        )
        steps = lax.div(work[tiling.work_size - 1] + (together - 1), together)
        # With a first step that is certain, its loads need not wait for `steps` to arrive.
        output, _, total = lax.fori_loop(0, lax.max(steps, 1), add_parts, empty)
        staging[...] = (output * across(1 / total)).astype(staging.dtype)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(staging.at[:group], merged.at[heads_of(token, group)])
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    assert tiling.parts % together == 0
    merged = plgpu.kernel(
        merge_attention,
        out_type=jax.ShapeDtypeStruct((tiling.rows * kv_heads * group, head_dim), partial.dtype),
        scratch_types=[plgpu.SMEM((height, head_dim), partial.dtype)],
        grid=(tiling.rows, kv_heads),
        grid_names=("token", "head"),
        compiler_params=compiler_params(approx_math=True),
    )(partial, log_weights, work)
    return merged.reshape(tiling.rows, kv_heads, group, head_dim)


def _parts_together(parts: int, part_size: int) -> int:
    """How many parts a thread block loads before it waits for any.

    A step of few rows has many parts, and each wait shows. With few parts, most of a large round
    would go unused. So a round is at most a quarter of the parts, and fits in the registers.
    """
    for together in (16, 8):
        if 4 * together <= parts and together * part_size <= IN_REGISTERS:
            return together
    return 4
