"""`Backend.linear` for a weight in FP8. Its input is rounded to FP8 too, row by row."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from jaxserve.ops.backend import Backend, finish
from jaxserve.ops.fp8 import xla
from jaxserve.ops.fp8.blocks import can_take, choose_blocks
from jaxserve.ops.fp8.quantized import FP8Weight, Quantized, dequantize, quantized
from jaxserve.ops.linear.low_rank import Factors
from jaxserve.ops.linear.xla import product as plain_product
from jaxserve.ops.norm import Norm


class Rounded(NamedTuple):
    """The input of a product, which the kernel that made it has already rounded to FP8."""

    rows: Quantized
    dtype: np.dtype  # that it stands for


def has_kernel(backend: Backend, weight: object) -> bool:
    return backend.kernel == "hopper" and can_take(weight)


def quantized_linear(
    backend: Backend,
    x: jax.Array | Rounded,
    weight: FP8Weight,
    bias: jax.Array | None = None,
    *,
    norm: Norm | None = None,
    gated: bool = False,
    residual: jax.Array | None = None,
    all_reduce: bool = False,
    adapters: tuple[Factors, jax.Array] | None = None,  # as `Backend.adapted_linear` takes them
    wants_fp8: bool = False,  # whether the result may be a `Rounded`
) -> jax.Array | Rounded:
    """Adapters read the rounded input, as they would if they were a part of the weight."""
    # The kernels add nothing before their gate.
    if not has_kernel(backend, weight) or (gated and bias is not None):
        assert not isinstance(x, Rounded)
        product: Callable[..., jax.Array] = backend.linear
        if adapters is not None:
            product = functools.partial(backend.adapted_linear, *adapters)
        x = xla.rounded_input(x, weight, norm, norm is not None, backend.exact)
        rounded = xla.rounded_weight(weight, x.dtype)
        return product(x, rounded, bias, gated=gated, residual=residual, all_reduce=all_reduce)

    from jaxserve.ops.fp8 import hopper

    # Whether nothing comes between the sums and the gate, the bias or the residual.
    is_fused = not all_reduce and adapters is None
    weight = hopper.in_halves(quantized(weight), 2 if gated and is_fused else 1)
    bias = None if bias is None else bias.ravel()
    if isinstance(x, Rounded):
        operand = x.rows
        rows = operand.shape[0]
    elif len(x) == 1 and adapters is None and not backend.exact:
        if is_fused and (bias is None or residual is None):  # The kernel has one addend.
            return hopper.single_row(x, weight, norm, bias if residual is None else residual)
        y = hopper.single_row(x, weight, norm, None)
        return finish(y, bias, gated and not is_fused, residual, all_reduce)
    else:
        operand = hopper.quantize_input(x, weight, norm, is_normed=norm is not None)
        rows = len(x)

    problem = hopper.problem_of(operand, weight, rows, wants_fp8 and is_fused and rows % 8 == 0)
    blocks = choose_blocks(problem, backend.multiprocessors, backend.exact)
    if is_fused:
        result = hopper.linear(operand, weight, blocks, rows, x.dtype, bias, residual)
        return Rounded(result, x.dtype) if isinstance(result, Quantized) else result
    update = None
    if adapters is not None:
        factors, uses = adapters
        rounded = dequantize(operand, x.dtype)[:rows, : problem.inputs]
        update = plain_product(backend.shrink(rounded, factors.a, uses), factors.b)
    sums = hopper.linear(operand, weight, blocks, rows, x.dtype, residual=update)
    assert not isinstance(sums, Quantized)
    return finish(sums, bias, gated, residual, all_reduce)
