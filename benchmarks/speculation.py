"""What drafts gain on real rollouts, and what checking them costs a step.

python benchmarks/speculation.py rollouts GSM8K.jsonl [--model MODEL] [--questions 16]
python benchmarks/speculation.py step [--shape 7b] [--rows 16]
"""

from __future__ import annotations

import argparse
import json
import statistics
import time
from pathlib import Path
from typing import Any

import numpy as np
from shapes import SHAPES, random_llm

from jaxserve import LLM, SamplingParams

DRAFTS = 4
SETTINGS: dict[str, dict[str, Any]] = {
    "plain": {},
    "drafts": dict(speculative_config={"method": "ngram", "num_speculative_tokens": DRAFTS}),
}
SIZES: dict[str, Any] = dict(max_model_len=2048, max_num_seqs=128, max_num_batched_tokens=1024)
SAMPLING: dict[str, Any] = dict(top_k=50, top_p=0.9, logprobs=0)
CONTEXT = 512
STEPS = 40


def rollouts(args: argparse.Namespace, options: dict[str, Any]) -> float:
    """Seconds a token. In bfloat16 the two settings draw other texts, so lengths differ."""
    lines = args.file.read_text().splitlines()[: args.questions]
    chats = [[{"role": "user", "content": json.loads(line)["question"]}] for line in lines]
    with LLM(args.model, **SIZES, gpu_memory_utilization=args.share, **options) as llm:
        llm.chat(chats, SamplingParams(n=8, max_tokens=2, **SAMPLING), use_tqdm=False)
        before = llm.stats()
        start = time.perf_counter()
        for seed in range(args.rounds):
            llm.reset_prefix_cache()
            params = SamplingParams(n=8, max_tokens=1024, seed=seed, **SAMPLING)
            llm.chat(chats, params, use_tqdm=False)
        seconds = time.perf_counter() - start
        after = llm.stats()
    names = "steps", "generated_tokens", "drafted_tokens", "accepted_tokens"
    counts = {name: getattr(after, name) - getattr(before, name) for name in names}
    print(f"{seconds:.2f} s", counts, flush=True)
    return seconds / counts["generated_tokens"]


def step(args: argparse.Namespace, options: dict[str, Any]) -> float:
    """Median seconds a step. Random weights accept nothing, so the engine is made to draft."""
    with random_llm(args.shape, **SIZES, gpu_memory_utilization=args.share, **options) as llm:
        engine = llm._engine
        params = SamplingParams(max_tokens=None, ignore_eos=True, **SAMPLING)
        prompts = np.random.default_rng(0).integers(1000, size=(args.rows, CONTEXT)).tolist()
        engine.add(engine.prepare(prompts, [params] * args.rows))
        while llm.stats().generated_tokens < STEPS * args.rows:
            timed_step(llm)
        before = llm.stats().drafted_tokens
        seconds = statistics.median(timed_step(llm) for _ in range(STEPS))
        drafts = (llm.stats().drafted_tokens - before) / STEPS / args.rows
    print(f"{seconds * 1e3:.2f} ms a step, with {drafts:.1f} drafts a row", flush=True)
    return seconds


def timed_step(llm: LLM) -> float:
    for seq in llm._engine.scheduler.running:
        seq.acceptance = 1
    start = time.perf_counter()
    llm._engine.step()
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--share", type=float, default=0.4, help="of the card's memory")
    commands = parser.add_subparsers(required=True)
    real = commands.add_parser("rollouts")
    real.add_argument("file", type=Path)
    real.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    real.add_argument("--questions", type=int, default=16)
    real.add_argument("--rounds", type=int, default=3)
    real.set_defaults(measure=rollouts)
    cost = commands.add_parser("step")
    cost.add_argument("--shape", choices=SHAPES, default="7b")
    cost.add_argument("--rows", type=int, default=16)
    cost.set_defaults(measure=step)
    args = parser.parse_args()

    seconds = {}
    for name, options in SETTINGS.items():
        print(name, end=": ", flush=True)
        seconds[name] = args.measure(args, options)
    print(f"With drafts it takes {seconds['drafts'] / seconds['plain']:.2f} times as long.")


if __name__ == "__main__":
    main()
