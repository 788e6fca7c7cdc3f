"""The product of a single row with a weight, and its neighbours, as one kernel for Hopper GPUs.

A lone sequence reads all the weights for every token, and whatever else runs is time lost. So the
norm before a product, and the gate, bias or residual after it, are done while the weight streams
by. Each warp sums one output, and needs neither tensor cores nor shared memory.
"""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jaxserve.ops.mosaic import WARPS, compiler_params, load, row_for_each_warp, spread, store
from jaxserve.ops.norm import Norm

IN_FLIGHT = 12288  # loads of the weight, by all warps together, that keep the memory busy


def loads_together(rows: int) -> int:
    """Chunks that a warp has in flight. A weight of few rows has few warps, so each takes more."""
    return next((count for count in (4, 8) if count * rows >= IN_FLIGHT), 16)


def matvec(
    x: jax.Array,  # [1, width]; the width is a multiple of 64
    weight: jax.Array,  # [..., width], with outputs in fours; if `gated`, [2, outputs, width]
    norm: Norm | None = None,  # of x
    gated: bool = False,  # gives silu(gate) * up
    addend: jax.Array | None = None,  # one for each output
    dtype: DTypeLike | None = None,  # of the result, if not that of x
) -> jax.Array:  # [1, outputs]
    width = x.shape[1]
    halves = 2 if gated else 1
    outputs = weight.size // (halves * width)
    chunk = math.gcd(width, 256)
    matrix = row_for_each_warp(chunk)
    row = matrix.reduce(0)
    column = matrix.reduce(1)
    inputs = {"x": x.ravel(), "weight": weight.reshape(halves, outputs, width)}
    if norm is not None:
        inputs["scale"] = norm.weight
    if addend is not None:
        inputs["addend"] = addend.ravel()

    def for_each_warp(part: jax.Array) -> jax.Array:
        return spread(part, (WARPS, chunk), 1, matrix)

    def matvec(*arrays: Any) -> None:
        *sources, out = arrays
        refs = dict(zip(inputs, sources, strict=True))
        own = pl.ds(lax.axis_index("block") * WARPS, WARPS)

        def read(name: str, index: Any, layout: Any) -> jax.Array:
            return load(refs[name].at[index], layout).astype(jnp.float32)

        def read_scale(span: Any, norm: Norm) -> jax.Array:
            weight = read("scale", span, row)
            return weight + norm.offset if norm.offset else weight

        def add_chunks(first: Any, count: int, sums: list[jax.Array]) -> list[jax.Array]:
            spans = [pl.ds((first + i) * chunk, chunk) for i in range(count)]
            weights = [[read("weight", (h, own, s), matrix) for h in range(halves)] for s in spans]
            for span, parts in zip(spans, weights, strict=True):
                plain = read("x", span, row)
                scaled = for_each_warp(plain * read_scale(span, norm) if norm else plain)
                terms = [part * scaled for part in parts]
                if norm:
                    terms.append(for_each_warp(plain * plain))
                sums = [total + term for total, term in zip(sums, terms, strict=True)]
            return sums

        zeros = plgpu.layout_cast(jnp.zeros((WARPS, chunk), jnp.float32), matrix)
        together = loads_together(halves * outputs)
        rounds, odd = divmod(width // chunk, together)
        sums = add_chunks(0, odd, [zeros] * (halves + bool(norm)))
        if rounds:
            sums = lax.fori_loop(
                0, rounds, lambda i, sums: add_chunks(odd + i * together, together, sums), sums
            )
        totals = [total.sum(axis=1) for total in sums]
        if norm:
            # The norm divides all of x by one number, so that can wait until the end.
            factor = lax.rsqrt(totals.pop() * (1 / width) + norm.eps)
            totals = [total * factor for total in totals]
        y = totals[0]
        if gated:
            y = y / (1 + jnp.exp(-y)) * totals[1]
        if addend is not None:
            y += read("addend", own, column)
        store(out.at[own], y.astype(out.dtype))

    return plgpu.kernel(
        matvec,
        out_type=jax.ShapeDtypeStruct((outputs,), x.dtype if dtype is None else dtype),
        grid=(outputs // WARPS,),
        grid_names=("block",),
        compiler_params=compiler_params(),
    )(*inputs.values())[None]
