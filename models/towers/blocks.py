"""The parts that the towers share.

A tower is a transformer over patches, after which each small square of patches is merged into one
token. Every device has the whole of it.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxserve.models.context import Context
from jaxserve.models.layout import Shape, fused, stored
from jaxserve.models.linear import Linear
from jaxserve.models.mlp import ACTIVATIONS, GatedMLP
from jaxserve.models.norms import LayerNorm, RMSNorm
from jaxserve.models.vision_spec import VisionConfig
from jaxserve.ops.attention.vision import full_attention, window_attention
from jaxserve.ops.rope import Rotation, rotate


class PatchEmbedding(nnx.Module):
    """The checkpoint's convolution. It never overlaps itself, so it is a plain product."""

    def __init__(self, name: str, kernel: Shape, bias: bool) -> None:
        width = kernel[0]
        self.projection = Linear(
            fused({f"{name}.weight": kernel}, (width, math.prod(kernel[1:])), axis=0),
            stored(f"{name}.bias", (width,)) if bias else None,
        )

    def __call__(
        self,
        pixels: jax.Array,  # as `Patches.pixels`
        gain: np.ndarray,  # [3]
        offset: np.ndarray,  # [3]
        context: Context,
    ) -> jax.Array:  # [patches, width]
        count = len(pixels)
        scaled = pixels.reshape(count, -1, 3).astype(jnp.float32) * gain + offset
        scaled = scaled.astype(self.projection.weight.get_value().dtype)
        channels_first = scaled.swapaxes(1, 2).reshape(count, -1)
        return self.projection(channels_first, context)


class PatchAttention(nnx.Module):
    def __init__(
        self,
        qkv_names: Sequence[str],  # of three modules, or of one that is fused already
        output_name: str,
        config: VisionConfig,
        window_patches: int | None = None,  # the most in a window; None to see the whole image
    ) -> None:
        width = config.hidden_size
        modules = dict.fromkeys(qkv_names, 3 * width // len(qkv_names))
        self.heads = (3, config.num_heads, config.head_dim)
        self.qkv = Linear.fused(modules, width, self.heads, bias=True, axis=0)
        self.output = Linear.stored(output_name, width, width, bias=True)
        self.window_patches = window_patches

    def __call__(
        self, x: jax.Array, windows: jax.Array, rotation: Rotation | None, context: Context
    ) -> jax.Array:
        qkv = self.qkv(x, context).reshape(len(x), *self.heads)
        q, k, v = jnp.unstack(qkv, axis=1)
        if rotation is not None:
            q = rotate(q, rotation)
            k = rotate(k, rotation)
        if self.window_patches:
            mixed = window_attention(q, k, v, windows, self.window_patches)
        else:
            mixed = full_attention(q, k, v, windows)
        return self.output(mixed.reshape(x.shape), context)


class MLP(nnx.Module):
    """Two products with an activation between them, and no gate."""

    def __init__(self, up: Linear, activation: str, down: Linear) -> None:
        self.up = up
        self.activation = activation
        self.down = down

    @classmethod
    def of_block(cls, name: str, config: VisionConfig) -> "MLP":
        width = config.hidden_size
        inner = config.intermediate_size
        up = Linear.stored(f"{name}.fc1", width, inner, bias=True)
        down = Linear.stored(f"{name}.fc2", inner, width, bias=True)
        return cls(up, config.activation, down)

    def __call__(self, x: jax.Array, context: Context) -> jax.Array:
        inner = self.up(x, context).astype(jnp.float32)
        inner = ACTIVATIONS[self.activation](inner)
        return self.down(inner.astype(x.dtype), context)


class Block(nnx.Module):
    def __init__(
        self,
        attention_norm: LayerNorm | RMSNorm,
        attention: PatchAttention,
        mlp_norm: LayerNorm | RMSNorm,
        mlp: MLP | GatedMLP,
    ) -> None:
        self.attention_norm = attention_norm
        self.attention = attention
        self.mlp_norm = mlp_norm
        self.mlp = mlp

    @jax.jit  # traced once for the windowed blocks and once for the others
    def __call__(
        self, x: jax.Array, windows: jax.Array, rotation: Rotation | None, context: Context
    ) -> jax.Array:
        x += self.attention(self.attention_norm(x), windows, rotation, context)
        if isinstance(self.mlp, GatedMLP):  # It fuses the norm and the residual into its products.
            return self.mlp(x, self.mlp_norm, context)
        return x + self.mlp(self.mlp_norm(x), context)
