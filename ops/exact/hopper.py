"""Exact products on Hopper GPUs: the kernel of `ops.linear.product`, for every count of rows.

The tensor cores add 16 inputs at a time, from left to right, whatever the size of a block. So it
is enough never to split the inputs, and to finish every sum in the kernel.
"""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxserve.ops.linear.blocks import Shape, choose_exact_blocks
from jaxserve.ops.linear.product import product


def linear(
    multiprocessors: int,
    x: jax.Array,  # [rows, inputs]
    weight: jax.Array,  # [halves, outputs, inputs]; two halves give silu(gate) * up
    bias: jax.Array | None,  # [outputs], added after the gate
    residual: jax.Array | None,  # [rows, outputs]
    dtype: DTypeLike,  # of the result
) -> jax.Array:
    halves, outputs, inputs = weight.shape
    # Odd sizes cost a copy of the weight. Of the usual ones, only a small router's has them.
    more_inputs = (0, -inputs % 64)
    more_outputs = (0, max(64 - outputs, -outputs % 8))
    x = jnp.pad(x, ((0, 0), more_inputs))
    weight = jnp.pad(weight, ((0, 0), more_outputs, more_inputs))
    bias = None if bias is None else jnp.pad(bias, more_outputs)
    residual = None if residual is None else jnp.pad(residual, ((0, 0), more_outputs))

    shape = Shape(len(x), x.shape[1], weight.shape[1], halves, jnp.dtype(dtype).itemsize)
    blocks = choose_exact_blocks(shape, multiprocessors)
    return product(x, weight, blocks, bias=bias, residual=residual, dtype=dtype)[:, :outputs]
