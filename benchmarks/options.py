"""Times a GRPO rollout with each of several sampling options.

python benchmarks/options.py [--shape 7b]
"""

from __future__ import annotations

import argparse
import time
from typing import Any

import numpy as np
from shapes import SHAPES, random_llm

from jaxserve import LLM, SamplingParams

ROLLOUT: dict[str, Any] = dict(n=8, top_k=50, top_p=0.9, logprobs=0, ignore_eos=True)
CASES: dict[str, dict[str, Any]] = {
    "as it is": {},
    "repetition_penalty=1.05": dict(repetition_penalty=1.05),
    "logprobs=5": dict(logprobs=5),
    "top_k=0": dict(top_k=0),
    "top_k=100": dict(top_k=100),
    "top_k=1000": dict(top_k=1000),
    "min_tokens=256": dict(min_tokens=256, stop_token_ids=[1]),
    "allowed_token_ids": dict(allowed_token_ids=list(range(1000))),
}


def report(llm: LLM) -> None:
    rng = np.random.default_rng()
    print(f"{'option':<24}  tokens/s  steps")
    for name, options in CASES.items():
        for tokens in (16, 512):  # the first is a warm-up
            prompts = [{"prompt_token_ids": row} for row in rng.integers(1000, size=(32, 1024))]
            params = SamplingParams(max_tokens=tokens, detokenize=False, **ROLLOUT | options)
            before, start = llm.stats(), time.perf_counter()
            llm.generate(prompts, params, use_tqdm=False)
            seconds, after = time.perf_counter() - start, llm.stats()
        rate = (after.generated_tokens - before.generated_tokens) / seconds
        print(f"{name:<24}  {rate:8.0f}  {after.steps - before.steps:5}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="7b")
    report(random_llm(parser.parse_args().shape, max_model_len=8192, gpu_memory_utilization=0.85))
