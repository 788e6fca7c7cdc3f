"""Unmerged adapters and sampling masks in bfloat16 through the kernels, against PEFT."""

import dataclasses

import numpy as np
import pytest

from jaxserve import LLM, SamplingParams
from tests.engines import id_prompt
from tests.lora.reference import Adapted, found_logprobs, token_logprobs
from tests.tiny import make_checkpoint

pytestmark = pytest.mark.gpu

# Two layers of Qwen2.5-1.5B's width.
SHAPE = dict(hidden_size=1536, intermediate_size=8960, num_attention_heads=12)
OPTIONS = dict(
    dtype="bfloat16",
    max_model_len=512,
    max_num_seqs=256,
    max_num_batched_tokens=512,
    gpu_memory_utilization=0.1,
    enable_lora=True,
    max_loras=4,
    return_sampling_mask=True,
)


def test_five_adapters_are_about_as_close_to_float32_as_in_peft(tmp_path):
    import torch

    base = make_checkpoint(tmp_path / "base", "qwen2", **SHAPE)
    adapters = [Adapted(base, tmp_path / str(seed), seed, 0.03, r=16) for seed in range(1, 6)]
    params = SamplingParams(
        top_k=50, max_tokens=32, ignore_eos=True, seed=0, logprobs=0, prompt_logprobs=0
    )
    with LLM(base, **OPTIONS) as llm:
        assert llm._engine.runner.geometry.kernel != "xla"
        requests = [each.request for each in adapters]
        # The last adapter runs alone, so these take the kernels for 1, 16, 64 and 256 rows.
        rounds = [
            llm.generate(
                [id_prompt(150, seed=n)] * 5,
                dataclasses.replace(params, n=n),
                use_tqdm=False,
                lora_request=requests,
            )
            for n in (1, 64)
        ]

    for adapter, *outputs in zip(adapters, *rounds, strict=True):
        pairs = [(output, sample) for output in outputs for sample in output.outputs[:2]]
        texts = [output.prompt_token_ids + sample.token_ids for output, sample in pairs]
        exact = np.array([token_logprobs(adapter.model, tokens) for tokens in texts])
        rounded = adapter.model.to(torch.bfloat16)
        theirs = np.abs([token_logprobs(rounded, tokens) for tokens in texts] - exact)
        ours = np.abs([found_logprobs(*pair) for pair in pairs] - exact)
        for part in (np.s_[:, :-32], np.s_[:, -32:]):  # the prompt, and what was decoded
            assert ours[part].mean() <= 1.5 * theirs[part].mean()
        for _, sample in pairs:
            for token, mask in zip(sample.token_ids, sample.sampling_mask.token_ids, strict=True):
                assert token in mask and 50 <= len(mask) <= 52  # A tie is rare.
