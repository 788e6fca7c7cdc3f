"""The tower of Qwen2-VL and Qwen2.5-VL, which marks a patch's row and column by rotation.

Qwen2.5-VL has RMS norms and gated MLPs, and most of its blocks attend only within windows.
"""

import jax
import numpy as np
from flax import nnx

from jaxserve.models.context import Context
from jaxserve.models.linear import Linear
from jaxserve.models.mlp import GatedMLP
from jaxserve.models.norms import LayerNorm, RMSNorm
from jaxserve.models.rope import plain_frequencies
from jaxserve.models.spec import MLPSpec, NormSpec
from jaxserve.models.towers.blocks import MLP, Block, PatchAttention, PatchEmbedding
from jaxserve.models.towers.patches import Patches
from jaxserve.models.vision_spec import VisionConfig
from jaxserve.ops.rope import Rotation, rotation_at


class QwenTower(nnx.Module):
    def __init__(self, config: VisionConfig, text_width: int) -> None:
        side = config.patch_size
        kernel = (config.hidden_size, 3, config.frames_per_patch, side, side)
        merged = config.hidden_size * config.patches_per_token
        self.config = config
        self.embedding = PatchEmbedding("visual.patch_embed.proj", kernel, bias=False)
        self.blocks = nnx.List([_block(index, config) for index in range(config.num_layers)])
        self.norm = _norm("visual.merger.ln_q", config)
        self.merger = MLP(
            Linear.stored("visual.merger.mlp.0", merged, merged, bias=True),
            "gelu",
            Linear.stored("visual.merger.mlp.2", merged, text_width, bias=True),
        )

    def __call__(self, patches: Patches, gain: np.ndarray, offset: np.ndarray) -> jax.Array:
        """[tokens, text_width], in the patches' order, from `pixels * gain + offset`."""
        config = self.config
        context = Context()
        rotation = patch_rotation(patches, config)
        x = self.embedding(patches.pixels, gain, offset, context)
        for block in self.blocks:
            x = block(x, patches.windows, rotation, context)
        tokens = len(x) // config.patches_per_token
        return self.merger(self.norm(x).reshape(tokens, -1), context)


def patch_rotation(patches: Patches, config: VisionConfig) -> Rotation:
    """Half of a head's features turn with the row, and half with the column."""
    frequencies = plain_frequencies(config.rope_theta, config.head_dim // 2)
    return rotation_at(patches.positions, np.tile(frequencies, 2), [len(frequencies)] * 2)


def _block(index: int, config: VisionConfig) -> Block:
    name = f"visual.blocks.{index}"
    window_patches = None
    if config.window_size and index not in config.full_attention_layers:
        window_patches = config.window_size**2 * config.patches_per_token
    attention = PatchAttention([f"{name}.attn.qkv"], f"{name}.attn.proj", config, window_patches)
    mlp: GatedMLP | MLP
    if config.family == "qwen2_5_vl":
        spec = MLPSpec(config.intermediate_size, bias=True)
        mlp = GatedMLP(f"{name}.mlp", spec, config.hidden_size, sharded=False)
    else:
        mlp = MLP.of_block(f"{name}.mlp", config)
    return Block(_norm(f"{name}.norm1", config), attention, _norm(f"{name}.norm2", config), mlp)


def _norm(name: str, config: VisionConfig) -> RMSNorm | LayerNorm:
    if config.family == "qwen2_5_vl":
        return RMSNorm(name, config.hidden_size, NormSpec(config.norm_eps))
    return LayerNorm(name, config.hidden_size, config.norm_eps)
