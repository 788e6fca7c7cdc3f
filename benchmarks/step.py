"""Times a step of decoding against its floor in bfloat16, by sequences and by context.

python benchmarks/step.py [--shape 7b] [--gpu-memory-utilization 0.4] [--kv-cache-dtype fp8]
                          [--least-context 32000]
"""

from __future__ import annotations

import argparse
import statistics
import time

import numpy as np
from shapes import SHAPES, Costs, random_llm

from jaxserve import LLM, SamplingParams

STEPS = 40
# (prompts, samples of each, context)
CASES = [
    *((prompts, 1, 512) for prompts in (1, 2, 8, 16, 32, 64, 128, 192, 256)),
    *((1, 1, context) for context in (1024, 4096, 16384, 32000)),
    (4, 1, 32000),
    (32, 8, 1024),
    (32, 8, 4096),
]


def time_steps(llm: LLM, prompts: int, n: int, context: int) -> tuple[float, float]:
    """Median seconds a token, and the host's work in that, sampling as GRPO does."""
    engine = llm._engine
    params = SamplingParams(n=n, top_k=50, top_p=0.9, logprobs=0, max_tokens=None, ignore_eos=True)
    ids = np.random.default_rng().integers(1000, size=(prompts, context))
    requests = engine.prepare([{"prompt_token_ids": row} for row in ids], [params] * prompts)
    engine.add(requests)
    while not all(seq.output for seq in requests[-1].sequences):
        engine.step()
    steps, host = [], []
    for _ in range(STEPS):
        start = time.perf_counter()
        engine.step()
        steps.append(time.perf_counter() - start)
    # With the device idle there is nothing to wait for, so what remains is the host's own time.
    for _ in range(STEPS // 4):
        engine.in_flight[1].wait()
        start = time.perf_counter()
        engine.step()
        host.append(time.perf_counter() - start)
    for request in requests:
        engine.abort(request)
    engine.drain()
    return statistics.median(steps), statistics.median(host)


def report(llm: LLM, shape: str, least_context: int = 0) -> None:
    costs, plan = Costs(shape), llm.memory_plan
    print("prompts  samples  context  token ms  floor ms   host ms")
    for prompts, n, context in CASES:
        if context < least_context:
            continue
        if prompts * (context + n * 1.5 * STEPS) > plan.pages * plan.page_size:
            print(f"{prompts:>7}  {n:>7}  {context:>7}   too large for the KV pages")
            continue
        step, host = time_steps(llm, prompts, n, context)
        floor = costs.decode(prompts * n, prompts * (context + n * STEPS / 2))
        times = "".join(f"{seconds * 1e3:10.2f}" for seconds in (step, floor, host))
        print(f"{prompts:>7}  {n:>7}  {context:>7}{times}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="7b")
    parser.add_argument("--gpu-memory-utilization", type=float, default=0.4)
    parser.add_argument("--kv-cache-dtype", choices=["auto", "fp8"], default="auto")
    parser.add_argument("--least-context", type=int, default=0)
    options = vars(parser.parse_args())
    least_context = options.pop("least_context")
    report(random_llm(**options), options["shape"], least_context)
