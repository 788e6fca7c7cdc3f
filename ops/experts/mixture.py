"""A layer's experts: the rows are sorted by expert, multiplied in tiles, and summed by token."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxserve.ops.collectives import sum_shards
from jaxserve.ops.exact.xla import ROWS
from jaxserve.ops.experts import exact as exact_experts
from jaxserve.ops.experts import xla
from jaxserve.ops.experts.routing import Routing, lay_out, most_tiles
from jaxserve.ops.fp8.blocks import can_take
from jaxserve.ops.fp8.quantized import FP8Weight, quantized
from jaxserve.ops.fp8.xla import rounded_input, rounded_weight

Stack = jax.Array | FP8Weight  # [experts, halves, outputs, inputs]


def mix(
    kernel: str,
    multiprocessors: int,
    exact: bool,
    x: jax.Array,
    gate_up: Stack,
    down: Stack,
    routing: Routing,
) -> jax.Array:
    """See `Backend.experts`."""
    if kernel == "hopper" and can_take(gate_up) and can_take(down):
        results = _in_fp8(multiprocessors, x, gate_up, down, routing.experts)
    else:
        results = _in_floats(kernel, exact, x, gate_up, down, routing.experts)
    if exact:
        return exact_experts.weighted_sum(results, routing.shares)
    total = (results * routing.shares[:, :, None]).sum(axis=1)
    return sum_shards(total.astype(x.dtype))


def _in_fp8(
    multiprocessors: int, x: jax.Array, gate_up: FP8Weight, down: FP8Weight, experts: jax.Array
) -> jax.Array:  # [tokens, top_k, hidden]
    from jaxserve.ops.fp8 import hopper

    count = gate_up.shape[0]
    tiles = lay_out(experts, count, _kernel_height(xla.tile_height(experts.size, count)))
    weights = quantized(gate_up), quantized(down)
    return hopper.experts(multiprocessors, x, *weights, tiles.sources, tiles.owners)[tiles.rows]


def _in_floats(
    kernel: str, exact: bool, x: jax.Array, gate_up: Stack, down: Stack, experts: jax.Array
) -> jax.Array:  # [tokens, top_k, hidden]
    count, _, inner, hidden = gate_up.shape
    product = xla.grouped_product
    height = xla.tile_height(experts.size, count)
    if _is_fused(kernel, inner, hidden, x.dtype):
        from jaxserve.ops.experts import hopper

        product = hopper.grouped_product
        height = _kernel_height(height)
    elif exact:
        product = exact_experts.grouped_product
        height = ROWS
    tiles = lay_out(experts, count, height)
    y, weight = _operands(x, gate_up, exact, is_normed=True)
    y = product(y[tiles.sources], weight, tiles.owners)
    y = product(*_operands(y, down, exact, is_normed=False), tiles.owners)
    return y[tiles.rows]


def _operands(
    x: jax.Array, weight: Stack, exact: bool, is_normed: bool
) -> tuple[jax.Array, jax.Array]:
    if isinstance(weight, FP8Weight):
        return rounded_input(x, weight, None, is_normed, exact), rounded_weight(weight, x.dtype)
    return x, weight


def workspace(
    kernel: str, choices: int, count: int, inner: int, hidden: int, dtype: DTypeLike
) -> int:
    """See `Backend.experts_workspace`."""
    height = xla.tile_height(choices, count)
    if _is_fused(kernel, inner, hidden, dtype):
        height = _kernel_height(height)
        per_tile = height * (2 * hidden + inner)
    else:
        per_tile = height * (2 * hidden + 3 * inner) + 2 * inner * hidden
    return most_tiles(choices, count, height) * per_tile * jnp.dtype(dtype).itemsize


def _is_fused(kernel: str, inner: int, hidden: int, dtype: DTypeLike) -> bool:
    is_aligned = inner % 64 == 0 and hidden % 64 == 0
    return kernel == "hopper" and is_aligned and jnp.dtype(dtype) == jnp.bfloat16


def _kernel_height(average: int) -> int:
    """The tensor cores take rows 64 at a time. A taller tile reads a busy expert less often."""
    return 64 if average <= 64 else 128
