"""Qwen2-VL and Qwen2.5-VL: Qwen2 with M-RoPE and a vision tower."""

import dataclasses
from typing import Any

from jaxserve.models.families import qwen
from jaxserve.models.families.common import Json, vision_settings
from jaxserve.models.spec import ModelConfig
from jaxserve.models.vision_spec import VisionConfig

DEFAULTS = qwen.DEFAULTS | dict(
    vocab_size=152064,
    hidden_size=8192,
    intermediate_size=29568,
    num_hidden_layers=80,
    num_attention_heads=64,
    num_key_value_heads=8,
    rms_norm_eps=1e-5,
    rope_theta=1e6,
    max_window_layers=80,
    mrope_section=(16, 24, 24),
)


def read_qwen2_vl(config: Json) -> ModelConfig:
    decoder = qwen.read_qwen2(config, DEFAULTS)
    tower = vision_settings(config)
    width = tower.get("embed_dim", 1280)
    vision = VisionConfig(
        family="qwen2_vl",
        hidden_size=width,
        intermediate_size=int(width * tower.get("mlp_ratio", 4)),
        activation=tower.get("hidden_act", "quick_gelu"),
        **common_fields(config, tower),
    )
    return dataclasses.replace(decoder, vision=vision)


def read_qwen2_5_vl(config: Json) -> ModelConfig:
    decoder = qwen.read_qwen2(config, DEFAULTS)
    tower = vision_settings(config)
    common = common_fields(config, tower)
    token_side = common["patch_size"] * common["merge_size"]
    vision = VisionConfig(
        family="qwen2_5_vl",
        hidden_size=tower.get("hidden_size", 3584),
        intermediate_size=tower.get("intermediate_size", 3420),
        activation=tower.get("hidden_act", "silu"),
        window_size=tower.get("window_size", 112) // token_side,
        full_attention_layers=tuple(tower.get("fullatt_block_indexes", (7, 15, 23, 31))),
        positions_per_second=tower.get("tokens_per_second", 4),
        **common,
    )
    return dataclasses.replace(decoder, vision=vision)


def common_fields(config: Json, tower: Json) -> dict[str, Any]:
    markers = (
        config.get("vision_start_token_id", 151652),
        config.get("vision_end_token_id", 151653),
        config.get("vision_token_id"),
    )
    return dict(
        num_layers=tower.get("depth", 32),
        num_heads=tower.get("num_heads", 16),
        patch_size=tower.get("patch_size", 14),
        merge_size=tower.get("spatial_merge_size", 2),
        frames_per_patch=tower.get("temporal_patch_size", 2),
        rope_theta=(tower.get("rope_parameters") or {}).get("rope_theta", 10000.0),
        image_token_id=config.get("image_token_id", 151655),
        video_token_id=config.get("video_token_id", 151656),
        marker_token_ids=tuple(marker for marker in markers if marker is not None),
    )
