"""What LoRA adapters add to a product: `x @ a.T @ b.T`, with an adapter for each row.

The factors of all adapters lie side by side. Every row is multiplied with all of them, and a mask
between the two products keeps its own adapter's columns. So there is no sorting and no gather.
"""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp


class Factors(NamedTuple):
    """Each adapter has an equal run of the columns."""

    a: jax.Array  # [columns, inputs]
    b: jax.Array  # [..., columns], with the outputs laid out as in the weight


def keep_own(
    shrunk: jax.Array,  # [rows, columns]: x @ a.T
    uses: jax.Array,  # [rows, adapters] bool
) -> jax.Array:
    is_own = jnp.repeat(uses, shrunk.shape[1] // uses.shape[1], axis=1)
    return jnp.where(is_own, shrunk, 0)
