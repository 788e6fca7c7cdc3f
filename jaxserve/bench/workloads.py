"""Nine workloads of rollouts and evaluation, on random token ids, for any model."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from jaxserve.inputs import PromptType
from jaxserve.llm import LLM
from jaxserve.sampling_params import BeamSearchParams, SamplingParams

_GRPO: dict[str, Any] = dict(n=8, top_p=0.9, top_k=50, logprobs=0, detokenize=False)
_SCORE = SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=1, detokenize=False)


@dataclass
class Run:
    """One pass. Its prompts are fresh, so it finds none of another pass's pages in the cache."""

    llm: LLM
    rng: np.random.Generator
    vocab_size: int
    shrink: int = 1  # divides all lengths, for warming up and for small machines
    reserved: tuple[int, ...] = ()  # a vision model's placeholders, which text may not hold

    def length(self, tokens: int) -> int:
        return max(1, tokens // self.shrink)

    def ids(self, tokens: int) -> list[int]:
        ids = self.rng.integers(self.vocab_size, size=self.length(tokens))
        return (np.where(np.isin(ids, self.reserved), 0, ids) if self.reserved else ids).tolist()

    def prompts(self, count: int, tokens: int) -> list[PromptType]:
        return [{"prompt_token_ids": self.ids(tokens)} for _ in range(count)]

    def exactly(self, tokens: int, **options: Any) -> SamplingParams:
        return SamplingParams(max_tokens=self.length(tokens), ignore_eos=True, **options)

    def generated(self, prompts: list[PromptType], params: Any) -> int:
        outputs = self.llm.generate(prompts, params, use_tqdm=False)
        return sum(len(sample.token_ids) for output in outputs for sample in output.outputs)

    def read(self, prompts: list[PromptType], params: SamplingParams) -> int:
        outputs = self.llm.generate(prompts, params, use_tqdm=False)
        return sum(len(output.prompt_token_ids) for output in outputs)


def mixed_lengths(count: int = 256) -> list[tuple[int, int]]:
    """Input and output lengths of the throughput workload, the same in every pass."""
    inputs, outputs = np.random.default_rng(0).integers(100, 1025, (2, count)).tolist()
    return list(zip(inputs, outputs, strict=True))


def latency(run: Run) -> int:
    return run.generated(run.prompts(1, 128), run.exactly(512, temperature=0))


def throughput(run: Run) -> int:
    lengths = mixed_lengths()
    prompts = [run.prompts(1, tokens)[0] for tokens, _ in lengths]
    return run.generated(prompts, [run.exactly(tokens, temperature=0.6) for _, tokens in lengths])


def rollout(run: Run) -> int:
    return run.generated(run.prompts(32, 1024), run.exactly(512, **_GRPO))


def rollout_bad_words(run: Run) -> int:
    params = run.exactly(512, bad_words=["alpha", "beta", "gamma", "delta", "omega"], **_GRPO)
    return run.generated(run.prompts(32, 1024), params)


def rollout_long(run: Run) -> int:
    return run.generated(run.prompts(32, 4096), run.exactly(512, **_GRPO))


def prefill(run: Run) -> int:
    return run.read(run.prompts(64, 2048), SamplingParams(temperature=0, max_tokens=1))


def score(run: Run) -> int:
    return run.read(run.prompts(128, 1024), _SCORE)


def choices(run: Run) -> int:
    contexts = [run.ids(700) for _ in range(64)]
    prompts: list[PromptType] = [
        {"prompt_token_ids": [*context, ending]} for context in contexts for ending in range(4)
    ]
    return run.read(prompts, _SCORE)


def beam(run: Run) -> int:
    params = BeamSearchParams(beam_width=4, max_tokens=run.length(128), ignore_eos=True)
    outputs = run.llm.beam_search(run.prompts(32, 256), params)
    return sum(len(s.tokens) - len(out.prompt_token_ids) for out in outputs for s in out.sequences)


# Each returns the tokens that it is credited with, and comes with its longest sequence.
WORKLOADS: dict[str, tuple[Callable[[Run], int], int]] = {
    "latency": (latency, 640),
    "throughput": (throughput, 2048),
    "rollout": (rollout, 1536),
    "rollout_bad_words": (rollout_bad_words, 1536),
    "rollout_long": (rollout_long, 4608),
    "prefill": (prefill, 2048),
    "score": (score, 1024),
    "choices": (choices, 701),
    "beam": (beam, 384),
}
