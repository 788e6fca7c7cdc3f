"""What an engine reports about itself: counts and histograms."""

from __future__ import annotations

import bisect
from dataclasses import dataclass, field
from typing import ClassVar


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
