"""The grouped product as one kernel for Hopper GPUs, with the gate fused in.

A thread block multiplies one tile of rows with some columns of that tile's expert. That of an
unused tile ends at once, so only the experts in use are read.
"""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

STAGE_BYTES = 192 * 1024  # of the 227 KiB of shared memory; the result needs up to 32 more


def grouped_product(
    x: jax.Array,  # [tiles * height, inputs], with a height of 64 or 128
    weight: jax.Array,  # [experts, halves, outputs, inputs]; two halves give silu(gate) * up
    owners: jax.Array,  # [tiles]
) -> jax.Array:  # [tiles * height, outputs]; the rows of unused tiles are not written
    count, halves, outputs, inputs = weight.shape
    height = len(x) // len(owners)
    columns = math.gcd(outputs, 128 // halves)
    depth = math.gcd(inputs, 128)
    steps = inputs // depth
    stages = min(8, STAGE_BYTES // ((height + halves * columns) * depth * x.dtype.itemsize))

    def grouped(x: Any, weight: Any, owners: Any, out: Any, staging: Any) -> None:
        # Neighbouring thread blocks share a tile, so its x stays in the L2 cache.
        tile = lax.div(lax.axis_index("block"), outputs // columns)
        column = lax.rem(lax.axis_index("block"), outputs // columns)
        expert = owners[tile]

        def multiply(*sums: Any) -> list[jax.Array]:
            def step(_: Any, x: Any, *weights: Any) -> None:
                for total, half in zip(sums, weights, strict=True):
                    plgpu.wgmma(total, x, half.transpose((1, 0)))
                # These products run on, and the last step's are done with their stage.
                plgpu.wgmma_wait(halves)

            rows = plgpu.BlockSpec((height, depth), lambda k: (tile, k), delay_release=1)
            half = plgpu.BlockSpec((columns, depth), lambda k: (column, k), delay_release=1)
            plgpu.emit_pipeline(
                step, grid=(steps,), in_specs=[rows, *[half] * halves], max_concurrent_steps=stages
            )(x, *(weight.at[expert, index] for index in range(halves)))
            return [total[...] for total in sums]

        @pl.when(expert < count)
        def _if_used() -> None:
            y, *up = pl.run_scoped(multiply, *[plgpu.ACC((height, columns), jnp.float32)] * halves)
            if up:
                y = y / (1 + jnp.exp(-y)) * up[0]
            staging[...] = y.astype(staging.dtype)
            plgpu.commit_smem()
            target = out.at[pl.ds(tile * height, height), pl.ds(column * columns, columns)]
            plgpu.copy_smem_to_gmem(staging, target)
            plgpu.wait_smem_to_gmem(0)

    return plgpu.kernel(
        grouped,
        out_type=jax.ShapeDtypeStruct((len(x), outputs), x.dtype),
        scratch_types=[plgpu.SMEM((height, columns), x.dtype)],
        grid=(len(owners) * (outputs // columns),),
        grid_names=("block",),
        compiler_params=plgpu.CompilerParams(lowering_semantics=plgpu.LoweringSemantics.Warpgroup),
    )(x, weight, owners)
