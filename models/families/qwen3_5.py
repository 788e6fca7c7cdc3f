"""Qwen3.5, dense or with experts: most layers have a Gated DeltaNet in place of attention.

Its attention has a gate and rotates only a part of each head, and its norms multiply by one plus
their weight. The tower is Qwen3-VL's, without the features for the first layers.
"""

import dataclasses

from jaxserve.models.families import qwen, qwen3_moe, qwen3_vl
from jaxserve.models.families.common import FULL, Json, dense_model, text_settings
from jaxserve.models.spec import AttentionSpec, DeltaNetSpec, LayerSpec, ModelConfig, NormSpec

LINEAR = "linear_attention"
DEFAULTS = qwen.DEFAULTS | dict(
    vocab_size=248320,
    intermediate_size=12288,
    num_attention_heads=16,
    num_key_value_heads=4,
    head_dim=256,
    partial_rotary_factor=0.25,
    mrope_section=(11, 11, 10),
    full_attention_interval=4,
    linear_conv_kernel_dim=4,
    linear_key_head_dim=128,
    linear_value_head_dim=128,
    linear_num_key_heads=16,
    linear_num_value_heads=32,
)
MOE_DEFAULTS = DEFAULTS | dict(
    hidden_size=2048,
    num_hidden_layers=40,
    num_key_value_heads=2,
    moe_intermediate_size=512,
    shared_expert_intermediate_size=512,
    num_experts=256,
    num_experts_per_tok=8,
)
_DRAFT_HEAD = "mtp."
# A trainer that opens a checkpoint with AutoModelForCausalLM holds its text model under these.
_TEXT_MODEL_NAMES = tuple(
    (f"model.{module}.", f"model.language_model.{module}.")
    for module in ("embed_tokens", "layers", "norm")
)


def read(config: Json, defaults: Json = DEFAULTS, has_tower: bool = False) -> ModelConfig:
    given = config.get("text_config") or config
    text = text_settings({**config, "text_config": {**given, "layer_types": None}}, defaults)
    bias = bool(text.get("attention_bias"))
    plain = dense_model(
        config,
        _rotated_part(text, has_tower),
        qkv_bias=bias,
        output_bias=bias,
        interleaved_rope=has_tower,
    )
    norm = NormSpec(text["rms_norm_eps"], offset=1)
    attention = dataclasses.replace(
        plain.attention, head_dim=text["head_dim"], qk_norm=norm, has_gate=True
    )
    mixers: dict[str, AttentionSpec | DeltaNetSpec] = {FULL: attention, LINEAR: _delta_net(text)}
    mlp = plain.layers[0].mlp
    kinds = _layer_types(text, given.get("layer_types"))
    layers = tuple(LayerSpec(norm, mixers[kind], norm, mlp) for kind in kinds)
    model = dataclasses.replace(
        plain, layers=layers, final_norm=norm, unused_prefixes=(_DRAFT_HEAD, "visual.")
    )
    if "num_experts" in defaults:
        model = _with_experts(model, text)
    return _with_tower(model, config) if has_tower else model


def read_vl(config: Json) -> ModelConfig:
    return read(config, has_tower=True)


def read_moe(config: Json) -> ModelConfig:
    return read(config, MOE_DEFAULTS)


def read_moe_vl(config: Json) -> ModelConfig:
    return read(config, MOE_DEFAULTS, has_tower=True)


def _rotated_part(text: Json, has_tower: bool) -> Json:
    """The settings, as if a head had only the features that it rotates."""
    rope = dict(text.get("rope_scaling") or text.get("rope_parameters") or {})
    share = rope.pop("partial_rotary_factor", None) or text["partial_rotary_factor"] or 1
    head_dim = text["head_dim"] or 0
    rotated = int(head_dim * share)
    if head_dim % 2 or rotated % 2 or not 0 < rotated <= head_dim:
        raise ValueError(
            f"head_dim={text['head_dim']} must be even, and partial_rotary_factor={share} "
            "must leave an even part of it"
        )
    if not has_tower:  # The three positions of a token of text are equal.
        rope |= dict(mrope_section=[rotated // 2], mrope_interleaved=False)
    whole = dict(head_dim=rotated, partial_rotary_factor=1, rope_scaling=None, rope_parameters=rope)
    return {**text, **whole}


def _layer_types(text: Json, listed: list[str] | None) -> list[str]:
    count = text["num_hidden_layers"]
    interval = text["full_attention_interval"]
    kinds = listed or [LINEAR if (index + 1) % interval else FULL for index in range(count)]
    if len(kinds) != count:
        raise ValueError(f"layer_types has {len(kinds)} entries for {count} layers")
    if unknown := set(kinds) - {FULL, LINEAR}:
        raise ValueError(f"layer_types {sorted(unknown)} are not supported")
    if FULL not in kinds:
        raise ValueError(f"layer_types, or full_attention_interval, must give one layer {FULL}")
    return kinds


def _delta_net(text: Json) -> DeltaNetSpec:
    key_heads = text["linear_num_key_heads"]
    value_heads = text["linear_num_value_heads"]
    if value_heads % key_heads:
        raise ValueError(
            f"linear_num_key_heads={key_heads} must divide linear_num_value_heads={value_heads}"
        )
    return DeltaNetSpec(
        key_heads=key_heads,
        value_heads=value_heads,
        key_dim=text["linear_key_head_dim"],
        value_dim=text["linear_value_head_dim"],
        conv_width=text["linear_conv_kernel_dim"],
        norm=NormSpec(text["rms_norm_eps"]),
    )


def _with_experts(model: ModelConfig, text: Json) -> ModelConfig:
    every_layer = {**text, "decoder_sparse_step": 1, "mlp_only_layers": None}
    shared_size = text["shared_expert_intermediate_size"]
    return qwen3_moe.with_experts(model, every_layer, normalize=True, shared_size=shared_size)


def _with_tower(model: ModelConfig, config: Json) -> ModelConfig:
    tower = {**(config.get("vision_config") or {}), "deepstack_visual_indexes": ()}
    tokens = dict(
        vision_start_token_id=248053,
        vision_end_token_id=248054,
        vision_token_id=None,
        image_token_id=248056,
        video_token_id=248057,
    )
    settings = {**tokens, **config, "vision_config": tower}
    return dataclasses.replace(
        model,
        vision=qwen3_vl.read_tower(settings),
        tied_embeddings=bool(config.get("tie_word_embeddings")),
        decoder_prefix="model.language_model",
        renamed=_TEXT_MODEL_NAMES,
        unused_prefixes=(_DRAFT_HEAD,),
    )
