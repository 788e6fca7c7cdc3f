"""The figures of a workload: its throughput, and percentiles of its streams' waits."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxserve.bench.workloads import Outcome

PERCENTILES = (50, 90, 99)
_SUFFIX = "_ms"


def of_fastest(outcomes: Sequence[Outcome], seconds: Sequence[float]) -> dict[str, Any]:
    """Takes each pass's outcome and time. All the times are listed; the rest is the fastest's."""
    best = max(range(len(outcomes)), key=lambda index: outcomes[index].tokens / seconds[index])
    return {
        "tokens": outcomes[best].tokens,
        "seconds": [round(elapsed, 4) for elapsed in seconds],
        "best_per_s": round(outcomes[best].tokens / seconds[best]),
        **_percentiles(outcomes[best].waits),
    }


def _percentiles(waits: Mapping[str, Sequence[float]]) -> dict[str, dict[str, float]]:
    """From seconds by name, figures such as {"first_token_ms": {"p50": 35.6, ...}}."""
    return {
        name + _SUFFIX: {
            f"p{p}": round(1000 * float(np.percentile(seconds, p)), 2)
            for p in PERCENTILES
            if len(seconds)
        }
        for name, seconds in waits.items()
    }


def describe_throughput(figures: Mapping[str, Any]) -> str:
    work = f"{figures['tokens']:,} in {min(figures['seconds']):.2f} s"
    return f"{figures['best_per_s']:>9,} tokens/s  ({work})"


def describe_waits(figures: Mapping[str, Any]) -> list[str]:
    """A line for each wait among the figures."""
    lines = []
    for name, by_percentile in figures.items():
        if name.endswith(_SUFFIX):
            title = name.removesuffix(_SUFFIX).replace("_", " ") + ", ms"
            cells = [f"{label} {value:,.1f}" for label, value in by_percentile.items()]
            lines.append(f"{title:<22} {'   '.join(cells)}")
    return lines
