"""What a request gives back."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, overload

import numpy as np


@dataclass
class Logprob:
    logprob: float
    rank: int | None = None
    decoded_token: str | None = None


def table_width(top: int) -> int:
    """Columns of a logprob table, which has one int32 row per position.

    A row is the token's (logprob, rank), then the (logprob, id) of each of the `top` likeliest
    tokens, best first. Logprobs are stored as their float32 bits. Cutting columns off a table
    gives the table of a smaller `top`.
    """
    return 2 + 2 * top


class Logprobs(Sequence[dict[int, Logprob] | None]):
    """Per position, a dict from token id to `Logprob`, built only when it is read.

    The token at the position comes first in its dict. A position without a score, such as the
    first of a prompt, reads as `None`. `values` and `ranks` give whole columns without any dicts.
    """

    def __init__(
        self,
        token_ids: Sequence[int] | np.ndarray,
        table: np.ndarray,  # [positions, table_width(top)]; rank 0 marks a position with no score
        decode: Callable[[int], str] | None = None,
    ) -> None:
        self._token_ids = token_ids
        self._table = table
        self._decode = decode

    @property
    def values(self) -> np.ndarray:
        """The logprob of the token at each position; NaN where there is none."""
        return np.where(self.ranks > 0, self._table[:, 0].view(np.float32), np.float32("nan"))

    @property
    def ranks(self) -> np.ndarray:
        """The rank of the token at each position, from 1; 0 where there is none."""
        return self._table[:, 1]

    def __len__(self) -> int:
        return len(self._table)

    @overload
    def __getitem__(self, index: int) -> dict[int, Logprob] | None: ...
    @overload
    def __getitem__(self, index: slice) -> Logprobs: ...
    def __getitem__(self, index: int | slice) -> dict[int, Logprob] | Logprobs | None:
        if isinstance(index, slice):
            return Logprobs(self._token_ids[index], self._table[index], self._decode)
        row = self._table[index]
        logprob, *top_logprobs = row[::2].view(np.float32).tolist()
        rank, *top_ids = row[1::2].tolist()
        if rank == 0:
            return None
        token = int(self._token_ids[index])
        entry = {token: self._logprob(token, logprob, rank)}
        for other_rank, (other, value) in enumerate(zip(top_ids, top_logprobs, strict=True), 1):
            if other != token and value > -np.inf:
                entry[other] = self._logprob(other, value, other_rank)
        return entry

    def _logprob(self, token: int, value: float, rank: int) -> Logprob:
        return Logprob(value, rank, self._decode(token) if self._decode else None)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __repr__(self) -> str:
        return repr(list(self))

    def __reduce__(self) -> tuple[Any, ...]:
        # Trainers pickle outputs between ranks: send the strings in use, never the tokenizer.
        decode = None
        if self._decode:
            used = {*map(int, self._token_ids), *self._table[:, 3::2].ravel().tolist()}
            decode = {token: self._decode(token) for token in used}.__getitem__
        return Logprobs, (self._token_ids, self._table, decode)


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


@dataclass
class BeamSearchSequence:
    """One beam. `tokens` includes the prompt; `text` and `cum_logprob` cover what follows it."""

    tokens: list[int]
    text: str
    cum_logprob: float
    finish_reason: str
    stop_reason: int | str | None = None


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


@dataclass
class Stats:
    """The first five fields describe this moment; the rest count up from start-up."""

    requests: int
    running: int
    waiting: int
    pages_in_use: int
    pages_total: int
    preemptions: int
    compilations: int
    prompt_tokens_computed: int
    prompt_tokens_cached: int
    generated_tokens: int
    steps: int


@dataclass
class Histogram:
    """Durations in seconds. `counts[i]` are above `BOUNDS[i - 1]` and at most `BOUNDS[i]`."""

    BOUNDS: ClassVar[tuple[float, ...]] = (
        0.002, 0.005, 0.01, 0.015, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300,
    )  # fmt: skip

    counts: list[int] = field(default_factory=lambda: [0] * (len(Histogram.BOUNDS) + 1))
    sum: float = 0.0

    def add(self, seconds: float, count: int = 1) -> None:
        self.counts[bisect.bisect_left(self.BOUNDS, seconds)] += count
        self.sum += seconds * count

    def copy(self) -> Histogram:
        return Histogram(list(self.counts), self.sum)


@dataclass
class Metrics:
    """An `AsyncLLM` as of its latest step. The histograms leave out beam searches."""

    stats: Stats
    time_to_first_token: Histogram
    inter_token_latency: Histogram
