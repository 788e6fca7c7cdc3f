"""What both Hopper kernels do to a token's vectors."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxserve.ops.delta.rule import LENGTH_EPS
from jaxserve.ops.mosaic import spread

DIM = 128  # of keys and of values


def silu(x: jax.Array) -> jax.Array:
    """By tanh, which is one instruction, where a division is many."""
    half = x * 0.5
    return half + half * jnp.tanh(half)


def unit(x: jax.Array, layout: Any) -> jax.Array:
    """Scales each row of x [rows, DIM] to length one."""
    return x * spread(lax.rsqrt((x * x).sum(axis=1) + LENGTH_EPS), x.shape, 0, layout)
