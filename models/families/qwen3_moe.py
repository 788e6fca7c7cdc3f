"""Qwen3-MoE and Qwen3-VL-MoE: Qwen3 and Qwen3-VL, with experts in place of most or all MLPs."""

import dataclasses

from jaxserve.models.families import qwen, qwen3_vl
from jaxserve.models.families.common import Json, dense_model, layer_windows, text_settings
from jaxserve.models.spec import ExpertsSpec, MLPSpec, ModelConfig

DEFAULTS = qwen.DEFAULTS | dict(
    hidden_size=2048,
    intermediate_size=6144,
    num_hidden_layers=24,
    num_key_value_heads=4,
    moe_intermediate_size=768,
    num_experts=128,
    num_experts_per_tok=8,
)
VL_DEFAULTS = qwen3_vl.DEFAULTS | dict(
    hidden_size=2048,
    intermediate_size=5632,
    num_hidden_layers=24,
    num_attention_heads=16,
    num_key_value_heads=16,
    head_dim=None,
    moe_intermediate_size=1408,
    num_experts=60,
    num_experts_per_tok=4,
)


def read(config: Json) -> ModelConfig:
    text = text_settings(config, DEFAULTS)
    bias = bool(text.get("attention_bias"))
    sliding = [bool(text.get("use_sliding_window"))] * text["num_hidden_layers"]
    windows = layer_windows(text, sliding)
    model = dense_model(
        config, text, qkv_bias=bias, output_bias=bias, qk_norm=True, windows=windows
    )
    return with_experts(model, text, normalize=bool(text.get("norm_topk_prob")))


def read_vl(config: Json) -> ModelConfig:
    model = qwen3_vl.read(config, VL_DEFAULTS)
    # transformers saves text_config with tie_word_embeddings on, and goes by the outer setting.
    model = dataclasses.replace(model, tied_embeddings=bool(config.get("tie_word_embeddings")))
    text = text_settings(config, VL_DEFAULTS)
    if text.get("norm_topk_prob") is False:
        raise ValueError("norm_topk_prob=False is not supported: Qwen3-VL-MoE always normalizes")
    return with_experts(model, text, normalize=True, may_be_transposed=True)


def with_experts(
    model: ModelConfig,
    text: Json,
    normalize: bool,
    may_be_transposed: bool = False,
    shared_size: int = 0,
) -> ModelConfig:
    count = text.get("num_local_experts", text["num_experts"])  # transformers 5 saves the first
    top_k = text["num_experts_per_tok"]
    if not count:
        return model
    if top_k > count:
        raise ValueError(f"num_experts_per_tok={top_k} must be at most num_experts={count}")
    experts = ExpertsSpec(count, top_k, normalize, may_be_transposed, shared_size)
    mlp = MLPSpec(text["moe_intermediate_size"], bias=False, experts=experts)
    step = text.get("decoder_sparse_step", 1)
    dense = text.get("mlp_only_layers") or ()
    layers = [
        layer if index in dense or (index + 1) % step else dataclasses.replace(layer, mlp=mlp)
        for index, layer in enumerate(model.layers)
    ]
    return dataclasses.replace(model, layers=tuple(layers))
