"""Matrix products in plain XLA: for any device and shape, and the reference for the kernels."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


def product(
    x: jax.Array,  # [rows, inputs]
    weight: jax.Array,  # [..., inputs]
    dtype: DTypeLike | None = None,  # of the result, if not that of x
) -> jax.Array:  # [rows, outputs]
    if len(x) == 1 and dtype not in (None, x.dtype):
        # For a single row, XLA would first convert the whole weight, in device memory.
        return product(jnp.pad(x, ((0, 7), (0, 0))), weight, dtype)[:1]
    return jax.lax.dot_general(
        x,
        weight.reshape(-1, weight.shape[-1]),
        (((1,), (1,)), ((), ())),
        # A GPU would otherwise round float32 inputs to ten bits.
        precision="highest" if x.dtype == jnp.float32 else None,
        preferred_element_type=dtype,
    )


def gate(
    gate_up: jax.Array, activation: Callable[[jax.Array], jax.Array] = jax.nn.silu
) -> jax.Array:
    """activation(gate) * up: [rows, 2 * inner] to [rows, inner]."""
    halves = gate_up.reshape(len(gate_up), 2, -1).astype(jnp.float32)
    return (activation(halves[:, 0]) * halves[:, 1]).astype(gate_up.dtype)
