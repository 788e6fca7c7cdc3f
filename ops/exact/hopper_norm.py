"""The RMS norm as a kernel for Hopper GPUs. A warp takes a row, however many rows there are."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxserve.ops.mosaic import WARPS, compiler_params, load, row_for_each_warp, spread, store
from jaxserve.ops.norm import Norm


def rms_norm(x: jax.Array, norm: Norm) -> jax.Array:
    """For x [rows, width], with a width that is a multiple of 64."""
    rows, width = x.shape
    chunk = math.gcd(width, 256)
    matrix = row_for_each_warp(chunk)
    spans = [pl.ds(start, chunk) for start in range(0, width, chunk)]

    def exact_norm(x: Any, scale: Any, out: Any) -> None:
        own = pl.ds(lax.axis_index("block") * WARPS, WARPS)
        parts = [load(x.at[own, span], matrix).astype(jnp.float32) for span in spans]
        # Before any store, so that all the loads are in flight together.
        scales = [load(scale.at[span], matrix.reduce(0)) for span in spans]
        squares = parts[0] * parts[0]
        for part in parts[1:]:
            squares += part * part
        factor = lax.rsqrt(squares.sum(axis=1) * (1 / width) + norm.eps)
        factor = spread(factor, (WARPS, chunk), 0, matrix)
        for span, part, gain in zip(spans, parts, scales, strict=True):
            gain = spread(gain.astype(jnp.float32), (WARPS, chunk), 1, matrix)
            store(out.at[own, span], (part * factor * gain).astype(out.dtype))

    padded = jnp.pad(x, ((0, -rows % WARPS), (0, 0)))
    return plgpu.kernel(
        exact_norm,
        out_type=jax.ShapeDtypeStruct(padded.shape, x.dtype),
        grid=(len(padded) // WARPS,),
        grid_names=("block",),
        compiler_params=compiler_params(),
    )(padded, norm.scale)[:rows]
