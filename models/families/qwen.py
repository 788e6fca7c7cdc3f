"""Qwen2 and Qwen2.5, which add a bias to q, k and v; and Qwen3, which normalizes q and k."""

from jaxserve.models.families import llama
from jaxserve.models.families.common import Json, dense_model, layer_windows, text_settings
from jaxserve.models.spec import ModelConfig

DEFAULTS = llama.DEFAULTS | dict(
    vocab_size=151936,
    intermediate_size=22016,
    num_key_value_heads=32,
    max_position_embeddings=32768,
    sliding_window=4096,
    max_window_layers=28,
)


def read_qwen2(config: Json, defaults: Json = DEFAULTS) -> ModelConfig:
    text = text_settings(config, defaults)
    return dense_model(config, text, qkv_bias=True, windows=_windows(text))


def read_qwen3(config: Json) -> ModelConfig:
    text = text_settings(config, DEFAULTS | dict(head_dim=128))
    attention_bias = bool(text.get("attention_bias"))
    return dense_model(
        config,
        text,
        qkv_bias=attention_bias,
        output_bias=attention_bias,
        qk_norm=True,
        windows=_windows(text),
    )


def _windows(text: Json) -> list[int | None] | None:
    if not text.get("use_sliding_window"):  # Qwen's configs name a window even when it is off.
        return None
    first = text["max_window_layers"] or 0
    return layer_windows(text, [index >= first for index in range(text["num_hidden_layers"])])
