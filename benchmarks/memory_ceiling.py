"""Runs the requests that exhaust other engines, and watches the driver's count of our memory.

python benchmarks/memory_ceiling.py [--shape 7b | --model MODEL] [engine flags]

Weights are random. It needs nvidia-ml-py, and fails if the count ever passes the memory plan.
"""

from __future__ import annotations

import argparse
import os
import sys
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pynvml
from shapes import SHAPES, random_llm

from jaxserve import LLM, BeamSearchParams, SamplingParams
from jaxserve.cli import options


def held() -> int:
    """Bytes that the driver counts against this process; in a container, against the whole card."""
    card = pynvml.nvmlDeviceGetHandleByIndex(0)
    for process in pynvml.nvmlDeviceGetComputeRunningProcesses(card):
        if process.pid == os.getpid() and process.usedGpuMemory:
            return process.usedGpuMemory
    return pynvml.nvmlDeviceGetMemoryInfo(card, pynvml.nvmlMemory_v2).used


def strain(llm: LLM, long_prompts: int) -> None:
    def prompts(count: int, length: int) -> list[dict]:
        ids = np.random.default_rng().integers(1000, size=(count, length))
        return [{"prompt_token_ids": row} for row in ids]

    scoring = SamplingParams(max_tokens=2, prompt_logprobs=20, logprobs=20)
    outputs = llm.generate(prompts(long_prompts, 8190), scoring, use_tqdm=False)
    assert all(np.isfinite(output.prompt_logprobs.values[1:]).sum() == 8189 for output in outputs)
    everything = SamplingParams(
        n=8,
        top_k=500,
        top_p=0.9,
        logprobs=20,
        prompt_logprobs=20,
        repetition_penalty=1.1,
        logit_bias=dict.fromkeys(range(900), -5.0),
        allowed_token_ids=list(range(1000)),
    )
    outputs = llm.generate(prompts(32, 256), everything, use_tqdm=False)
    assert all(sample.finish_reason == "length" for output in outputs for sample in output.outputs)
    rollout = SamplingParams(n=8, top_p=0.9, logprobs=20, repetition_penalty=1.1, max_tokens=64)
    llm.generate(prompts(32, 256), rollout, use_tqdm=False)
    in_python = SamplingParams(n=8, max_tokens=3, logits_processors=[lambda _, logits: logits])
    llm.generate(prompts(32, 256), in_python, use_tqdm=False)
    for width in (8, 64):
        llm.beam_search(prompts(256 // width, 256), BeamSearchParams(width, max_tokens=40))


def report(llm: LLM, long_prompts: int = 16) -> bool:
    pynvml.nvmlInit()
    peak = idle = held()
    with ThreadPoolExecutor(1) as pool:
        work = pool.submit(strain, llm, long_prompts)
        while wait([work], timeout=0.005).not_done:
            peak = max(peak, held())
        work.result()
    print(llm.memory_plan)
    print(f"By the driver: {idle / 2**30:.2f} GiB at the start, {peak / 2**30:.2f} GiB at the peak")
    return peak <= llm.memory_plan.total


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    sources = parser.add_mutually_exclusive_group()
    sources.add_argument("--shape", choices=SHAPES, default="7b")
    sources.add_argument("--model", help="any model, of which only the config is read")
    options.add_engine_options(parser)
    args = parser.parse_args()

    given = dict(gpu_memory_utilization=0.4) | options.engine_options(args)
    if args.model:
        llm = LLM(args.model, load_format="dummy", skip_tokenizer_init=True, **given)
    else:
        llm = random_llm(args.shape, **given)
    if not report(llm):
        sys.exit("The plan was passed.")


if __name__ == "__main__":
    main()
