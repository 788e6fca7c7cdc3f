"""Follows a sample's reasoning token by token, to bound it and to make a grammar wait for it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

from jaxserve.text.codec import Codec
from jaxserve.text.reasoning import Markers, Phase

_MAX_LINE_BREAKS = 2  # between the reasoning and a structured answer


class ThinkingRule(NamedTuple):
    """What the samples of a request share. A marker may take one token or several."""

    codec: Codec
    markers: Markers
    budget: float
    openings: dict[bytes, list[int]]  # from the first bytes of the start marker to its other tokens
    end_ids: list[int]
    line_breaks: list[int]

    @classmethod
    def build(cls, codec: Codec, markers: Markers, budget: int) -> ThinkingRule:
        """A negative budget is no bound."""
        start_ids = codec.encode_mid_text(markers.start)
        pieces = [codec.token_bytes()[token] for token in start_ids]
        breaks = [codec.encode_mid_text("\n" * count) for count in (1, _MAX_LINE_BREAKS)]
        return cls(
            codec,
            markers,
            math.inf if budget < 0 else budget,
            {b"".join(pieces[:count]): start_ids[count:] for count in range(len(start_ids))},
            codec.encode_mid_text(markers.end),
            [ids[0] for ids in breaks if len(ids) == 1],
        )


@dataclass
class Thinking:
    """It sees the bytes that the `ReasoningReader` sees, so both find the same answer."""

    rule: ThinkingRule
    phase: Phase
    forced: tuple[int, ...] = ()  # the tokens that must come next
    _recent: bytes = b""  # enough to find a marker that spans tokens
    _reasoning_tokens: int = 0
    _line_breaks: int = 0  # since the end marker

    def __post_init__(self) -> None:
        if self.phase is Phase.INSIDE:
            self._check_budget()

    @property
    def extra_tokens(self) -> list[int]:
        """What may come next besides the start of the answer."""
        if self.phase is Phase.BEFORE:
            return self.rule.openings.get(self._recent, [])[:1]
        if self.phase is Phase.JUST_AFTER and self._line_breaks < _MAX_LINE_BREAKS:
            return self.rule.line_breaks
        return []

    def force_start(self) -> None:
        """The tokens so far can only be part of the start marker, so its rest must follow."""
        self.forced = tuple(self.rule.openings.get(self._recent, ()))

    def accept(self, token: int) -> bytes | None:
        """Returns the bytes of the token that belong to the answer, or None if all of it may."""
        data = self.rule.codec.token_bytes()[token]
        self.forced = self.forced[1:]
        if self.phase is Phase.BEFORE:
            return self._accept_before(data)
        if self.phase is Phase.INSIDE:
            return self._accept_inside(data)
        if token in self.extra_tokens:
            self._line_breaks += len(data)
            return b""
        self.phase = Phase.AFTER
        return None

    def _accept_before(self, data: bytes) -> bytes | None:
        start = self.rule.markers.start.encode()
        self._recent = (self._recent + data).lstrip()
        if self._recent.startswith(start):
            self.phase = Phase.INSIDE
            self._recent = b""
            self._check_budget()
            return b""
        if not start.startswith(self._recent):
            self.phase = Phase.AFTER
        return None

    def _accept_inside(self, data: bytes) -> bytes:
        before, end, after = (self._recent + data).partition(self.rule.markers.end.encode())
        if not end:
            self._recent = before[-len(self.rule.markers.end) :]
            self._reasoning_tokens += 1
            self._check_budget()
            return b""
        answer = after.lstrip(b"\n")
        self.phase = Phase.AFTER if answer else Phase.JUST_AFTER
        self.forced = ()
        self._line_breaks = len(after)
        return answer

    def _check_budget(self) -> None:
        if self._reasoning_tokens >= self.rule.budget and not self.forced:
            self.forced = tuple(self.rule.end_ids)
