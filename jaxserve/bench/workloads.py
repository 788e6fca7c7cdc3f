"""Workloads of rollouts and evaluation, on random token ids, for any model."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxserve.inputs import PromptType
from jaxserve.llm import LLM
from jaxserve.sampling_params import BeamSearchParams, SamplingParams, StructuredOutputsParams

GRPO: dict[str, Any] = dict(top_p=0.9, top_k=50, logprobs=0, detokenize=False)
_SCORE = SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=1, detokenize=False)
_SCHEMA = {
    "type": "object",
    "properties": {"reasoning": {"type": "string"}, "answer": {"type": "integer"}},
    "required": ["reasoning", "answer"],
    "additionalProperties": False,
}


class Outcome(NamedTuple):
    tokens: int  # that the pass is credited with
    waits: Mapping[str, Sequence[float]] = {}  # in seconds, by name


class Workload(NamedTuple):
    run: Callable[[Run], Outcome]
    longest: int  # tokens in its longest sequence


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
        if self.reserved:
            ids[np.isin(ids, self.reserved)] = 0
        return ids.tolist()

    def prompts(self, count: int, tokens: int) -> list[PromptType]:
        return [{"prompt_token_ids": self.ids(tokens)} for _ in range(count)]

    def exactly(self, tokens: int, **options: Any) -> SamplingParams:
        """Params that draw this many tokens, whatever the model says."""
        return SamplingParams(max_tokens=self.length(tokens), ignore_eos=True, **options)

    def generated(self, prompts: list[PromptType], params: Any) -> Outcome:
        """Runs the prompts, and counts the new tokens."""
        outputs = self.llm.generate(prompts, params, use_tqdm=False)
        return Outcome(sum(len(each.token_ids) for output in outputs for each in output.outputs))

    def read(self, prompts: list[PromptType], params: SamplingParams) -> Outcome:
        """Runs the prompts, and counts their own tokens."""
        outputs = self.llm.generate(prompts, params, use_tqdm=False)
        return Outcome(sum(len(output.prompt_token_ids) for output in outputs))


def mixed_lengths(count: int = 256) -> list[tuple[int, int]]:
    """Input and output lengths of the throughput workload, the same in every pass."""
    inputs, outputs = np.random.default_rng(0).integers(100, 1025, (2, count)).tolist()
    return list(zip(inputs, outputs, strict=True))


def latency(run: Run) -> Outcome:
    return run.generated(run.prompts(1, 128), run.exactly(512, temperature=0))


def throughput(run: Run) -> Outcome:
    lengths = mixed_lengths()
    prompts = [run.prompts(1, tokens)[0] for tokens, _ in lengths]
    return run.generated(prompts, [run.exactly(tokens, temperature=0.6) for _, tokens in lengths])


def rollout(run: Run) -> Outcome:
    return run.generated(run.prompts(32, 1024), run.exactly(512, n=8, **GRPO))


def rollout_bad_words(run: Run) -> Outcome:
    params = run.exactly(512, bad_words=["alpha", "beta", "gamma", "delta", "omega"], n=8, **GRPO)
    return run.generated(run.prompts(32, 1024), params)


def rollout_long(run: Run) -> Outcome:
    return run.generated(run.prompts(32, 4096), run.exactly(512, n=8, **GRPO))


def prefill(run: Run) -> Outcome:
    return run.read(run.prompts(64, 2048), SamplingParams(temperature=0, max_tokens=1))


def score(run: Run) -> Outcome:
    return run.read(run.prompts(128, 1024), _SCORE)


def choices(run: Run) -> Outcome:
    contexts = [run.ids(700) for _ in range(64)]
    prompts: list[PromptType] = [
        {"prompt_token_ids": [*context, ending]} for context in contexts for ending in range(4)
    ]
    return run.read(prompts, _SCORE)


def beam(run: Run) -> Outcome:
    params = BeamSearchParams(beam_width=4, max_tokens=run.length(128), ignore_eos=True)
    outputs = run.llm.beam_search(run.prompts(32, 256), params)
    tokens = 0
    for output in outputs:
        tokens += sum(len(each.tokens) - len(output.prompt_token_ids) for each in output.sequences)
    return Outcome(tokens)


def tail(run: Run) -> Outcome:
    """A rollout as trainers send it: each prompt 8 times, with a few answers that run very long."""
    prompts = [prompt for prompt in run.prompts(48, 256) for _ in range(8)]
    spread = np.random.default_rng(0).lognormal(np.log(450), 0.85, len(prompts))
    lengths = np.clip(spread, 32, 4096).astype(int).tolist()
    return run.generated(prompts, [run.exactly(length, **GRPO) for length in lengths])


def mixed(run: Run) -> Outcome:
    """`rollout` with its text, where each request adds one of several options."""
    first_allowed = min(300, run.vocab_size // 2)
    additions: list[dict[str, Any]] = [
        {"top_k": 100},
        {"stop": ["</answer>", "\n\nQuestion:"]},
        {"logprobs": 5},
        {"bad_words": ["as an artificial intelligence"]},
        {"top_k": 0, "top_p": 0.95},
        {"allowed_token_ids": list(range(first_allowed, run.vocab_size)[:1000])},
        {"repetition_penalty": 1.05},
        {},
    ]
    common = GRPO | {"n": 8, "detokenize": True}
    params = [run.exactly(512, **common | addition) for addition in additions] * 4
    return run.generated(run.prompts(len(params), 1024), params)


def schema(run: Run) -> Outcome:
    """A grammar must be free to end, so an answer may be shorter than its limit."""
    form = StructuredOutputsParams(json=_SCHEMA)
    params = SamplingParams(max_tokens=run.length(256), structured_outputs=form)
    return run.generated(run.prompts(256, 256), params)


WORKLOADS = {
    "latency": Workload(latency, longest=640),
    "throughput": Workload(throughput, longest=2048),
    "rollout": Workload(rollout, longest=1536),
    "rollout_bad_words": Workload(rollout_bad_words, longest=1536),
    "rollout_long": Workload(rollout_long, longest=4608),
    "prefill": Workload(prefill, longest=2048),
    "score": Workload(score, longest=1024),
    "choices": Workload(choices, longest=701),
    "beam": Workload(beam, longest=384),
    "tail": Workload(tail, longest=4352),
    "mixed": Workload(mixed, longest=1536),
    "schema": Workload(schema, longest=512),
}
