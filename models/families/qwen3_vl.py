"""Qwen3-VL: Qwen3 with interleaved M-RoPE, and a tower that also feeds the first layers."""

import dataclasses
import math

from jaxserve.models.families import qwen, qwen_vl
from jaxserve.models.families.common import Json, dense_model, text_settings, vision_settings
from jaxserve.models.spec import ModelConfig
from jaxserve.models.vision_spec import VisionConfig

DEFAULTS = qwen.DEFAULTS | dict(
    head_dim=128,
    max_position_embeddings=128000,
    rope_theta=500000.0,
    mrope_section=(24, 20, 20),
)
TOWER_DEFAULTS = dict(
    depth=27,
    hidden_size=1152,
    intermediate_size=4304,
    hidden_act="gelu_pytorch_tanh",
    patch_size=16,
    num_position_embeddings=2304,
    deepstack_visual_indexes=(8, 16, 24),
)


def read(config: Json, defaults: Json = DEFAULTS) -> ModelConfig:
    text = text_settings(config, defaults)
    bias = bool(text.get("attention_bias"))
    decoder = dense_model(
        config, text, qkv_bias=bias, output_bias=bias, qk_norm=True, interleaved_rope=True
    )
    vision = read_tower(config)
    if len(vision.deepstack_layers) >= decoder.num_layers:
        raise ValueError(
            f"vision_config.deepstack_visual_indexes={list(vision.deepstack_layers)} must have "
            f"fewer entries than num_hidden_layers={decoder.num_layers}"
        )
    return dataclasses.replace(
        decoder, vision=vision, decoder_prefix="model.language_model", renamed=()
    )


def read_tower(config: Json) -> VisionConfig:
    tower = {**TOWER_DEFAULTS, **vision_settings(config)}
    positions = tower["num_position_embeddings"]
    if math.isqrt(positions) ** 2 != positions:
        raise ValueError(f"vision_config.num_position_embeddings={positions} must be a square")
    deepstack = list(tower["deepstack_visual_indexes"])
    if deepstack != [index for index in range(tower["depth"]) if index in deepstack]:
        raise ValueError(
            f"vision_config.deepstack_visual_indexes={deepstack} must be rising, "
            f"and less than depth={tower['depth']}"
        )
    return VisionConfig(
        family="qwen3_vl",
        hidden_size=tower["hidden_size"],
        intermediate_size=tower["intermediate_size"],
        activation=tower["hidden_act"],
        table_side=math.isqrt(positions),
        deepstack_layers=tuple(deepstack),
        **qwen_vl.common_fields(config, tower),
    )
