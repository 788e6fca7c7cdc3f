"""A layer's experts: the rows are sorted by expert, multiplied in tiles, and summed by token."""

from collections.abc import Callable
from functools import partial, reduce

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxserve.ops.collectives import sum_shards
from jaxserve.ops.exact.xla import ROWS
from jaxserve.ops.experts import exact as exact_experts
from jaxserve.ops.experts import xla
from jaxserve.ops.experts.routing import Routing, Tiles, lay_out, most_tiles
from jaxserve.ops.fp8.blocks import can_take
from jaxserve.ops.fp8.quantized import FP8Weight, quantized
from jaxserve.ops.fp8.xla import rounded_input, rounded_weight
from jaxserve.ops.linear.blocks import SLAB, Shape, expert_blocks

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
    count, _, inner, hidden = gate_up.shape
    height = xla.tile_height(routing.experts.size, count)
    if kernel == "hopper" and can_take(gate_up) and can_take(down):
        tiles = lay_out(routing.experts, count, max(_kernel_height(height), SLAB))
        y = _in_fp8(multiprocessors, x, gate_up, down, tiles)
    elif _is_fused(kernel, inner, hidden, x.dtype):
        tiles = lay_out(routing.experts, count, _kernel_height(height))
        product = partial(_kernel_product, multiprocessors, tiles)
        y = _in_floats(partial(_scattered, tiles), product, exact, x, gate_up, down)
    else:
        tiles = lay_out(routing.experts, count, ROWS if exact else height)
        product = partial((exact_experts if exact else xla).grouped_product, owners=tiles.owners)
        y = _in_floats(partial(_rows_of, rows=tiles.sources), product, exact, x, gate_up, down)

    # Otherwise XLA works out each share anew for every feature. `lay_out` does the same for rows.
    shares = jax.lax.optimization_barrier(routing.shares)
    if exact:
        return exact_experts.weighted_sum(y[tiles.rows], shares)
    terms = (_rows_of(y, tiles.rows[:, k]) * shares[:, k, None] for k in range(shares.shape[1]))
    total = reduce(jnp.add, terms)
    return sum_shards(total.astype(x.dtype))


def _in_fp8(
    multiprocessors: int, x: jax.Array, gate_up: FP8Weight, down: FP8Weight, tiles: Tiles
) -> jax.Array:  # [tiles * height, hidden]
    from jaxserve.ops.fp8 import hopper

    weights = quantized(gate_up), quantized(down)
    into_tiles = partial(_scattered, tiles)
    return hopper.experts(
        multiprocessors, x, *weights, into_tiles, tiles.sources, tiles.owners, tiles.used
    )


def _in_floats(
    into_tiles: Callable[[jax.Array], jax.Array],
    product: Callable[[jax.Array, jax.Array], jax.Array],
    exact: bool,
    x: jax.Array,
    gate_up: Stack,
    down: Stack,
) -> jax.Array:  # [tiles * height, hidden]
    y, weight = _operands(x, gate_up, exact, is_normed=True)
    y = product(into_tiles(y), weight)
    return product(*_operands(y, down, exact, is_normed=False))


def _kernel_product(
    multiprocessors: int, tiles: Tiles, x: jax.Array, weight: jax.Array
) -> jax.Array:
    from jaxserve.ops.linear.product import grouped_product

    _, halves, outputs, inputs = weight.shape
    count = len(tiles.owners)
    tile = Shape(len(x) // count, inputs, outputs, halves)
    blocks = expert_blocks(tile, count, multiprocessors)
    return grouped_product(x, weight, tiles.owners, tiles.used, blocks)


def _scattered(tiles: Tiles, x: jax.Array) -> jax.Array:
    """Leaves the padding unwritten. It may hold NaN, which only a gradient would pass on."""
    places = jax.lax.empty((len(tiles.sources), x.shape[1]), x.dtype).at[tiles.rows]
    return places.set(
        x[:, None], unique_indices=True, mode="promise_in_bounds", wrap_negative_indices=False
    )


def _rows_of(x: jax.Array, rows: jax.Array) -> jax.Array:
    return x.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)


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
        height = max(_kernel_height(height), SLAB)  # as in FP8
        per_tile = height * (2 * hidden + inner)
    else:
        per_tile = height * (2 * hidden + 3 * inner) + 2 * inner * hidden
    return most_tiles(choices, count, height) * per_tile * jnp.dtype(dtype).itemsize


def _is_fused(kernel: str, inner: int, hidden: int, dtype: DTypeLike) -> bool:
    is_aligned = inner % 64 == 0 and hidden % 64 == 0
    return kernel == "hopper" and is_aligned and jnp.dtype(dtype) == jnp.bfloat16


def _kernel_height(average: int) -> int:
    """Room for twice the average. A second tile reads its expert again, and padding is read too."""
    return next((height for height in (16, 32, 64) if height >= 2 * average), 128)
