"""The RMS norm and the rounding to FP8, as one kernel for Hopper GPUs. A warp takes a row.

It gives what `xla.quantize_rows` does, and sums a row's squares in one order for any count of rows.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxserve.ops.fp8.quantized import FP8, GROUP, Quantized, reciprocal, scale_for
from jaxserve.ops.mosaic import WARPS, compiler_params, load, row_for_each_warp, spread, store
from jaxserve.ops.norm import Norm

TOGETHER = 16  # loads that a warp has in flight, at most
TOGETHER_IN_PARTS = 8  # the same where thread blocks divide a row, so that there are more of them


def quantize_rows(x: jax.Array, group: int, norm: Norm | None = None) -> Quantized:
    """For x [rows in fours, inputs in 64s], and a `group` of all the inputs or of GROUP."""
    rows, inputs = x.shape
    has_groups = group < inputs
    if has_groups and inputs % GROUP:
        assert norm is None
        x = jnp.pad(x, ((0, 0), (0, -inputs % GROUP)))
    chunk = GROUP if has_groups else math.gcd(inputs, 256)
    chunks = x.shape[1] // chunk
    # Groups need nothing of each other, unless a norm joins them.
    in_parts = has_groups and norm is None
    most = TOGETHER_IN_PARTS if in_parts else TOGETHER
    together = max(count for count in range(1, most + 1) if chunks % count == 0)
    rounds = chunks // together
    matrix = row_for_each_warp(chunk)
    shape = WARPS, chunk

    def fp8_quantize(x: Any, *refs: Any) -> None:
        *gains, values, scales = refs
        own = pl.ds(lax.axis_index("block") * WARPS, WARPS)

        def read(first: Any) -> list[tuple[jax.Array, jax.Array]]:
            """Some chunks of x, and each times the norm's scale."""
            pairs = []
            for index in range(together):
                span = pl.ds((first + index) * chunk, chunk)
                plain = load(x.at[own, span], matrix).astype(jnp.float32)
                scaled = plain
                if gains:
                    gain = load(gains[0].at[span], matrix.reduce(0)).astype(jnp.float32)
                    scaled = plain * spread(gain, shape, 1, matrix)
                pairs.append((plain, scaled))
            return pairs

        def measure(first: Any, found: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            squares, peaks = found
            for plain, scaled in read(first):
                squares += plain * plain
                peaks = jnp.maximum(peaks, jnp.abs(scaled))
            return squares, peaks

        def in_rounds(body: Callable[[Any, Any], Any], carry: Any) -> Any:
            if rounds == 1:
                return body(0, carry)
            return lax.fori_loop(0, rounds, lambda i, carry: body(i * together, carry), carry)

        factor = row_scale = None
        if not in_parts:
            zeros = plgpu.layout_cast(jnp.zeros(shape, jnp.float32), matrix)
            squares, peaks = in_rounds(measure, (zeros, zeros))
            row_scale = scale_for(peaks.max(axis=1))
            if norm is not None:
                factor = lax.rsqrt(squares.sum(axis=1) * (1 / inputs) + norm.eps)

        def write_scale(index: Any, scale: Any) -> None:
            store(scales.at[index, own], scale if factor is None else scale * factor)

        def write(first: Any, _: None) -> None:
            for index, (_plain, scaled) in enumerate(read(first)):
                scale = row_scale
                if has_groups:
                    scale = scale_for(jnp.abs(scaled).max(axis=1))
                    write_scale(first + index, scale)
                divided = scaled * spread(reciprocal(scale), shape, 0, matrix)
                store(values.at[own, pl.ds((first + index) * chunk, chunk)], divided.astype(FP8))

        if in_parts:
            write(lax.axis_index("part") * together, None)
        else:
            in_rounds(write, None)
        if not has_groups:
            write_scale(0, row_scale)

    values, scales = plgpu.kernel(
        fp8_quantize,
        out_type=(
            jax.ShapeDtypeStruct(x.shape, FP8),
            jax.ShapeDtypeStruct((chunks if has_groups else 1, rows), jnp.float32),
        ),
        grid=(rows // WARPS, rounds if in_parts else 1),
        grid_names=("block", "part"),
        compiler_params=compiler_params(),
    )(x, *([] if norm is None else [norm.scale]))
    return Quantized(values, scales, group)
