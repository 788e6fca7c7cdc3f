"""Llama, and the models that use its classes, such as SmolLM2."""

from typing import Any

from jaxserve.models.families.common import Json, dense_model, text_settings
from jaxserve.models.spec import ModelConfig

DEFAULTS: dict[str, Any] = dict(
    vocab_size=32000,
    hidden_size=4096,
    intermediate_size=11008,
    num_hidden_layers=32,
    num_attention_heads=32,
    max_position_embeddings=2048,
    hidden_act="silu",
    rms_norm_eps=1e-6,
    rope_theta=10000.0,
)


def read(config: Json) -> ModelConfig:
    text = text_settings(config, DEFAULTS)
    attention_bias = bool(text.get("attention_bias"))
    mlp_bias = bool(text.get("mlp_bias"))
    return dense_model(
        config, text, qkv_bias=attention_bias, output_bias=attention_bias, mlp_bias=mlp_bias
    )
