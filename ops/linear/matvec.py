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

from jaxserve.ops.mosaic import WARPS, load, row_for_each_warp, store

TOGETHER = 4  # loads of the weight that a warp has in flight


def matvec(
    x: jax.Array,  # [1, width]; the width is a multiple of 64
    weight: jax.Array,  # [..., width], with outputs in fours; if `gated`, [2, outputs, width]
    norm: tuple[jax.Array, float] | None = None,  # the scale and epsilon of an RMS norm of x
    gated: bool = False,  # gives silu(gate) * up
    addend: jax.Array | None = None,  # one for each output
    **kernel_options: Any,
) -> jax.Array:  # [1, outputs]
    width, halves = x.shape[1], 2 if gated else 1
    outputs, chunk = weight.size // (halves * width), math.gcd(width, 256)
    matrix = row_for_each_warp(chunk)
    row, column = matrix.reduce(0), matrix.reduce(1)
    inputs = {"x": x.ravel(), "weight": weight.reshape(halves, outputs, width)}
    inputs |= {"scale": norm[0]} if norm else {}
    inputs |= {} if addend is None else {"addend": addend.ravel()}

    def for_each_warp(part: jax.Array) -> jax.Array:
        return plgpu.layout_cast(lax.broadcast_in_dim(part, (WARPS, chunk), [1]), matrix)

    def matvec(*arrays: Any) -> None:
        refs, out = dict(zip(inputs, arrays[:-1], strict=True)), arrays[-1]
        own = pl.ds(lax.axis_index("block") * WARPS, WARPS)

        def read(name: str, index: Any, layout: Any) -> jax.Array:
            return load(refs[name].at[index], layout).astype(jnp.float32)

        def add_chunks(first: Any, count: int, sums: list[jax.Array]) -> list[jax.Array]:
            spans = [pl.ds((first + i) * chunk, chunk) for i in range(count)]
            weights = [[read("weight", (h, own, s), matrix) for h in range(halves)] for s in spans]
            for span, parts in zip(spans, weights, strict=True):
                plain = read("x", span, row)
                scaled = for_each_warp(plain * read("scale", span, row) if norm else plain)
                terms = [part * scaled for part in parts]
                terms += [for_each_warp(plain * plain)] if norm else []
                sums = [total + term for total, term in zip(sums, terms, strict=True)]
            return sums

        zeros = plgpu.layout_cast(jnp.zeros((WARPS, chunk), jnp.float32), matrix)
        rounds, odd = divmod(width // chunk, TOGETHER)
        sums = add_chunks(0, odd, [zeros] * (halves + bool(norm)))
        if rounds:
            sums = lax.fori_loop(
                0, rounds, lambda i, sums: add_chunks(odd + i * TOGETHER, TOGETHER, sums), sums
            )
        totals = [total.sum(axis=1) for total in sums]
        if norm:
            # The norm divides all of x by one number, so that can wait until the end.
            factor = lax.rsqrt(totals.pop() * (1 / width) + norm[1])
            totals = [total * factor for total in totals]
        y = totals[0] / (1 + jnp.exp(-totals[0])) * totals[1] if gated else totals[0]
        if addend is not None:
            y += read("addend", own, column)
        store(out.at[own], y.astype(out.dtype))

    return plgpu.kernel(
        matvec,
        out_type=jax.ShapeDtypeStruct((outputs,), x.dtype),
        grid=(outputs // WARPS,),
        grid_names=("block",),
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane, reduction_scratch_bytes=0
        ),
        **kernel_options,
    )(*inputs.values())[None]
