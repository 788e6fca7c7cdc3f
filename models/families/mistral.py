"""Mistral: Llama with no biases, and a sliding window."""

from jaxserve.models.families import llama
from jaxserve.models.families.common import Json, dense_model, layer_windows, text_settings
from jaxserve.models.spec import ModelConfig

DEFAULTS = llama.DEFAULTS | dict(
    intermediate_size=14336,
    num_key_value_heads=8,
    max_position_embeddings=131072,
    sliding_window=4096,
)


def read(config: Json) -> ModelConfig:
    text = text_settings(config, DEFAULTS)
    windows = layer_windows(text, [True] * text["num_hidden_layers"])
    return dense_model(config, text, windows=windows)
