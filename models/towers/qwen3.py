"""Qwen3-VL's tower. Besides rotating, it stretches a learned table of positions over the image.

A few blocks have mergers of their own, whose features the decoder adds after its first layers.
Qwen calls that DeepStack.
"""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxserve.models.context import Context
from jaxserve.models.layout import stored
from jaxserve.models.linear import Linear
from jaxserve.models.norms import LayerNorm
from jaxserve.models.towers.blocks import MLP, Block, PatchAttention, PatchEmbedding
from jaxserve.models.towers.patches import Patches
from jaxserve.models.towers.qwen import patch_rotation
from jaxserve.models.vision_spec import VisionConfig

_NAME = "model.visual"


class Qwen3Tower(nnx.Module):
    def __init__(self, config: VisionConfig, text_width: int) -> None:
        width = config.hidden_size
        merged = width * config.patches_per_token
        kernel = (width, 3, config.frames_per_patch, config.patch_size, config.patch_size)
        self.config = config
        self.embedding = PatchEmbedding(f"{_NAME}.patch_embed.proj", kernel, bias=True)
        self.position_table = stored(f"{_NAME}.pos_embed.weight", (config.table_side**2, width))
        self.blocks = nnx.List([_block(index, config) for index in range(config.num_layers)])
        self.merger = Merger(f"{_NAME}.merger", config, width, text_width)
        self.deepstack_mergers = nnx.List(
            [
                Merger(f"{_NAME}.deepstack_merger_list.{index}", config, merged, text_width)
                for index in range(len(config.deepstack_layers))
            ]
        )

    def __call__(self, patches: Patches, gain: np.ndarray, offset: np.ndarray) -> jax.Array:
        """[tokens, (1 + deepstack layers) * text_width]: the embedding, and then what is added."""
        config = self.config
        context = Context()
        rotation = patch_rotation(patches, config)
        x = self.embedding(patches.pixels, gain, offset, context)
        x += _stretched(self.position_table.get_value(), config.table_side, patches.positions)
        mergers = dict(zip(config.deepstack_layers, self.deepstack_mergers, strict=True))
        deepstack = []
        for index, block in enumerate(self.blocks):
            x = block(x, patches.windows, rotation, context)
            if index in mergers:
                deepstack.append(mergers[index](x, context))
        return jnp.concatenate([self.merger(x, context), *deepstack], axis=1)


class Merger(nnx.Module):
    """Makes a token of each square of patches. The norm spans either one patch or the square."""

    def __init__(self, name: str, config: VisionConfig, norm_width: int, text_width: int) -> None:
        self.norm_width = norm_width
        self.width = config.hidden_size * config.patches_per_token
        self.norm = LayerNorm(f"{name}.norm", norm_width, config.norm_eps)
        self.mlp = _mlp(name, self.width, self.width, text_width, "gelu")

    def __call__(self, x: jax.Array, context: Context) -> jax.Array:
        x = self.norm(x.reshape(-1, self.norm_width))
        return self.mlp(x.reshape(-1, self.width), context)


def _stretched(
    table: jax.Array,  # [side * side, width]
    side: int,
    positions: jax.Array,  # [2, patches]
) -> jax.Array:  # [patches, width]
    """Bilinear interpolation, with the table's corners on the image's corner patches."""
    last = positions.max(axis=1, keepdims=True)  # Padding lies at 0.
    exact = positions * (side - 1) / jnp.maximum(last, 1)
    before = jnp.floor(exact).astype(jnp.int32)
    after = jnp.minimum(before + 1, side - 1)
    neighbours = [(before, 1 - (exact - before)), (after, exact - before)]
    total = jnp.zeros((), jnp.float32)
    for (row, _), (row_share, _) in neighbours:
        for (_, column), (_, column_share) in neighbours:
            entries = jnp.take(table, row * side + column, axis=0, mode="clip")
            total += entries * (row_share * column_share)[:, None]
    return total.astype(table.dtype)


def _block(index: int, config: VisionConfig) -> Block:
    name = f"{_NAME}.blocks.{index}"
    width = config.hidden_size
    return Block(
        LayerNorm(f"{name}.norm1", width, config.norm_eps),
        PatchAttention([f"{name}.attn.qkv"], f"{name}.attn.proj", config),
        LayerNorm(f"{name}.norm2", width, config.norm_eps),
        _mlp(f"{name}.mlp", width, config.intermediate_size, width, config.activation),
    )


def _mlp(name: str, inputs: int, inner: int, outputs: int, activation: str) -> MLP:
    up = Linear.stored(f"{name}.linear_fc1", inputs, inner, bias=True)
    down = Linear.stored(f"{name}.linear_fc2", inner, outputs, bias=True)
    return MLP(up, activation, down)
