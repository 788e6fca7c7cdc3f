"""A single row's product with an FP8 weight, and its neighbours, as one kernel for Hopper GPUs.

As in `ops.linear.matvec`, each warp sums a few outputs in float32 while the weight streams by. It
also rounds x, with no pass to find a scale: under a power of two, rounding to FP8 is rounding to
four bits. The two differ only in values under 2**-14 of the largest, of which FP8 keeps fewer bits.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxserve.ops.fp8.quantized import GROUP, Quantized
from jaxserve.ops.mosaic import WARPS, compiler_params, load, row_for_each_warp, spread, store
from jaxserve.ops.norm import Norm


class Sizes(NamedTuple):
    outputs: int  # of each warp. They share the work of rounding x.
    chunk: int  # inputs in one load of a warp
    together: int  # chunks that a warp has in flight


def choose_sizes(weight: Quantized) -> Sizes:
    """The fastest that `benchmarks/fp8.py` found. In a gate, two outputs are four rows."""
    halves, _, inputs = weight.shape
    chunk = GROUP if weight.has_groups else math.gcd(inputs, 256 * halves)
    chunks = inputs // chunk
    rounds = pl.cdiv(chunks, min(8, 2048 // chunk))
    return Sizes(2, chunk, pl.cdiv(chunks, rounds))


def matvec(
    x: jax.Array,  # [1, inputs]; the inputs are a multiple of 64, and of GROUP if there are groups
    weight: Quantized,  # [halves, outputs in eights, inputs]; two halves give silu(gate) * up
    sizes: Sizes,
    norm: Norm | None = None,  # of x
    addend: jax.Array | None = None,  # one for each output
) -> jax.Array:  # [1, outputs]
    halves, outputs, inputs = weight.shape
    chunk = sizes.chunk
    shape = WARPS * sizes.outputs, chunk
    matrix = row_for_each_warp(chunk)
    row = matrix.reduce(0)
    column = matrix.reduce(1)
    operands = {"x": x.ravel(), "weight": weight.values, "scales": weight.scales}
    if norm is not None:
        operands["gain"] = norm.scale
    if addend is not None:
        operands["addend"] = addend.ravel()

    def fp8_matvec(*arrays: Any) -> None:
        *sources, out = arrays
        refs = dict(zip(operands, sources, strict=True))
        own = pl.ds(lax.axis_index("block") * shape[0], shape[0])

        def read(name: str, index: Any, layout: Any) -> jax.Array:
            return load(refs[name].at[index], layout).astype(jnp.float32)

        def add_chunks(first: Any, count: int, sums: list[jax.Array]) -> list[jax.Array]:
            spans = [pl.ds((first + i) * chunk, chunk) for i in range(count)]
            stream = refs["weight"]
            loaded = [[load(stream.at[h, own, s], matrix) for h in range(halves)] for s in spans]
            for index, (span, parts) in enumerate(zip(spans, loaded, strict=True)):
                plain = read("x", span, row)
                scaled = plain * read("gain", span, row) if norm else plain
                rounded = spread(_to_four_bits(scaled), shape, 1, matrix)
                terms = [part.astype(jnp.float32) * rounded for part in parts]
                if weight.has_groups:
                    for half in range(halves):
                        scales = read("scales", (first + index, half, own), column)
                        terms[half] *= spread(scales, shape, 0, matrix)
                if norm:
                    terms.append(plain * plain)
                sums = [total + term for total, term in zip(sums, terms, strict=True)]
            return sums

        sums = [plgpu.layout_cast(jnp.zeros(shape, jnp.float32), matrix)] * halves
        if norm:
            sums.append(plgpu.layout_cast(jnp.zeros(chunk, jnp.float32), row))
        together = sizes.together
        rounds, odd = divmod(inputs // chunk, together)
        sums = add_chunks(0, odd, sums)
        if rounds:
            sums = lax.fori_loop(
                0, rounds, lambda i, sums: add_chunks(odd + i * together, together, sums), sums
            )
        totals = [total.sum(axis=1) for total in sums[:halves]]
        if not weight.has_groups:
            totals = [y * read("scales", (0, half, own), column) for half, y in enumerate(totals)]
        if norm:
            squares = spread(sums[-1], shape, 1, matrix).sum(axis=1)
            totals = [total * lax.rsqrt(squares * (1 / inputs) + norm.eps) for total in totals]
        y = totals[0]
        if halves == 2:
            y = y / (1 + jnp.exp(-y)) * totals[1]
        if addend is not None:
            y += read("addend", own, column)
        store(out.at[own], y.astype(out.dtype))

    return plgpu.kernel(
        fp8_matvec,
        out_type=jax.ShapeDtypeStruct((outputs,), x.dtype),
        grid=(outputs // shape[0],),
        grid_names=("block",),
        compiler_params=compiler_params(),
    )(*operands.values())[None]


def _to_four_bits(x: jax.Array) -> jax.Array:
    """Adding a number 2**20 times as large rounds off the other 20 bits, with ties to even."""
    large = x * 2.0**20
    return (x + large) - large
