"""What the Mosaic GPU kernels have in common."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

WARPS = 4  # in a warpgroup, which Pallas calls a thread
MATRIX = plgpu.Layout.WGMMA  # that of the tensor cores' sums
ROW = MATRIX.reduce(0)
COLUMN = MATRIX.reduce(1)
# Eight rows of 128 over all the lanes, so that few rows are little work.
STRIP = plgpu.Layout.TILED(
    plgpu.Tiling(((8, 128), (2, 64), (8,))), warp_dims=(-5,), lane_dims=(-4, -3, -2), vector_dim=-1
)


def compiler_params(**options: Any) -> plgpu.CompilerParams:
    """Every kernel names its own layouts, and none needs shared memory for a sum across warps."""
    lanes = plgpu.LoweringSemantics.Lane
    return plgpu.CompilerParams(lowering_semantics=lanes, reduction_scratch_bytes=0, **options)


def row_for_each_warp(width: int) -> Any:
    """The layout of [a multiple of WARPS, width], in which a warp's 32 lanes divide a row."""
    tiling = plgpu.Tiling(((WARPS, width), (width // 32,)))
    return plgpu.Layout.TILED(tiling, warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1)


def load(ref: Any, layout: Any) -> jax.Array:
    """From device or shared memory straight into registers."""
    index = ((),) if jax.__version_info__ < (0, 11, 2) else ()  # Required before, refused after.
    return plgpu.load(ref, *index, layout=layout, optimized=False)


def store(ref: Any, value: jax.Array) -> None:
    """From registers straight into device or shared memory, however few bytes each lane has."""
    if hasattr(plgpu, "store"):  # The releases that have it refuse a narrow assignment.
        plgpu.store(ref, value, optimized=False)
    else:
        ref[...] = value


def spread(vector: jax.Array, shape: tuple[int, ...], axis: int, layout: Any) -> jax.Array:
    """Repeats a vector that lies along `axis`, to fill a matrix of that shape and layout."""
    return plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, [axis]), layout)


def silu(x: jax.Array) -> jax.Array:
    """As x/2 * (1 + tanh(x/2)), which takes one special function instead of two."""
    half = x * 0.5
    return half + half * jnp.tanh(half)
