"""What the page kernel and the token kernel both do to a token's vectors."""

from typing import Any

import jax
from jax import lax

from jaxserve.ops.delta.rule import LENGTH_EPS
from jaxserve.ops.mosaic import spread

DIM = 128  # of keys and of values


def unit(x: jax.Array, layout: Any) -> jax.Array:
    """Scales each row of x [rows, DIM] to length one."""
    return x * spread(lax.rsqrt((x * x).sum(axis=1) + LENGTH_EPS), x.shape, 0, layout)
