"""Percentiles of the waits that the readers of streams see."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

PERCENTILES = (50, 90, 99)
_SUFFIX = "_ms"


def percentiles(waits: Mapping[str, Sequence[float]]) -> dict[str, dict[str, float]]:
    """From seconds by name, figures such as {"first_token_ms": {"p50": 35.6, ...}}."""
    return {
        name + _SUFFIX: {
            f"p{p}": round(1000 * float(np.percentile(seconds, p)), 2)
            for p in PERCENTILES
            if len(seconds)
        }
        for name, seconds in waits.items()
    }


def describe(figures: Mapping[str, Any]) -> list[str]:
    """A line for each wait among the figures."""
    lines = []
    for name, by_percentile in figures.items():
        if name.endswith(_SUFFIX):
            title = name.removesuffix(_SUFFIX).replace("_", " ") + ", ms"
            cells = [f"{label} {value:,.1f}" for label, value in by_percentile.items()]
            lines.append(f"{title:<22} {'   '.join(cells)}")
    return lines
