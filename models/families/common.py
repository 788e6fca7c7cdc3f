"""The parts of config.json that the families read alike."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from jaxserve.models.families.quantized import read_quantization
from jaxserve.models.rope import RopeConfig
from jaxserve.models.spec import AttentionSpec, LayerSpec, MLPSpec, ModelConfig, NormSpec

Json = Mapping[str, Any]
FULL = "full_attention"
SLIDING = "sliding_attention"


def text_settings(
    config: Json,
    defaults: Json,
    activation: tuple[str, str] = ("hidden_act", "silu"),  # the field, and the family's value
) -> Json:
    """The decoder's settings. `defaults` has what transformers assumes for those left out."""
    text = {**defaults, **(config.get("text_config") or config)}
    field, supported = activation
    if text[field].replace("swish", "silu") != supported:
        raise ValueError(f"{field}={text[field]!r} is not supported, only {supported!r}")
    if text.get("is_causal") is False:
        raise ValueError("is_causal=False is not supported: this is not a generating model")
    unknown = set(text.get("layer_types") or ()) - {FULL, SLIDING}
    if unknown:
        raise ValueError(f"layer_types {sorted(unknown)} are not supported")
    return text


def vision_settings(config: Json) -> Json:
    tower = config.get("vision_config") or {}
    for field in ("in_channels", "in_chans", "num_channels"):
        if tower.get(field, 3) != 3:
            raise ValueError(f"vision_config.{field}={tower[field]} is not supported, only 3")
    return tower


def layer_windows(text: Json, sliding: Sequence[bool]) -> list[int | None]:
    """Each layer's window. `sliding` says which layers have one, if `layer_types` does not."""
    types = text.get("layer_types")
    if types:
        if len(types) != len(sliding):
            raise ValueError(f"layer_types has {len(types)} entries for {len(sliding)} layers")
        sliding = [kind == SLIDING for kind in types]
    if text["sliding_window"] == 0 and any(sliding):
        raise ValueError("sliding_window must be at least 1, or null; got 0")
    return [text["sliding_window"] if slides else None for slides in sliding]


def dense_model(
    config: Json,
    text: Json,  # from `text_settings`
    *,
    qkv_bias: bool = False,
    output_bias: bool = False,
    mlp_bias: bool = False,
    qk_norm: bool = False,
    interleaved_rope: bool = False,
    windows: Sequence[int | None] | None = None,  # from `layer_windows`
) -> ModelConfig:
    """A decoder whose layers are alike but for their windows: attention, and a gated MLP."""
    heads = text["num_attention_heads"]
    kv_heads = text.get("num_key_value_heads") or heads
    if heads % kv_heads:
        raise ValueError(f"num_key_value_heads={kv_heads} must divide num_attention_heads={heads}")
    head_dim = text.get("head_dim") or text["hidden_size"] // heads
    if head_dim < 2 or head_dim % 2:
        raise ValueError(
            f"head_dim, or else hidden_size over num_attention_heads, must be even; got {head_dim}"
        )
    norm = NormSpec(text["rms_norm_eps"])
    attention = AttentionSpec(
        num_heads=heads,
        num_kv_heads=kv_heads,
        head_dim=head_dim,
        qkv_bias=qkv_bias,
        output_bias=output_bias,
        qk_norm=norm if qk_norm else None,
        rope=RopeConfig.from_dict(text, head_dim, interleaved_rope),
    )
    mlp = MLPSpec(text["intermediate_size"], mlp_bias)
    layers = [
        LayerSpec(norm, dataclasses.replace(attention, window=window), norm, mlp)
        for window in windows or [None] * text["num_hidden_layers"]
    ]
    return ModelConfig(
        architecture=config["architectures"][0],
        vocab_size=text["vocab_size"],
        hidden_size=text["hidden_size"],
        layers=tuple(layers),
        final_norm=norm,
        tied_embeddings=bool(config.get("tie_word_embeddings") or text.get("tie_word_embeddings")),
        quantization=read_quantization(config),
    )
