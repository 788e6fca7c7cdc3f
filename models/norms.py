"""Norms with their weights."""

import jax
import jax.numpy as jnp
from flax import nnx

from jaxserve.models.layout import stored
from jaxserve.models.spec import NormSpec
from jaxserve.ops.norm import Norm, rms_norm


class RMSNorm(nnx.Module):
    def __init__(self, name: str, width: int, spec: NormSpec, gain: float = 1) -> None:
        self.scale = stored(f"{name}.weight", (width,))
        self.spec = spec
        self.gain = gain

    def __call__(self, x: jax.Array) -> jax.Array:
        return rms_norm(x, self.operands)

    @property
    def operands(self) -> Norm:
        """For a kernel that applies the norm itself."""
        norm = Norm(self.scale.get_value(), self.spec.eps, self.spec.offset)
        if self.gain == 1:
            return norm
        return Norm(norm.scale.astype(jnp.float32) * self.gain, norm.eps)


class LayerNorm(nnx.Module):
    def __init__(self, name: str, width: int, eps: float) -> None:
        self.scale = stored(f"{name}.weight", (width,))
        self.bias = stored(f"{name}.bias", (width,))
        self.eps = eps

    def __call__(self, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        wide -= wide.mean(axis=-1, keepdims=True)
        wide *= jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + self.eps)
        return (wide * self.scale.get_value() + self.bias.get_value()).astype(x.dtype)
