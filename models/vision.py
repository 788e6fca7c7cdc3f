"""The vision towers of Qwen2-VL, Qwen2.5-VL and SmolVLM: patches in, token embeddings out.

All three are a transformer over patches, after which each small square of patches is merged into
one token. Qwen marks position by rotation, and SmolVLM's SigLIP by a learned table. Qwen2.5-VL has
RMS norms and gated MLPs, and most of its layers attend only within windows.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxserve.models.layers import GatedMLP, Linear, RMSNorm, project
from jaxserve.models.patches import Patches
from jaxserve.models.rope_config import plain_frequencies
from jaxserve.models.vision_config import VisionConfig
from jaxserve.models.weights.layout import fused, stored
from jaxserve.ops.attention.vision import full_attention, window_attention
from jaxserve.ops.rope import Rotation, rotate, rotation_at

_ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_pytorch_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "quick_gelu": lambda x: x * jax.nn.sigmoid(1.702 * x),
    "silu": jax.nn.silu,
}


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


def _norm(name: str, config: VisionConfig) -> RMSNorm | LayerNorm:
    kind = RMSNorm if config.family == "qwen2_5_vl" else LayerNorm
    return kind(name, config.hidden_size, config.norm_eps)


class MLP(nnx.Module):
    def __init__(self, up: Linear, activation: str, down: Linear) -> None:
        self.up, self.activation, self.down = up, activation, down

    def __call__(self, x: jax.Array) -> jax.Array:
        inner = _ACTIVATIONS[self.activation](self.up(x).astype(jnp.float32))
        return self.down(inner.astype(x.dtype))


class Block(nnx.Module):
    def __init__(self, index: int, config: VisionConfig) -> None:
        width, inner = config.hidden_size, config.intermediate_size
        if config.family == "idefics3":
            name = f"model.vision_model.encoder.layers.{index}"
            norm, output = f"{name}.layer_norm", f"{name}.self_attn.out_proj"
            rows = {f"{name}.self_attn.{part}_proj": width for part in "qkv"}
        else:
            name = f"visual.blocks.{index}"
            norm, output = f"{name}.norm", f"{name}.attn.proj"
            rows = {f"{name}.attn.qkv": 3 * width}
        weights = {f"{part}.weight": (count, width) for part, count in rows.items()}
        biases = {f"{part}.bias": (count,) for part, count in rows.items()}
        heads = (3, config.num_heads, config.head_dim)

        self.attention_norm = _norm(f"{norm}1", config)
        self.qkv = fused(weights, (*heads, width), axis=0)
        self.qkv_bias = fused(biases, heads, axis=0)
        self.output = Linear(output, width, width, bias=True)
        self.mlp_norm = _norm(f"{norm}2", config)
        self.mlp: GatedMLP | MLP
        if config.family == "qwen2_5_vl":
            self.mlp = GatedMLP(f"{name}.mlp", width, inner, bias=True, sharded=False)
        else:
            up = Linear(f"{name}.mlp.fc1", width, inner, bias=True)
            down = Linear(f"{name}.mlp.fc2", inner, width, bias=True)
            self.mlp = MLP(up, config.activation, down)
        self.window_span = None
        if config.window_size and index not in config.full_attention_layers:
            self.window_span = config.window_size**2 * config.patches_per_token

    @jax.jit  # traced once for the windowed blocks and once for the others
    def __call__(self, x: jax.Array, rotation: Rotation | None, windows: jax.Array) -> jax.Array:
        qkv = project(self.attention_norm(x), self.qkv.get_value(), self.qkv_bias)
        q, k, v = jnp.unstack(qkv, axis=1)
        if rotation is not None:
            q, k = rotate(q, rotation), rotate(k, rotation)
        if self.window_span:
            mixed = window_attention(q, k, v, windows, self.window_span)
        else:
            mixed = full_attention(q, k, v, windows)
        x += self.output(mixed.reshape(x.shape))
        return x + self.mlp(self.mlp_norm(x))


class VisionTower(nnx.Module):
    def __init__(self, config: VisionConfig, text_width: int) -> None:
        width, side = config.hidden_size, config.patch_size
        merged = width * config.patches_per_token
        self.config = config
        self.blocks = nnx.List([Block(i, config) for i in range(config.num_layers)])
        self.merger: Linear | MLP
        if config.tile_size:
            name = "model.vision_model.embeddings"
            table = ((config.tile_size // side) ** 2, width)
            self.patch_weight = stored(f"{name}.patch_embedding.weight", (width, 3, side, side))
            self.patch_bias = stored(f"{name}.patch_embedding.bias", (width,))
            self.position_table = stored(f"{name}.position_embedding.weight", table)
            self.norm = _norm("model.vision_model.post_layernorm", config)
            self.merger = Linear(
                "model.connector.modality_projection.proj", merged, text_width, bias=False
            )
        else:
            kernel = (width, 3, config.frames_per_patch, side, side)
            self.patch_weight = stored("visual.patch_embed.proj.weight", kernel)
            self.norm = _norm("visual.merger.ln_q", config)
            up = Linear("visual.merger.mlp.0", merged, merged, bias=True)
            down = Linear("visual.merger.mlp.2", merged, text_width, bias=True)
            self.merger = MLP(up, "gelu", down)

    def __call__(self, patches: Patches, gain: np.ndarray, offset: np.ndarray) -> jax.Array:
        """[tokens, text_width], in the patches' order, from `pixels * gain + offset`."""
        config, weight = self.config, self.patch_weight.get_value()
        count = len(patches.pixels)
        pixels = patches.pixels.reshape(count, -1, 3).astype(jnp.float32) * gain + offset
        # The checkpoint's convolution never overlaps itself, so it is a plain product.
        pixels = pixels.astype(weight.dtype).swapaxes(1, 2).reshape(count, -1)
        x = project(pixels, weight.reshape(len(weight), -1))

        rotation = None
        if config.tile_size:
            row, column = patches.positions
            place = row * (config.tile_size // config.patch_size) + column
            x += self.patch_bias.get_value() + jnp.take(self.position_table.get_value(), place, 0)
        else:
            half = plain_frequencies(config.rope_theta, config.head_dim // 2)
            rotation = rotation_at(patches.positions, np.tile(half, 2), [len(half)] * 2)

        for block in self.blocks:
            x = block(x, rotation, patches.windows)
        return self.merger(self.norm(x).reshape(count // config.patches_per_token, -1))
