"""The RMS norm, as a value that can be handed to the kernel that applies it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp


class Norm(NamedTuple):
    scale: jax.Array  # [width]
    eps: float


def rms_norm(x: jax.Array, norm: Norm) -> jax.Array:
    """Normalizes the last axis of `x` [..., width], in float32."""
    wide = x.astype(jnp.float32)
    wide *= jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + norm.eps)
    return (wide * norm.scale).astype(x.dtype)
