"""FP8 products on Hopper GPUs: which kernels compute one, and what XLA adds after them."""

from __future__ import annotations

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxserve.ops.fp8 import matvec, quantizer
from jaxserve.ops.fp8.blocks import Blocks, Problem, expert_blocks
from jaxserve.ops.fp8.product import Arrays, product
from jaxserve.ops.fp8.quantized import Quantized
from jaxserve.ops.fp8.xla import input_group
from jaxserve.ops.norm import Norm


def quantize_input(
    x: jax.Array, weight: Quantized, norm: Norm | None, is_normed: bool
) -> Quantized:
    """With rows in eights, as the tensor cores read them."""
    padded = jnp.pad(x, ((0, -len(x) % 8), (0, 0)))
    return quantizer.quantize_rows(padded, input_group(weight, is_normed), norm)


def in_halves(weight: Quantized, halves: int) -> Quantized:
    """As [halves, outputs, inputs]."""
    values = weight.values.reshape(halves, -1, weight.shape[-1])
    return Quantized(values, weight.scales.reshape(-1, *values.shape[:2]), weight.group)


def single_row(
    x: jax.Array, weight: Quantized, norm: Norm | None, addend: jax.Array | None
) -> jax.Array:
    return matvec.matvec(x, weight, matvec.choose_sizes(weight), norm, addend)


def problem_of(x: Quantized, weight: Quantized, rows: int, wants_fp8: bool = False) -> Problem:
    halves, outputs, inputs = weight.shape[-3:]
    return Problem(rows, inputs, outputs, halves, x.has_groups, weight.has_groups, wants_fp8)


def linear(
    x: Quantized,  # from `quantize_input`, or from an earlier product
    weight: Quantized,  # [halves, outputs, inputs]; two halves give silu(gate) * up
    blocks: Blocks,
    rows: int,
    dtype: DTypeLike,
    bias: jax.Array | None = None,  # [outputs], added after the gate
    residual: jax.Array | None = None,  # [rows, outputs]
) -> jax.Array | Quantized:  # [rows, outputs], in FP8 if the blocks quantize
    arrays = Arrays(x.values, x.scales, weight.values[None], weight.scales[:, None])
    if blocks.splits == 1:
        y = product(arrays._replace(bias=bias, residual=residual), blocks, rows, dtype)
        return y if blocks.quantizes else y[0]
    terms = list(product(arrays, blocks, rows, dtype))
    terms += [addend for addend in (bias, residual) if addend is not None]
    total = functools.reduce(jnp.add, (term.astype(jnp.float32) for term in terms))
    return total.astype(dtype)


def experts(
    multiprocessors: int,
    x: jax.Array,  # [tokens, hidden]
    gate_up: Quantized,  # [experts, 2, inner, hidden]
    down: Quantized,  # [experts, 1, hidden, inner]
    into_tiles: Callable[[jax.Array], jax.Array],  # from a row for each token to the tiles' rows
    sources: jax.Array,  # [tiles * height]: each row's token
    owners: jax.Array,  # [tiles]
    used: jax.Array,  # [1]: the tiles that have an expert, which come first
) -> jax.Array:  # [tiles * height, hidden]; the rows of unused tiles are not written
    rows = len(sources)

    def grouped(y: Quantized, weight: Quantized, wants_fp8: bool) -> jax.Array | Quantized:
        problem = problem_of(y, weight, rows, wants_fp8)
        blocks = expert_blocks(problem, multiprocessors, rows // len(owners))
        arrays = Arrays(y.values, y.scales, weight.values, weight.scales, owners=owners, used=used)
        result = product(arrays, blocks, rows, x.dtype)
        return result if blocks.quantizes else result[0]

    tokens = quantize_input(x, gate_up, None, is_normed=True)
    # As bytes, since XLA would widen FP8 values to move them.
    values = into_tiles(tokens.values.view(jnp.uint8)[: len(x)]).view(tokens.values.dtype)
    inner = grouped(Quantized(values, tokens.scales[:, sources], tokens.group), gate_up, True)
    if not isinstance(inner, Quantized):
        inner = quantize_input(inner, down, None, is_normed=False)
    y = grouped(inner, down, False)
    assert not isinstance(y, Quantized)
    return y
