"""Tiny checkpoints of each family give transformers' logprobs through the whole engine."""

import numpy as np
import pytest

from jaxserve import LLM, SamplingParams
from tests.engines import TIGHT, assert_clean, assert_matches_transformers, id_prompt, preempting
from tests.tiny import make_checkpoint

SCORED = SamplingParams(max_tokens=24, ignore_eos=True, seed=0, logprobs=3, prompt_logprobs=3)


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3"])
def test_a_family_matches_alone_and_under_preemption(family, tmp_path):
    folder = make_checkpoint(tmp_path, family, tie_word_embeddings=family == "qwen2")
    prompts = [id_prompt(length, seed=length) for length in (1, 15, 16, 17, 33, 47, 70)]
    with LLM(folder, devices="cpu", **TIGHT) as llm:
        outputs = llm.generate(prompts[-1], SCORED)
        llm.reset_prefix_cache()
        with preempting(llm):
            outputs += llm.generate(prompts, SCORED)
        assert_clean(llm)
    for output in outputs:
        assert_matches_transformers(folder, output)


@pytest.mark.parametrize("budget, page", [(1, 32), (4, 64)])
def test_any_chunk_and_page_size_gives_the_same_logprobs(tiny_checkpoint, budget, page):
    options = dict(max_num_batched_tokens=budget, block_size=page, max_model_len=128)
    params = SamplingParams(n=2, max_tokens=3, seed=1, logprobs=0, prompt_logprobs=1)
    with LLM(tiny_checkpoint, devices="cpu", **options) as llm:
        (output,) = llm.generate(id_prompt(page + 3), params)
        assert llm.stats().steps >= (page + 3) / budget
    assert_matches_transformers(tiny_checkpoint, output)


def test_the_longest_prompt_can_be_scored(tiny_llm, tiny_checkpoint):
    params = SamplingParams(max_tokens=5, logprobs=20, prompt_logprobs=20)
    (output,) = tiny_llm.generate(id_prompt(tiny_llm.max_model_len), params)
    assert len(output.outputs[0].token_ids) == 1
    assert all(len(entry) in (20, 21) for entry in output.prompt_logprobs[1:])
    assert_matches_transformers(tiny_checkpoint, output)


@pytest.mark.parametrize("dtype, tolerance", [("bfloat16", 0.3), ("float16", 0.04)])
def test_narrow_dtypes_stay_near_float32(tiny_checkpoint, tight_llm, dtype, tolerance):
    prompt, params = id_prompt(32), SamplingParams(max_tokens=0, prompt_logprobs=0)
    options = TIGHT | dict(max_num_batched_tokens=1, dtype=dtype)
    with LLM(tiny_checkpoint, devices="cpu", **options) as llm:
        narrow = llm.generate(prompt, params)[0].prompt_logprobs.values[1:]
    wide = tight_llm.generate(prompt, params)[0].prompt_logprobs.values[1:]
    assert 1e-4 < np.abs(narrow - wide).mean() < tolerance
