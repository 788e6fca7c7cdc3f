"""What callers get back from requests. The types of logprobs and statistics are public here too."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from jaxserve.logprobs import Entry, Logprob, Logprobs, table_width
from jaxserve.lora.request import LoRARequest
from jaxserve.stats import Histogram, Metrics, Stats

__all__ = [
    "BeamSearchOutput",
    "BeamSearchSequence",
    "CompletionOutput",
    "ContinuationScore",
    "Histogram",
    "Logprob",
    "Logprobs",
    "Metrics",
    "RequestMetrics",
    "RequestOutput",
    "SamplingMask",
    "Stats",
    "WeightVersionSpan",
    "table_width",
]


class WeightVersionSpan(NamedTuple):
    """The weights of this version drew `token_ids[start:end]` of a sample."""

    version: int
    start: int
    end: int


@dataclass(slots=True)
class RequestMetrics:
    """When things happened to a request. A `_ts` is by `time.monotonic`, and 0 until it happens.

    All outputs of a request share one of these. Its tokens are counted as each sample ends.
    """

    arrival_time: float = 0.0  # by `time.time`
    queued_ts: float = 0.0
    scheduled_ts: float = 0.0
    first_token_ts: float = 0.0
    finished_ts: float = 0.0
    num_generation_tokens: int = 0
    num_preemptions: int = 0

    @property
    def last_token_ts(self) -> float:
        return self.finished_ts if self.first_token_ts else 0.0

    @property
    def first_token_latency(self) -> float:
        return self.first_token_ts - self.queued_ts if self.first_token_ts else 0.0


@dataclass
class SamplingMask:
    """For each token of a sample, the ids that it was drawn from, in ascending order."""

    token_ids: list[list[int]]


@dataclass
class CompletionOutput:
    """One sample. `finish_reason` is "stop", "length", "abort", "error", or None while running.

    `stop_reason` is the stop string or stop token id that ended it, or the text of the error.
    """

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: Logprobs | None
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    weight_versions: list[WeightVersionSpan] | None = field(default=None, compare=False)  # at end
    sampling_mask: SamplingMask | None = None  # with `return_sampling_mask`, unless greedy
    # With `enable_return_routed_experts`, at the end: int16 [prompt + generated - 1, layers, top_k]
    routed_experts: np.ndarray | None = field(default=None, compare=False)

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: Logprobs | None
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int = 0
    weight_version: int = 0
    logprobs_mode: str = "raw_logprobs"
    metrics: RequestMetrics | None = field(default=None, compare=False)
    lora_request: LoRARequest | None = None


@dataclass
class BeamSearchSequence:
    """One beam. `tokens` includes the prompt; the other fields cover what follows it."""

    tokens: list[int]
    text: str
    cum_logprob: float
    finish_reason: str
    stop_reason: int | str | None = None
    logprobs: Sequence[Entry] = field(default=(), compare=False)


@dataclass
class BeamSearchOutput:
    """The beams of one prompt, best first."""

    sequences: list[BeamSearchSequence]
    prompt_token_ids: list[int]
    num_cached_tokens: int = 0
    weight_version: int = 0


@dataclass
class ContinuationScore:
    """How likely a continuation is after its context."""

    token_ids: list[int]
    logprobs: list[float]
    is_greedy: bool

    @property
    def logprob(self) -> float:
        return sum(self.logprobs)
