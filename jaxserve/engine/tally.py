"""Adds up the requests that have ended, for `AsyncLLM.metrics`."""

from __future__ import annotations

from jaxserve.core.request import Request
from jaxserve.stats import CountHistogram, Histogram

_SECONDS = ("latency", "queue", "prefill", "decode", "inference", "per_token")
_COUNTS = ("prompt_tokens", "generated_tokens", "longest_sample", "n", "max_tokens")


class Tally:
    """Its keys never change, so another thread may copy it at any time."""

    def __init__(self) -> None:
        self.finish_reasons = dict.fromkeys(("stop", "length", "abort", "error"), 0)
        self.histograms = {name: Histogram() for name in _SECONDS}
        self.histograms |= {name: CountHistogram() for name in _COUNTS}

    def add(self, request: Request, arrival: float) -> None:
        for seq in request.sequences:
            assert seq.finish_reason
            self.finish_reasons[seq.finish_reason] += 1

        lengths = [len(seq.output) for seq in request.sequences]
        longest = max(lengths)
        times = request.metrics
        values = {
            "latency": times.finished_ts - arrival,
            "prompt_tokens": request.prompt.length,
            "generated_tokens": sum(lengths),
            "longest_sample": longest,
            "n": len(lengths),
            "max_tokens": request.max_tokens,
        }
        if times.scheduled_ts:
            values["queue"] = times.scheduled_ts - times.queued_ts
            values["inference"] = times.finished_ts - times.scheduled_ts
        if times.first_token_ts:
            values["prefill"] = times.first_token_ts - times.scheduled_ts
            values["decode"] = times.finished_ts - times.first_token_ts
            if longest > 1:
                values["per_token"] = values["decode"] / (longest - 1)
        for name, value in values.items():
            self.histograms[name].add(value)
