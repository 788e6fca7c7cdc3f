"""The meaning of `speculative_config`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jaxserve.checks import is_integer

# Less than the smallest page, so that a run of drafts crosses one page boundary at most.
MAX_DRAFTS = 15
_KEYS = ("method", "num_speculative_tokens", "prompt_lookup_min", "prompt_lookup_max")


@dataclass(frozen=True)
class Speculation:
    drafts: int  # the most for one sequence in one step
    # Drafts are what followed an earlier occurrence of a sequence's last few tokens.
    shortest_match: int
    longest_match: int

    @classmethod
    def read(cls, config: Mapping[str, Any]) -> Speculation:
        given = {key: value for key, value in config.items() if value is not None}
        method = given.get("method")
        if method not in ("ngram", "suffix"):
            raise ValueError(
                f'speculative_config: method must be "ngram" or "suffix", not {method!r}; '
                "drafts come from text, and never from a second model"
            )
        for key in given:
            if key not in _KEYS:
                raise ValueError(f"speculative_config has no {key!r}; it takes {', '.join(_KEYS)}")

        def count(key: str, default: int, low: int, high: int) -> int:
            value = given.get(key, default)
            if not (is_integer(value) and low <= value <= high):
                raise ValueError(
                    f"speculative_config: {key} must be an integer from {low} to {high}, "
                    f"not {value!r}"
                )
            return int(value)

        shortest = count("prompt_lookup_min", 1, 1, 32)
        return cls(
            drafts=count("num_speculative_tokens", 4, 1, MAX_DRAFTS),
            shortest_match=shortest,
            longest_match=count("prompt_lookup_max", max(shortest, 6), shortest, 32),
        )
