"""The server's periodic line of throughput."""

from __future__ import annotations

import logging

from jaxserve.stats import Stats

INTERVAL_SECONDS = 10.0

logger = logging.getLogger(__name__)


class ActivityLog:
    """Writes a line for each interval in which the engine had work."""

    def __init__(self, stats: Stats, now: float) -> None:
        self._before = stats
        self._since = now

    def is_due(self, now: float) -> bool:
        return now - self._since >= INTERVAL_SECONDS

    def write(self, stats: Stats, now: float) -> None:
        before = self._before
        seconds = now - self._since
        self._before = stats
        self._since = now
        if stats.steps == before.steps and not stats.requests:
            return
        computed = stats.prompt_tokens_computed - before.prompt_tokens_computed
        cached = stats.prompt_tokens_cached - before.prompt_tokens_cached
        logger.info(
            "Prompts: %.1f tokens/s, %.0f%% from the cache. Generation: %.1f tokens/s. "
            "Running: %d, waiting: %d, preempted: %d. KV pages: %.0f%% in use.",
            (computed + cached) / seconds,
            100 * cached / max(computed + cached, 1),
            (stats.generated_tokens - before.generated_tokens) / seconds,
            stats.running,
            stats.waiting,
            stats.preemptions - before.preemptions,
            100 * stats.pages_in_use / max(stats.pages_total, 1),
        )
