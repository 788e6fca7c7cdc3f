"""Prometheus metrics, read from what the engine last published: a scrape never waits."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from jaxserve.async_llm import AsyncLLM
from jaxserve.stats import Histogram

# The field of `Stats`, the metric's name, and its help text.
_GAUGES = [
    ("requests", "requests", "Requests in the engine"),
    ("running", "num_requests_running", "Sequences that are running"),
    ("waiting", "num_requests_waiting", "Sequences that wait for room"),
    ("pages_in_use", "kv_pages_in_use", "KV pages held by running sequences"),
    ("pages_total", "kv_pages", "KV pages in all"),
]
_COUNTERS = [
    ("preemptions", "num_preemptions", "Times that a sequence gave up its pages"),
    ("prompt_tokens_computed", "prompt_tokens_computed", "Prompt tokens run through the model"),
    ("prompt_tokens_cached", "prefix_cache_hits", "Prompt tokens found in the prefix cache"),
    ("generated_tokens", "generation_tokens", "Tokens generated"),
    ("drafted_tokens", "spec_decode_num_draft_tokens", "Drafts checked"),
    ("accepted_tokens", "spec_decode_num_accepted_tokens", "Drafts that were right"),
    ("steps", "steps", "Steps of the engine"),
    ("compilations", "compilations", "Programs compiled"),
]
# The key in `Metrics.requests`, the metric's name, and its help text.
_REQUESTS = [
    ("latency", "e2e_request_latency_seconds", "From arrival to the end"),
    ("queue", "request_queue_time_seconds", "From joining the queue to the first step"),
    ("prefill", "request_prefill_time_seconds", "From the first step to the first token"),
    ("decode", "request_decode_time_seconds", "From the first token to the end"),
    ("inference", "request_inference_time_seconds", "From the first step to the end"),
    ("per_token", "request_time_per_output_token_seconds", "A request's mean between tokens"),
    ("prompt_tokens", "request_prompt_tokens", "Tokens in the prompt"),
    ("generated_tokens", "request_generation_tokens", "Tokens in all samples"),
    ("longest_sample", "request_max_num_generation_tokens", "Tokens in the longest sample"),
    ("n", "request_params_n", "Samples asked for"),
    ("max_tokens", "request_params_max_tokens", "Tokens allowed for a sample"),
]


class EngineMetrics(Collector):
    def __init__(self, llm: AsyncLLM) -> None:
        self.llm = llm

    def collect(self) -> Iterator[Metric]:
        metrics = self.llm.metrics()
        stats = metrics.stats
        for kind, table in ((Gauge, _GAUGES), (Counter, _COUNTERS)):
            for field, name, text in table:
                yield kind(f"jaxserve:{name}", text, getattr(stats, field))
        share = stats.pages_in_use / max(stats.pages_total, 1)
        yield Gauge("jaxserve:kv_cache_usage_perc", "Share of KV pages in use, from 0 to 1", share)
        first = metrics.time_to_first_token
        yield _histogram("time_to_first_token_seconds", "From arrival to the first token", first)
        between = metrics.inter_token_latency
        yield _histogram("inter_token_latency_seconds", "Between a request's tokens", between)

        for key, name, text in _REQUESTS:
            yield _histogram(name, text, metrics.requests[key])
        prompt_tokens = metrics.requests["prompt_tokens"].sum
        yield Counter("jaxserve:prompt_tokens", "Prompt tokens of ended requests", prompt_tokens)
        ended = Counter("jaxserve:request_success", "Samples ended", labels=["finished_reason"])
        for reason, count in metrics.finish_reasons.items():
            ended.add_metric([reason], count)
        yield ended


def _histogram(name: str, text: str, histogram: Histogram) -> Metric:
    bounds = [*(str(float(bound)) for bound in histogram.BOUNDS), "+Inf"]
    buckets = list(zip(bounds, itertools.accumulate(histogram.counts), strict=True))
    return HistogramMetricFamily(f"jaxserve:{name}", text, buckets, histogram.sum)
