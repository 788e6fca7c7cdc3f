"""Each family in bfloat16 through the kernels, on a few layers of a published model's width."""

import numpy as np
import pytest

from jaxserve import LLM, SamplingParams
from tests.engines import id_prompt
from tests.tiny import make_checkpoint

pytestmark = pytest.mark.gpu

# The published sizes of Qwen3-VL-2B, Gemma 3 4B and others, but for depth, vocabulary and window.
SHAPES = {
    "qwen3_vl": dict(
        hidden_size=2048,
        intermediate_size=6144,
        num_attention_heads=16,
        num_key_value_heads=8,
        head_dim=128,
        rope_parameters=dict(rope_type="default", rope_theta=5e6, mrope_section=[24, 20, 20]),
        vision_config=dict(
            hidden_size=1024, intermediate_size=4096, num_heads=16, num_position_embeddings=2304
        ),
    ),
    "qwen3_moe": dict(  # Qwen3-30B-A3B, with a quarter of its experts
        hidden_size=2048,
        intermediate_size=6144,
        num_attention_heads=32,
        num_key_value_heads=4,
        head_dim=128,
        num_experts=32,
        num_experts_per_tok=8,
        moe_intermediate_size=768,
        norm_topk_prob=True,
    ),
    "gemma3_text": dict(
        hidden_size=2560,
        intermediate_size=10240,
        num_attention_heads=8,
        num_key_value_heads=4,
        head_dim=256,
        query_pre_attn_scalar=256,
        sliding_window=256,
        tie_word_embeddings=False,  # With a random tied table it would only repeat a token.
    ),
}
_QWEN3_5 = dict(
    head_dim=256,
    linear_num_key_heads=16,
    linear_num_value_heads=32,
    linear_key_head_dim=128,
    linear_value_head_dim=128,
    num_attention_heads=16,
    rope_parameters=dict(
        rope_type="default", rope_theta=1e7, partial_rotary_factor=0.25, mrope_section=[11, 11, 10]
    ),
)
SHAPES["qwen3_5"] = _QWEN3_5 | dict(
    hidden_size=2560,
    intermediate_size=9216,
    num_key_value_heads=4,
    vision_config=SHAPES["qwen3_vl"]["vision_config"],
)
SHAPES["qwen3_5_moe_text"] = _QWEN3_5 | dict(  # Qwen3.5-35B-A3B, with an eighth of its experts
    hidden_size=2048,
    num_key_value_heads=2,
    num_experts=32,
    num_experts_per_tok=8,
    moe_intermediate_size=512,
    shared_expert_intermediate_size=512,
)
OPTIONS = dict(
    dtype="bfloat16",
    max_model_len=512,
    max_num_seqs=16,
    max_num_batched_tokens=128,
    gpu_memory_utilization=0.1,
)


def prompt_for(family, folder):
    """The engine's prompt, and transformers' inputs besides the ids."""
    from tests.vision.reference import noise, qwen3_inputs

    if "vision_config" not in SHAPES[family]:
        return id_prompt(300), {}
    text = "one <|vision_start|><|image_pad|><|vision_end|> two <|video_pad|> three"
    data = dict(image=[noise(300, 200)], video=[[noise(160, 96, seed) for seed in range(4)]])
    return dict(prompt=text, multi_modal_data=data), qwen3_inputs(folder, text, **data)[1]


def reference(model, tokens, inputs):
    import torch

    ids = torch.tensor([tokens])
    if inputs:
        kinds = inputs["mm_token_type_ids"]
        kinds = torch.nn.functional.pad(kinds, (0, len(tokens) - kinds.shape[1]))
        inputs = inputs | dict(mm_token_type_ids=kinds)
    with torch.no_grad():
        table = model(input_ids=ids, **inputs).logits[0].float().log_softmax(-1).numpy()
    return table[np.arange(len(tokens) - 1), tokens[1:]]


@pytest.mark.parametrize("family", SHAPES)
def test_bfloat16_is_about_as_close_to_float32_as_that_of_transformers(tmp_path, family):
    import transformers

    folder = make_checkpoint(tmp_path, family, **SHAPES[family])
    auto = transformers.AutoModelForImageTextToText
    if "vision_config" not in SHAPES[family]:
        auto = transformers.AutoModelForCausalLM
    # As published, so that only the arithmetic differs.
    auto.from_pretrained(folder, dtype="bfloat16").save_pretrained(folder / "rounded")
    (folder / "rounded" / "model.safetensors").replace(folder / "model.safetensors")
    prompt, inputs = prompt_for(family, folder)

    with LLM(folder, **OPTIONS) as llm:
        assert llm._engine.runner.geometry.kernel != "xla"
        outputs = []
        for n in (1, 3):  # One row has kernels of its own, and three share a prefix.
            params = SamplingParams(
                n=n, max_tokens=48, ignore_eos=True, seed=n, logprobs=0, prompt_logprobs=0
            )
            outputs += llm.generate(prompt, params, use_tqdm=False)

    exact, rounded = (auto.from_pretrained(folder, dtype=kind) for kind in ("float32", "bfloat16"))
    ours, theirs = [], []
    for output in outputs:
        for sample in output.outputs:
            tokens = output.prompt_token_ids + sample.token_ids
            entries = [*output.prompt_logprobs[1:], *sample.logprobs]
            found = np.array([next(iter(entry.values())).logprob for entry in entries])
            expected = reference(exact, tokens, inputs)
            ours.append(np.abs(found - expected))
            theirs.append(np.abs(reference(rounded, tokens, inputs) - expected))
    for part in (np.s_[:, :-48], np.s_[:, -48:]):  # the prompt, and what was decoded
        errors = np.array(ours)[part].mean(), np.array(theirs)[part].mean()
        print(f"{family}: {errors[0]:.4f} here, {errors[1]:.4f} in transformers")
        assert errors[0] <= 1.5 * errors[1]
