"""The RMS norm, as a value that can be handed to the kernel that applies it."""

from dataclasses import dataclass, field

import jax
import jax.numpy as jnp


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Norm:
    weight: jax.Array  # [width]
    eps: float = field(metadata=dict(static=True))
    offset: float = field(default=0, metadata=dict(static=True))  # added to the weight

    @property
    def scale(self) -> jax.Array:
        # In float32: adding one in bfloat16 would round away most of a small weight.
        return self.weight.astype(jnp.float32) + self.offset if self.offset else self.weight


def rms_norm(x: jax.Array, norm: Norm) -> jax.Array:
    """Normalizes the last axis of `x` [..., width], in float32."""
    wide = x.astype(jnp.float32)
    wide *= jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + norm.eps)
    return (wide * norm.scale).astype(x.dtype)
