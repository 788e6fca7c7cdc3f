"""When a sample or a beam ends."""

from __future__ import annotations

from collections.abc import Set
from typing import NamedTuple, Protocol, Self

from jaxserve.sampling_params import SamplingParams


class Text(Protocol):
    """The incremental decoding of one sequence. `push` returns a stop string that it completes."""

    def push(self, token: int, may_stop: bool) -> str | None: ...
    def copy(self) -> Self: ...


class Ending(NamedTuple):
    finish_reason: str
    stop_reason: int | str | None = None


class StopRule:
    def __init__(self, params: SamplingParams, stop_ids: Set[int], max_tokens: int) -> None:
        self.stop_ids = stop_ids
        self.has_strings = bool(params.stop)
        self.max_tokens = max_tokens
        self._min_tokens = params.min_tokens
        self._named_ids = params.stop_token_ids or ()

    def ending(self, token: int, count: int, text: Text | None) -> Ending | None:
        """Why a sequence ends with `token` as its `count`th, if it does.

        With stop strings, this also feeds the token to `text`.
        """
        if token in self.stop_ids:
            return Ending("stop", token if token in self._named_ids else None)
        if self.has_strings and text:
            match = text.push(token, count >= self._min_tokens)
            if match:
                return Ending("stop", match)
        return Ending("length") if count >= self.max_tokens else None
