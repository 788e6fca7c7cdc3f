"""Compares jaxserve with transformers' `generate` on this machine, GPU or CPU. It needs torch.

python benchmarks/versus_transformers.py [MODEL] [--tokens 32]

Both run in the same dtype, each once to warm up and then twice, of which the best counts.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from jaxserve import LLM, SamplingParams


def best_seconds(run: Callable[[np.ndarray], object], prompts: int, length: int) -> float:
    times = []
    for _ in range(3):
        ids = np.random.default_rng().integers(20, 300, size=(prompts, length))
        start = time.perf_counter()
        run(ids)
        times.append(time.perf_counter() - start)
    return min(times[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=32, help="generated for each sample")
    args = parser.parse_args()

    llm = LLM(args.model, max_model_len=128 + args.tokens, gpu_memory_utilization=0.45)
    on_gpu = llm.memory_plan.ceiling is not None
    device, dtype = ("cuda", torch.bfloat16) if on_gpu else ("cpu", torch.float32)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype).to(device)

    def ours(ids: np.ndarray, **options: object) -> None:
        params = SamplingParams(**{"max_tokens": args.tokens, "ignore_eos": True} | options)
        llm.generate([{"prompt_token_ids": row} for row in ids], params, use_tqdm=False)

    def theirs(ids: np.ndarray, **options: object) -> None:
        batch = torch.tensor(ids, device=device)
        lengths = {"min_new_tokens": args.tokens, "max_new_tokens": args.tokens}
        mask = torch.ones_like(batch)
        model.generate(batch, attention_mask=mask, pad_token_id=0, **lengths, **options).tolist()

    @torch.inference_mode()
    def their_scores(ids: np.ndarray) -> None:
        batch = torch.tensor(ids, device=device)
        logprobs = model(batch).logits[:, :-1].float().log_softmax(-1)
        logprobs.gather(2, batch[:, 1:, None]).tolist()

    grpo = {"top_k": 50, "top_p": 0.9}
    workloads = {
        "one greedy prompt": (
            1,
            lambda ids: ours(ids, temperature=0),
            lambda ids: theirs(ids, do_sample=False),
        ),
        "2 prompts, 8 samples each": (
            2,
            lambda ids: ours(ids, n=8, **grpo),
            lambda ids: theirs(ids, do_sample=True, num_return_sequences=8, **grpo),
        ),
        "scoring 8 prompts": (
            8,
            lambda ids: ours(ids, max_tokens=0, prompt_logprobs=0),
            their_scores,
        ),
    }
    print(f"{args.model} on {device}, prompts of 128 tokens")
    for name, (prompts, *runs) in workloads.items():
        mine, other = (best_seconds(run, prompts, 128) for run in runs)
        print(
            f"{name:<26} jaxserve {mine:6.2f} s  transformers {other:6.2f} s  {other / mine:5.2f}x"
        )


if __name__ == "__main__":
    main()
