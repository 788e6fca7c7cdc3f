"""SmolVLM, which transformers calls Idefics3: Llama with a SigLIP tower."""

import dataclasses

from jaxserve.models.families import llama
from jaxserve.models.families.common import Json, vision_settings
from jaxserve.models.spec import ModelConfig
from jaxserve.models.vision_spec import VisionConfig


def read(config: Json) -> ModelConfig:
    decoder = llama.read(config)
    text_type = (config.get("text_config") or config).get("model_type", "llama")
    if text_type != "llama":
        raise ValueError(f"text_config.model_type={text_type!r} is not supported, only 'llama'")
    tower = vision_settings(config)
    vision = VisionConfig(
        family="idefics3",
        hidden_size=tower.get("hidden_size", 1152),
        intermediate_size=tower.get("intermediate_size", 3072),
        num_layers=tower.get("num_hidden_layers", 12),
        num_heads=tower.get("num_attention_heads", 16),
        activation=tower.get("hidden_act", "gelu_pytorch_tanh"),
        patch_size=tower.get("patch_size", 32),
        merge_size=config.get("scale_factor", 2),
        image_token_id=config.get("image_token_id", 128257),
        norm_eps=tower.get("layer_norm_eps", 1e-6),
        tile_size=tower.get("image_size", 224),
    )
    return dataclasses.replace(
        decoder,
        vision=vision,
        decoder_prefix="model.text_model",
        # transformers ignores this setting in `text_config`.
        tied_embeddings=bool(config.get("tie_word_embeddings")),
    )
