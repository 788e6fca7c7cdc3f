"""Gemma 3's decoder. Most layers have a sliding window, and a rope of their own.

It norms each block's result as well as its input, gates with GELU, and scales its embeddings.
"""

import dataclasses
import math

from jaxserve.models.families.common import (
    FULL,
    SLIDING,
    Json,
    dense_model,
    layer_windows,
    text_settings,
)
from jaxserve.models.rope import RopeConfig
from jaxserve.models.spec import AttentionSpec, LayerSpec, MLPSpec, ModelConfig, NormSpec

DEFAULTS = dict(
    vocab_size=262208,
    hidden_size=2304,
    intermediate_size=9216,
    num_hidden_layers=26,
    num_attention_heads=8,
    num_key_value_heads=4,
    head_dim=256,
    max_position_embeddings=131072,
    hidden_activation="gelu_pytorch_tanh",
    rms_norm_eps=1e-6,
    query_pre_attn_scalar=256,
    rope_theta=1e6,
    rope_local_base_freq=1e4,
    sliding_window=4096,
    sliding_window_pattern=6,
)
_UNSUPPORTED = ("attn_logit_softcapping", "final_logit_softcapping", "use_bidirectional_attention")


def read(config: Json) -> ModelConfig:
    text = text_settings(config, DEFAULTS, activation=("hidden_activation", "gelu_pytorch_tanh"))
    for field in _UNSUPPORTED:
        if text.get(field):
            raise ValueError(f"{field}={text[field]} is not supported")
    if text["sliding_window"] is None:
        raise ValueError("sliding_window must be an integer; got None")
    pattern = text["sliding_window_pattern"]
    sliding = [(index + 1) % pattern > 0 for index in range(text["num_hidden_layers"])]
    bias = bool(text.get("attention_bias"))
    plain = dense_model(
        config,
        _with_rope_of(FULL, text),
        qkv_bias=bias,
        output_bias=bias,
        windows=layer_windows(text, sliding),
    )
    local_rope = RopeConfig.from_dict(_with_rope_of(SLIDING, text), plain.head_dim)
    norm = NormSpec(text["rms_norm_eps"], offset=1)

    def own_layer(attention: AttentionSpec) -> LayerSpec:
        mixer = dataclasses.replace(
            attention,
            rope=local_rope if attention.window else attention.rope,
            qk_norm=norm,
            query_gain=math.sqrt(plain.head_dim / text["query_pre_attn_scalar"]),
        )
        mlp = MLPSpec(text["intermediate_size"], bias=False, activation="gelu_pytorch_tanh")
        return LayerSpec(norm, mixer, norm, mlp, result_norm=norm)

    return dataclasses.replace(
        plain,
        layers=tuple(map(own_layer, plain.attentions)),
        final_norm=norm,
        embedding_scale=math.sqrt(plain.hidden_size),
        tied_embeddings=bool(config.get("tie_word_embeddings", True)),
    )


def read_without_tower(config: Json) -> ModelConfig:
    """The decoder of a checkpoint that also has a vision tower."""
    return dataclasses.replace(
        read(config),
        decoder_prefix="language_model.model",
        renamed=(
            ("model.language_model.", "language_model.model."),
            ("language_model.lm_head.", "lm_head."),
            ("model.vision_tower.", "vision_tower."),
            ("model.multi_modal_projector.", "multi_modal_projector."),
        ),
        unused_prefixes=("vision_tower.", "multi_modal_projector."),
    )


def _with_rope_of(layer_type: str, text: Json) -> Json:
    """The settings, as if every layer had this type's rope."""
    by_type = text.get("rope_parameters") or {}
    if not by_type.keys() <= {FULL, SLIDING}:
        raise ValueError(f"rope_parameters must be given for {FULL} and {SLIDING}; got {by_type}")
    own = by_type.get(layer_type) or {}
    if layer_type == SLIDING:
        rope = {"rope_theta": text["rope_local_base_freq"], **own}
    else:
        rope = own | (text.get("rope_scaling") or {})
    return {**text, "rope_parameters": rope, "rope_scaling": None}
