"""What callers get back: the outputs of requests, and the engine's statistics."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, overload

import numpy as np

from jaxserve.lora.request import LoRARequest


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


Entry = dict[int, Logprob] | None


class _ListLike(Sequence[Entry]):
    """Compares, prints and adds as the list of its entries would."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __repr__(self) -> str:
        return repr(list(self))

    def __add__(self, other: Sequence[Entry]) -> list[Entry]:
        return [*self, *other]

    def __radd__(self, other: Sequence[Entry]) -> list[Entry]:
        return [*other, *self]


class Logprobs(_ListLike):
    """Per position, a dict from token id to `Logprob`, built only when it is read.

    The token at the position comes first in its dict. A position without a score, such as the
    first of a prompt, reads as `None`. `values` and `ranks` give whole columns without any dicts.
    An entry that has been read is kept, and so is an edit to it. The columns ignore edits.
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
            part = Logprobs(self._token_ids[index], self._table[index], self._decode)
            part._kept = self._kept
            part._positions = self._positions[index]
            return part
        position = self._positions[index]
        if position not in self._kept:
            self._kept[position] = self._entry(index)
        return self._kept[position]

    def __setitem__(self, index: int, entry: Entry) -> None:
        self._kept[self._positions[index]] = entry

    def scan(self) -> Iterator[Entry]:
        """The entries as the engine gave them. None is kept, so a long read takes no memory."""
        return map(self._entry, range(len(self)))

    @cached_property
    def _kept(self) -> dict[int, Entry]:
        """By position. Slices share it, as those of a list share its entries."""
        return {}

    @cached_property
    def _positions(self) -> range:
        return range(len(self))

    def _entry(self, index: int) -> Entry:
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

    def __reduce__(self) -> tuple[Any, ...]:
        # Trainers pickle outputs between ranks: send the strings in use, never the tokenizer.
        decode = None
        if self._decode:
            used = {*map(int, self._token_ids), *self._table[:, 3::2].ravel().tolist()}
            decode = {token: self._decode(token) for token in used}.__getitem__
        kept = {index: self[index] for index, at in enumerate(self._positions) if at in self._kept}
        return Logprobs, (self._token_ids, self._table, decode), {"_kept": kept}


class BeamLogprobs(_ListLike):
    """For each token of a beam, a dict of that token alone. They are built when first read."""

    def __init__(self, build: Callable[[], list[Entry]]) -> None:
        self._build = build

    @cached_property
    def _entries(self) -> list[Entry]:
        return self._build()

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: Any) -> Any:
        return self._entries[index]

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self._entries,)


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
    drafted_tokens: int = 0
    accepted_tokens: int = 0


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
        return type(self)(list(self.counts), self.sum)


class CountHistogram(Histogram):
    """Of tokens or samples, in as many buckets."""

    BOUNDS = (
        1, 2, 5, 10, 20, 50, 100, 200, 500, 1000, 2000, 5000, 10_000, 20_000, 50_000, 100_000,
    )  # fmt: skip


@dataclass
class Metrics:
    """An `AsyncLLM` as of its latest step. The first two histograms leave out beam searches."""

    stats: Stats
    time_to_first_token: Histogram
    inter_token_latency: Histogram
    requests: dict[str, Histogram] = field(default_factory=dict)  # of those that have ended
    finish_reasons: dict[str, int] = field(default_factory=dict)  # of their samples
