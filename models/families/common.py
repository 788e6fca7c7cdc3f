"""The parts of config.json that the families read alike."""

from collections.abc import Mapping
from typing import Any

from jaxserve.models.rope import RopeConfig
from jaxserve.models.spec import AttentionSpec, LayerSpec, MLPSpec, ModelConfig, NormSpec

Json = Mapping[str, Any]


def text_settings(config: Json, defaults: Json) -> Json:
    """The decoder's settings. `defaults` has what transformers assumes for those left out."""
    text = {**defaults, **(config.get("text_config") or config)}
    for field in ("quantization_config", "quantization", "compression_config"):
        if config.get(field) or text.get(field):
            raise ValueError(
                f"the checkpoint has a {field}, and quantized weights are not supported; "
                "use its bfloat16 or float16 original"
            )
    if text["hidden_act"] not in ("silu", "swish"):
        raise ValueError(f"hidden_act={text['hidden_act']!r} is not supported, only 'silu'")
    if text.get("is_causal") is False:
        raise ValueError("is_causal=False is not supported: this is not a generating model")
    unknown = set(text.get("layer_types") or ()) - {"full_attention", "sliding_attention"}
    if unknown:
        raise ValueError(f"layer_types {sorted(unknown)} are not supported")
    return text


def vision_settings(config: Json) -> Json:
    tower = config.get("vision_config") or {}
    for field in ("in_channels", "in_chans", "num_channels"):
        if tower.get(field, 3) != 3:
            raise ValueError(f"vision_config.{field}={tower[field]} is not supported, only 3")
    return tower


def dense_model(
    config: Json,
    text: Json,  # from `text_settings`
    *,
    qkv_bias: bool = False,
    output_bias: bool = False,
    mlp_bias: bool = False,
    qk_norm: bool = False,
    interleaved_rope: bool = False,
    sliding_window: int | None = None,
) -> ModelConfig:
    """A decoder whose layers are all alike: attention, and a gated MLP."""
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
    )
    mlp = MLPSpec(text["intermediate_size"], mlp_bias)
    layer = LayerSpec(mixer_norm=norm, mixer=attention, mlp_norm=norm, mlp=mlp)
    return ModelConfig(
        architecture=config["architectures"][0],
        vocab_size=text["vocab_size"],
        hidden_size=text["hidden_size"],
        layers=(layer,) * text["num_hidden_layers"],
        final_norm=norm,
        rope=RopeConfig.from_dict(text, head_dim, interleaved_rope),
        sliding_window=sliding_window,
        tied_embeddings=bool(config.get("tie_word_embeddings") or text.get("tie_word_embeddings")),
    )
