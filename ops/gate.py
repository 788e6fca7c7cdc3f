"""A gate that no product fuses. Its roundings cost nothing, so it is exact in every mode."""

from collections.abc import Callable

import jax

from jaxserve.ops.exact.arithmetic import rounded, settle


def gated(
    x: jax.Array, logits: jax.Array, activation: Callable[[jax.Array], jax.Array]
) -> jax.Array:
    """`x * activation(logits)`, computed in float32."""
    return rounded(settle(x) * settle(activation(settle(logits))), x.dtype)
