"""SmolVLM's tower, SigLIP. It sees one square tile, and has a learned table of its positions."""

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
from jaxserve.models.vision_spec import VisionConfig

_NAME = "model.vision_model"


class SiglipTower(nnx.Module):
    def __init__(self, config: VisionConfig, text_width: int) -> None:
        assert config.tile_size is not None
        width = config.hidden_size
        kernel = (width, 3, config.patch_size, config.patch_size)
        merged = width * config.patches_per_token
        self.config = config
        self.columns = config.tile_size // config.patch_size
        self.embedding = PatchEmbedding(f"{_NAME}.embeddings.patch_embedding", kernel, bias=True)
        self.position_table = stored(
            f"{_NAME}.embeddings.position_embedding.weight", (self.columns**2, width)
        )
        self.blocks = nnx.List([_block(index, config) for index in range(config.num_layers)])
        self.norm = LayerNorm(f"{_NAME}.post_layernorm", width, config.norm_eps)
        self.merger = Linear.stored(
            "model.connector.modality_projection.proj", merged, text_width, bias=False
        )

    def __call__(self, patches: Patches, gain: np.ndarray, offset: np.ndarray) -> jax.Array:
        """[tokens, text_width], in the patches' order, from `pixels * gain + offset`."""
        context = Context()
        row, column = patches.positions
        x = self.embedding(patches.pixels, gain, offset, context)
        x += jnp.take(self.position_table.get_value(), row * self.columns + column, axis=0)
        for block in self.blocks:
            x = block(x, patches.windows, None, context)
        tokens = len(x) // self.config.patches_per_token
        return self.merger(self.norm(x).reshape(tokens, -1), context)


def _block(index: int, config: VisionConfig) -> Block:
    name = f"{_NAME}.encoder.layers.{index}"
    qkv_names = [f"{name}.self_attn.{part}_proj" for part in "qkv"]
    return Block(
        LayerNorm(f"{name}.layer_norm1", config.hidden_size, config.norm_eps),
        PatchAttention(qkv_names, f"{name}.self_attn.out_proj", config),
        LayerNorm(f"{name}.layer_norm2", config.hidden_size, config.norm_eps),
        MLP.of_block(f"{name}.mlp", config),
    )
