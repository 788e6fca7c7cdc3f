"""A layer's operations in plain XLA, each giving a row the same bits in any program.

Each settles its inputs, since XLA may have skipped their rounding, and rounds its result.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxserve.ops.exact.arithmetic import rounded, settle, sum_in_pairs
from jaxserve.ops.norm import Norm
from jaxserve.ops.rope import Rotation

ROWS = 16  # in every matrix product. XLA picks the order of a product's sums by its shape.


def linear(
    x: jax.Array,  # [rows, inputs]
    weight: jax.Array,  # [halves, outputs, inputs]; two halves give silu(gate) * up
    bias: jax.Array | None,  # [outputs], added after the gate
    residual: jax.Array | None,  # [rows, outputs]
    dtype: DTypeLike,  # of the result
) -> jax.Array:
    y = product(x, weight)
    if len(weight) == 2:
        y = gate(y)
    for addend in (bias, residual):
        if addend is not None:
            y = settle(y + settle(addend))
    return rounded(y, dtype)


def product(x: jax.Array, weight: jax.Array) -> jax.Array:
    """x [rows, inputs] and weight [..., inputs] give float32 [rows, outputs]."""
    rows, inputs = x.shape
    weight = widened(weight).reshape(-1, inputs)
    blocks = jnp.pad(settle(x), ((0, -rows % ROWS), (0, 0))).reshape(-1, ROWS, inputs)
    sums = lax.map(lambda block: block_product(block, weight), blocks)
    return sums.reshape(-1, len(weight))[:rows]


def widened(weight: jax.Array) -> jax.Array:
    """A trainer's weight may have just been cast down, and XLA must not undo that."""
    return weight if weight.dtype == jnp.float32 else settle(weight)


def block_product(block: jax.Array, weight: jax.Array) -> jax.Array:
    """`product` for float32 [ROWS, inputs] and [outputs, inputs]."""
    # The barriers keep XLA from moving a padding or a slice into the product.
    block, weight = lax.optimization_barrier((block, weight))
    sums = lax.dot_general(block, weight, (((1,), (1,)), ((), ())), precision="highest")
    return settle(lax.optimization_barrier(sums))


def gate(sums: jax.Array) -> jax.Array:
    """silu(gate) * up: float32 [rows, 2 * inner] to [rows, inner]."""
    gate, up = jnp.split(sums, 2, axis=1)
    return settle(settle(jax.nn.silu(gate)) * up)


def gelu_gate(sums: jax.Array) -> jax.Array:
    """gelu(gate) * up, with GELU's tanh form: [rows, 2 * inner] to [rows, inner]."""
    gate, up = jnp.split(settle(sums), 2, axis=1)
    cubic = settle(0.044715 * settle(settle(gate * gate) * gate))
    bend = settle(jnp.tanh(settle(math.sqrt(2 / math.pi) * settle(gate + cubic))))
    return rounded(settle(0.5 * gate * settle(1 + bend)) * up, sums.dtype)


def add(x: jax.Array, y: jax.Array) -> jax.Array:
    return rounded(settle(x) + settle(y), x.dtype)


def rms_norm(x: jax.Array, norm: Norm) -> jax.Array:
    wide = settle(x)
    factors = norm_factors(wide, norm.eps)
    return rounded(settle(wide * factors[..., None]) * settle(norm.scale), x.dtype)


def norm_factors(wide: jax.Array, eps: float) -> jax.Array:
    """What the RMS norm multiplies each row by, for settled float32 rows."""
    mean = settle(sum_in_pairs(wide * wide) * (1 / wide.shape[-1]))
    # Not rsqrt, which a CPU approximates in one way for a vector and in another for a number.
    return settle(1 / settle(jnp.sqrt(mean + eps)))


def rotate(x: jax.Array, rotation: Rotation) -> jax.Array:
    cos, sin = (jnp.expand_dims(settle(part), range(1, x.ndim - 1)) for part in rotation)
    first, second = jnp.split(settle(x), 2, axis=-1)
    turned = [
        settle(first * cos) - settle(second * sin),
        settle(second * cos) + settle(first * sin),
    ]
    return rounded(jnp.concatenate(turned, axis=-1), x.dtype)


def shortened(rotation: Rotation, dtype: DTypeLike) -> Rotation:
    """With so few bits that their products with numbers of a 16-bit `dtype` fit a float32."""
    bits = 22 - jnp.finfo(dtype).nmant
    return Rotation(*(lax.reduce_precision(part, 8, bits) for part in rotation))
