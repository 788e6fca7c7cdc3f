"""Tiny random checkpoints saved by transformers, and its logprobs to compare ours with."""

import functools
import json
import os
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

SPECIAL_TOKENS = [
    "<|endoftext|>",
    "<|im_start|>",
    "<|im_end|>",
    "<|vision_start|>",
    "<|vision_end|>",
    "<|vision_pad|>",
    "<|image_pad|>",
    "<|video_pad|>",
]
EOS = SPECIAL_TOKENS.index("<|im_end|>")
VOCAB_SIZE = 384

CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}"
    "{% else %}{% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text }}"
    "{% else %}<|vision_start|><|{{ part.type }}_pad|><|vision_end|>{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

_CORPUS = """The capital of France is Paris. The largest planet in the solar system is Jupiter.
one, two, three, four, five, six, seven, eight, nine, ten. Hello world! What is in this picture?
The user asks a question and the assistant gives an answer, which the system then checks."""

_TEXT = dict(
    vocab_size=VOCAB_SIZE,
    hidden_size=64,
    intermediate_size=96,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    max_position_embeddings=2048,
    bos_token_id=None,
    eos_token_id=EOS,
)
_FAMILIES = {"llama": {}, "mistral": dict(sliding_window=None), "qwen2": {}}
_FAMILIES["qwen3"] = dict(head_dim=32)
_EXPERTS = dict(num_experts=6, num_experts_per_tok=2, moe_intermediate_size=24)
_FAMILIES["qwen3_moe"] = _EXPERTS | dict(num_hidden_layers=3, mlp_only_layers=[1])
_FAMILIES["gemma3_text"] = dict(
    num_hidden_layers=3,
    head_dim=16,
    query_pre_attn_scalar=24,
    sliding_window=40,
    layer_types=["sliding_attention", "full_attention", "sliding_attention"],
    rope_parameters=dict(
        sliding_attention=dict(rope_type="default", rope_theta=50.0),
        full_attention=dict(rope_type="linear", rope_theta=1000.0, factor=8.0),
    ),
)
_FAMILIES["qwen3_5_text"] = dict(
    num_hidden_layers=3,
    layer_types=["linear_attention", "full_attention", "linear_attention"],
    head_dim=32,
    linear_num_key_heads=2,
    linear_num_value_heads=4,
    linear_key_head_dim=16,
    linear_value_head_dim=8,
    rope_parameters=dict(
        rope_type="default",
        rope_theta=10000.0,
        partial_rotary_factor=0.25,
        mrope_section=[2, 1, 1],
        mrope_interleaved=True,
    ),
)
_FAMILIES["qwen3_5_moe_text"] = (
    _FAMILIES["qwen3_5_text"] | _EXPERTS | dict(shared_expert_intermediate_size=40)
)
_SIGLIP = dict(
    hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1, image_size=32
)
_TOWERS = {
    "qwen2_vl": dict(embed_dim=32, mlp_ratio=2),
    "qwen2_5_vl": dict(
        hidden_size=32, intermediate_size=44, fullatt_block_indexes=[1], tokens_per_second=2
    ),
    "qwen3_vl": dict(
        depth=3,
        hidden_size=32,
        intermediate_size=44,
        num_position_embeddings=36,
        deepstack_visual_indexes=[0, 1],
    ),
}
_TOWERS["qwen3_vl_moe"] = _TOWERS["qwen3_vl"]
_TOWERS["qwen3_5"] = dict(hidden_size=32, intermediate_size=44, num_position_embeddings=36)
_TOWERS["qwen3_5_moe"] = _TOWERS["qwen3_5"]


def make_checkpoint(folder, family="llama", seed=0, **config_overrides) -> Path:
    """Save a model of two or three layers with its tokenizer. `family` is a `model_type`.

    The overrides are config.json's fields; `vision_config` takes a dict of the tower's.
    """
    import torch
    import transformers

    folder = Path(folder)
    if family in _TOWERS:
        config = _vision_config(family, config_overrides)
        model = transformers.AutoModelForImageTextToText.from_config(config)
    elif family == "gemma3":
        text = _TEXT | _FAMILIES["gemma3_text"] | config_overrides
        config = transformers.AutoConfig.for_model(
            family, text_config=text, vision_config=_SIGLIP, mm_tokens_per_image=4
        )
        model = transformers.AutoModelForImageTextToText.from_config(config)
    else:
        settings = _TEXT | _FAMILIES[family] | config_overrides
        config = transformers.AutoConfig.for_model(family, **settings)
        model = transformers.AutoModelForCausalLM.from_config(config)

    # transformers' own initial values give a nearly flat distribution whatever the context, and
    # leave norms at one and biases at zero: most mistakes would not show.
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        if name.endswith("A_log"):
            # From heads that remember for hundreds of tokens to heads that forget at once.
            weight.data = torch.linspace(-6, 1, len(weight)) + 0.2 * noise
        elif weight.ndim == 1:
            adds_one = "gemma" in family or "Qwen3_5" in type(_owner(model, name)).__name__
            is_gated = name.endswith("linear_attn.norm.weight")
            weight.data = 0.2 * noise + (name.endswith("weight") and (is_gated or not adds_one))
        else:
            gain = 3.0 if "lm_head" in name or "embed_tokens" in name else 1.3
            if "gemma" in family and "embed_tokens" in name:
                gain = 1.0  # It is scaled up and tied, so at 3 the model would only repeat a token.
            inputs = weight.shape[-1] if ".experts." in name else weight[0].numel()
            weight.data = noise * gain / inputs**0.5
    model.save_pretrained(folder)
    save_tokenizer(folder)
    if family in _TOWERS and family.startswith("qwen3"):
        _save_qwen3_processors(folder)
    elif family in _TOWERS:
        settings = dict(min_pixels=56 * 56, max_pixels=224 * 224)
        settings["image_processor_type"] = "Qwen2VLImageProcessor"
        (folder / "preprocessor_config.json").write_text(json.dumps(settings))
    return folder


def _owner(model, parameter):
    return model.get_submodule(parameter.rpartition(".")[0])


def _save_qwen3_processors(folder):
    size = dict(shortest_edge=64 * 64, longest_edge=256 * 256)
    for name in ("preprocessor_config.json", "video_preprocessor_config.json"):
        edit_json(
            folder / name, size=size, patch_size=16, image_mean=[0.5] * 3, image_std=[0.5] * 3
        )


def _vision_config(family, overrides):
    import transformers

    rope = dict(rope_type="default", rope_theta=10000.0, mrope_section=[2, 3, 3])
    text = _TEXT | dict(rope_parameters=rope)
    if family == "qwen3_vl_moe":
        text |= _EXPERTS
    if family.startswith("qwen3_vl"):
        rope |= dict(mrope_section=[4, 2, 2], mrope_interleaved=True)
        text |= dict(head_dim=16, num_hidden_layers=3)
    text |= _FAMILIES.get(f"{family}_text", {})
    text |= overrides
    output = "hidden_size" if family == "qwen2_vl" else "out_hidden_size"
    tower = dict(depth=2, num_heads=2) | _TOWERS[family] | {output: text["hidden_size"]}
    return transformers.AutoConfig.for_model(
        family,
        vision_config=tower | text.pop("vision_config", {}),
        tie_word_embeddings=text.pop("tie_word_embeddings", False),
        text_config=text,
        vision_start_token_id=SPECIAL_TOKENS.index("<|vision_start|>"),
        vision_end_token_id=SPECIAL_TOKENS.index("<|vision_end|>"),
        vision_token_id=SPECIAL_TOKENS.index("<|vision_pad|>"),
        image_token_id=SPECIAL_TOKENS.index("<|image_pad|>"),
        video_token_id=SPECIAL_TOKENS.index("<|video_pad|>"),
    )


def save_tokenizer(folder, extra=""):
    """A byte-level BPE of at most `VOCAB_SIZE` tokens, with ChatML's template."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB_SIZE,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([_CORPUS + extra], trainer)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = dict(
        tokenizer_class="PreTrainedTokenizerFast",
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        chat_template=CHAT_TEMPLATE,
    )
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def edit_json(file, **changes):
    """Set fields in a checkpoint's JSON file; `...` removes one."""
    content = (json.loads(file.read_text()) if file.exists() else {}) | changes
    file.unlink(missing_ok=True)  # It may be a link into the hub's cache.
    file.write_text(json.dumps({key: value for key, value in content.items() if value is not ...}))


def reference_model(folder_or_name):
    """transformers' float32 model, loaded again only if the checkpoint's files have changed."""
    files = sorted(Path(folder_or_name).iterdir()) if os.path.isdir(folder_or_name) else []
    return _load(str(folder_or_name), tuple(file.stat().st_mtime_ns for file in files))


@functools.lru_cache(maxsize=8)
def _load(name, stamps):
    import torch
    import transformers

    sees = hasattr(transformers.AutoConfig.from_pretrained(name), "vision_config")
    auto = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    return auto.from_pretrained(name, dtype=torch.float32).eval()


def reference_logprobs(folder_or_name, token_ids, **model_inputs) -> np.ndarray:
    """[len, vocab]: row i is the distribution of the token that follows `token_ids[: i + 1]`."""
    import torch

    with torch.no_grad():
        ids = torch.tensor([[int(token) for token in token_ids]])
        logits = reference_model(folder_or_name)(input_ids=ids, **model_inputs).logits[0]
    return logits.log_softmax(-1).numpy()
