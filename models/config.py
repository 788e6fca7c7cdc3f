"""What a checkpoint's config.json says about the maths, in one form for every family.

The JSON is read here rather than by transformers, whose model classes take seconds to import.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jaxserve.models.rope_config import RopeConfig
from jaxserve.models.vision_config import VisionConfig

_FAMILIES = {
    "LlamaForCausalLM": "llama",
    "MistralForCausalLM": "mistral",
    "Qwen2ForCausalLM": "qwen2",
    "Qwen3ForCausalLM": "qwen3",
    "Qwen2VLForConditionalGeneration": "qwen2_vl",
    "Qwen2_5_VLForConditionalGeneration": "qwen2_5_vl",
    "Idefics3ForConditionalGeneration": "idefics3",
}

# What transformers assumes for a field that config.json leaves out.
_LLAMA: dict[str, Any] = dict(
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
_MISTRAL = _LLAMA | dict(
    intermediate_size=14336,
    num_key_value_heads=8,
    max_position_embeddings=131072,
    sliding_window=4096,
)
_QWEN2 = _LLAMA | dict(
    vocab_size=151936,
    intermediate_size=22016,
    num_key_value_heads=32,
    max_position_embeddings=32768,
    sliding_window=4096,
    max_window_layers=28,
)
_QWEN_VL = _QWEN2 | dict(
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
_DEFAULTS = {
    "llama": _LLAMA,
    "mistral": _MISTRAL,
    "qwen2": _QWEN2,
    "qwen3": _QWEN2 | dict(head_dim=128),
    "qwen2_vl": _QWEN_VL,
    "qwen2_5_vl": _QWEN_VL,
    "idefics3": _LLAMA,
}


@dataclass(frozen=True)
class ModelConfig:
    architecture: str
    vocab_size: int  # rows of the output layer, which may be more than the tokenizer has
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    norm_eps: float
    rope: RopeConfig
    sliding_window: int | None
    qkv_bias: bool
    output_bias: bool
    mlp_bias: bool
    qk_norm: bool
    tied_embeddings: bool
    eos_token_ids: tuple[int, ...]
    vision: VisionConfig | None

    @property
    def group_size(self) -> int:
        """Query heads for each KV head."""
        return self.num_heads // self.num_kv_heads

    @property
    def position_axes(self) -> int:
        """Positions that a token has: one, or time, row and column under M-RoPE."""
        return len(self.rope.sections)

    @property
    def max_positions(self) -> int:
        return self.rope.max_positions

    @property
    def max_length(self) -> int:
        """The largest `max_model_len` that `check_length` accepts."""
        return min(self.max_positions, self.sliding_window or self.max_positions)

    def check_length(self, max_model_len: int) -> None:
        if self.sliding_window is not None and max_model_len > self.sliding_window:
            raise ValueError(
                f"max_model_len={max_model_len} is longer than the model's sliding_window of "
                f"{self.sliding_window}, and sliding attention is not supported; "
                f"set max_model_len to {self.max_length} or less"
            )
        if max_model_len > self.max_positions:
            raise ValueError(
                f"max_model_len={max_model_len} is more than the model's {self.max_positions} "
                f"positions; set max_model_len to {self.max_length} or less"
            )

    @classmethod
    def from_dict(
        cls, config: Mapping[str, Any], generation: Mapping[str, Any] | None = None
    ) -> "ModelConfig":
        """Resolve the contents of config.json and generation_config.json."""
        architecture = _architecture(config)
        family = _FAMILIES[architecture]
        text = _DEFAULTS[family] | dict(config.get("text_config") or config)
        _refuse_what_we_lack(family, config, text)

        heads = text["num_attention_heads"]
        kv_heads = text.get("num_key_value_heads") or heads
        if heads % kv_heads:
            raise ValueError(
                f"num_key_value_heads={kv_heads} must divide num_attention_heads={heads}"
            )
        head_dim = text.get("head_dim") or text["hidden_size"] // heads
        is_llama = family in ("llama", "idefics3")
        attention_bias = (is_llama or family == "qwen3") and bool(text.get("attention_bias"))
        tied = config.get("tie_word_embeddings") or (
            family != "idefics3" and text.get("tie_word_embeddings")
        )
        has_tower = architecture.endswith("ForConditionalGeneration")
        return cls(
            architecture=architecture,
            vocab_size=text["vocab_size"],
            hidden_size=text["hidden_size"],
            intermediate_size=text["intermediate_size"],
            num_layers=text["num_hidden_layers"],
            num_heads=heads,
            num_kv_heads=kv_heads,
            head_dim=head_dim,
            norm_eps=text["rms_norm_eps"],
            rope=RopeConfig.from_dict(text, head_dim),
            sliding_window=_sliding_window(family, text),
            qkv_bias=attention_bias or family.startswith("qwen2"),
            output_bias=attention_bias,
            mlp_bias=is_llama and bool(text.get("mlp_bias")),
            qk_norm=family == "qwen3",
            tied_embeddings=bool(tied),
            eos_token_ids=_eos_token_ids(generation or {}, config, text),
            vision=VisionConfig.from_dict(family, config) if has_tower else None,
        )


def _architecture(config: Mapping[str, Any]) -> str:
    named = config.get("architectures") or [
        name for name, family in _FAMILIES.items() if family == config.get("model_type")
    ]
    for name in named:
        if name in _FAMILIES:
            return name
    raise ValueError(
        f"architectures={named} (model_type={config.get('model_type')!r}) is not supported; "
        f"use one of {', '.join(_FAMILIES)}"
    )


def _refuse_what_we_lack(family: str, config: Mapping[str, Any], text: Mapping[str, Any]) -> None:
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
    if other := set(text.get("layer_types") or ()) - {"full_attention", "sliding_attention"}:
        raise ValueError(f"layer_types {sorted(other)} are not supported")
    if family == "idefics3" and text.get("model_type", "llama") != "llama":
        raise ValueError(
            f"text_config.model_type={text['model_type']!r} is not supported, only 'llama'"
        )


def _sliding_window(family: str, text: Mapping[str, Any]) -> int | None:
    """The window, if any layer uses it: Qwen's configs name one even when it is switched off."""
    if family == "mistral":
        return text["sliding_window"]
    if not family.startswith("qwen") or not text.get("use_sliding_window"):
        return None
    if text.get("layer_types"):
        in_use = "sliding_attention" in text["layer_types"]
    else:
        in_use = text["max_window_layers"] < text["num_hidden_layers"]
    return text["sliding_window"] if in_use else None


def _eos_token_ids(*sources: Mapping[str, Any]) -> tuple[int, ...]:
    ids: list[int] = []
    for source in sources:
        named = source.get("eos_token_id")
        ids += [named] if isinstance(named, int) else named or []
    return tuple(dict.fromkeys(ids))
