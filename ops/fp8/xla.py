"""Rounds a product's operands to FP8 in plain XLA: for any device, and as the kernels' reference.

The rounded operands go to an ordinary product. Gradients pass straight through the rounding.
"""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxserve.ops.exact.arithmetic import settle
from jaxserve.ops.exact.xla import norm_factors
from jaxserve.ops.fp8.quantized import (
    GROUP,
    FP8Weight,
    MasterWeight,
    Quantized,
    dequantize,
    quantize,
    quantized,
)
from jaxserve.ops.norm import Norm, rms_norm


def input_group(weight: FP8Weight, is_normed: bool) -> int:
    """How many of a product's inputs share a scale. No scale spans two rows.

    A norm sees a whole row, so it can give the row one scale. Any other kernel sees a part of one.
    """
    inputs = weight.shape[-1]
    if weight.group < inputs:
        return weight.group
    return inputs if is_normed else GROUP


def quantize_rows(
    x: jax.Array, group: int, norm: Norm | None = None, exact: bool = False
) -> Quantized:
    """`norm(x)` for x [rows, inputs].

    The norm's division goes into the scales. So the values do not depend on how its sum is rounded,
    and a kernel can multiply them before it has that sum.
    """
    # XLA might otherwise skip the rounding of x to its dtype, in some programs and not in others.
    wide = settle(x) if exact else jax.lax.optimization_barrier(x).astype(jnp.float32)
    if norm is None:
        return quantize(wide, group)
    if exact:
        scaled = quantize(wide * settle(norm.scale), group)
        factors = norm_factors(wide, norm.eps)
    else:
        scaled = quantize(wide * norm.scale, group)
        factors = jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1) + norm.eps)
    return dataclasses.replace(scaled, scales=scaled.scales * factors)


def rounded_input(
    x: jax.Array, weight: FP8Weight, norm: Norm | None, is_normed: bool, exact: bool
) -> jax.Array:
    """`norm(x)` as the product with `weight` sees it."""
    fixed, fixed_norm = jax.lax.stop_gradient((x, norm))
    rows = quantize_rows(fixed, input_group(weight, is_normed), fixed_norm, exact)
    unrounded = x if norm is None else rms_norm(x, norm)
    return straight_through(dequantize(rows, x.dtype), unrounded)


def rounded_weight(weight: FP8Weight, dtype: DTypeLike) -> jax.Array:
    if isinstance(weight, MasterWeight):
        return straight_through(dequantize(quantized(weight), dtype), weight.array)
    return dequantize(weight, dtype)


@jax.custom_jvp
def straight_through(value: jax.Array, source: jax.Array) -> jax.Array:
    """`value`, with the gradient of `source`."""
    return value


@straight_through.defjvp
def _source_tangent(
    primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    return straight_through(*primals), tangents[1]
