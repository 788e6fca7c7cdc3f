"""`kv_cache_dtype="fp8"` with real weights, through the Hopper kernels."""

import numpy as np

from jaxserve import LLM, SamplingParams
from tests.fp8.test_pages import rounded_logprobs
from tests.gpu.test_engine import BRIEFING, MODEL, OPTIONS, QUESTIONS
from tests.ops.kernels import on_hopper
from tests.tiny import reference_logprobs


@on_hopper
def test_logprobs_are_as_close_to_float32_as_transformers_with_rounded_pages():
    params = SamplingParams(n=8, seed=0, max_tokens=150, ignore_eos=True, logprobs=0)
    with LLM(MODEL, kv_cache_dtype="fp8", **OPTIONS) as llm:
        outputs = llm.generate([BRIEFING + question for question in QUESTIONS[:4]], params, False)
    ours, theirs = [], []
    for output in outputs:
        sample = output.outputs[-1]
        tokens = output.prompt_token_ids + sample.token_ids
        own = range(len(output.prompt_token_ids) - 1, len(tokens) - 1), sample.token_ids
        exact = reference_logprobs(MODEL, tokens)[own]
        ours.append(sample.logprobs.values - exact)
        theirs.append(rounded_logprobs(MODEL, tokens)[own] - exact)
    error, allowed = np.abs(ours).mean(), np.abs(theirs).mean()
    print(f"FP8 pages: off by {error:.4f}, transformers with the same rounding by {allowed:.4f}")
    assert error < 1.5 * allowed
