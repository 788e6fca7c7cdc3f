"""Arithmetic that leaves XLA no choice of rounding.

XLA picks the order of a sum by the array's shape. When it fuses operations, it also skips the
roundings between them and joins a product to the next sum. What it fuses varies with the program.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

FRACTION_BITS = 36  # at least, that `sum_of_fractions` keeps of each term


def settle(x: jax.Array, dtype: DTypeLike | None = None) -> jax.Array:
    """x as float32, rounded to the precision of `dtype` (its own by default) whatever XLA fuses.

    A float32 loses its last bit, since XLA would remove a rounding that changes nothing.
    """
    info = jnp.finfo(x.dtype if dtype is None else dtype)
    return lax.reduce_precision(x.astype(jnp.float32), info.nexp, min(info.nmant, 22))


def rounded(x: jax.Array, dtype: DTypeLike | None = None) -> jax.Array:
    """`x.astype(dtype)`, with a rounding that XLA cannot skip."""
    return settle(x, dtype).astype(x.dtype if dtype is None else dtype)


def sum_in_pairs(x: jax.Array, axis: int = -1) -> jax.Array:
    """The float32 sum along a short axis, by adding its halves until one entry is left."""
    x = jnp.moveaxis(settle(x), axis, -1)
    size = 1 << (x.shape[-1] - 1).bit_length()
    x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, size - x.shape[-1])])
    while size > 1:
        size //= 2
        x = x[..., :size] + x[..., size:]
    return x[..., 0]


def sum_of_fractions(x: jax.Array, axis: int | tuple[int, ...]) -> jax.Array:
    """The sum of float32 terms from 0 to 1, along axes of any length.

    Each term is cut into a few integers. Their sums are the same in any order, so XLA may use its
    fastest.
    """
    axes = (axis,) if isinstance(axis, int) else axis
    bits = min(24, 31 - math.prod(x.shape[a] for a in axes).bit_length())
    digits = []
    rest = settle(x)
    for _ in range(-(-FRACTION_BITS // bits)):
        rest *= 2.0**bits
        whole = jnp.floor(rest)
        rest -= whole
        digits.append(whole.astype(jnp.int32))
    # As one reduction, so that x is read once.
    add = functools.partial(jax.tree.map, jnp.add)
    sums = lax.reduce(digits, [np.int32(0)] * len(digits), add, [a % x.ndim for a in axes])
    total = jnp.zeros(sums[0].shape, jnp.float32)
    for own in reversed(sums):
        total = (total + own.astype(jnp.float32)) * 2.0**-bits
    return total
