"""Reasoning: the text between two markers with which a reply may open."""

from __future__ import annotations

import enum
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxserve.text.codec import Codec
from jaxserve.text.template import Template
from jaxserve.text.tools.calls import unfinished_marker


class Markers(NamedTuple):
    start: str
    end: str


THINK = Markers("<think>", "</think>")
# By vLLM's names for its parsers.
MARKERS = {"qwen3": THINK, "deepseek_r1": THINK, "mistral": Markers("[THINK]", "[/THINK]")}


class Phase(enum.Enum):
    BEFORE = enum.auto()  # the reply may yet open with the start marker
    INSIDE = enum.auto()
    JUST_AFTER = enum.auto()  # only line breaks have followed the end marker
    AFTER = enum.auto()


def find_markers(parser: str, codec: Codec, template: Template | None) -> Markers | None:
    """Those of the named parser. "auto" takes any that the tokenizer has or the template writes."""
    if parser != "auto":
        return MARKERS.get(parser)
    for markers in MARKERS.values():
        if codec.pipeline.token_to_id(markers.end) is not None:
            return markers
        if template and markers.start in template.example_reasoning:
            return markers
    return None


def phase_after(prompt: Sequence[int] | np.ndarray, markers: Markers, codec: Codec) -> Phase:
    """Where a reply starts: templates may open the reasoning, or close it to turn it off."""
    # Only the last turn counts, since a user may write about the markers. Added tokens part turns.
    boundaries = codec.added_ids - {codec.pipeline.token_to_id(marker) for marker in markers}
    found = np.flatnonzero(np.isin(prompt, list(boundaries)))
    first = found[-1] + 1 if len(found) else max(len(prompt) - 64, 0)
    turn = codec.decode(prompt[first:], skip_special_tokens=False)
    if turn.rstrip().endswith(markers.start):
        return Phase.INSIDE
    if turn.rstrip().endswith(markers.end):
        return Phase.AFTER
    # A turn that is being continued: the name of its role, if any, and then the marker.
    if len(found) and re.match(rf"\w*\s*{re.escape(markers.start)}", turn):
        return Phase.AFTER if markers.end in turn else Phase.INSIDE
    return Phase.BEFORE


class ReasoningReader:
    """Splits a reply into reasoning and answer, alike however its text is cut into chunks.

    The line breaks next to a marker belong to neither, since templates write their own.
    """

    def __init__(self, markers: Markers, phase: Phase) -> None:
        self._markers = markers
        self._phase = phase
        self._held = ""
        self._has_reasoning = False

    def feed(self, text: str, last: bool) -> tuple[str, str]:
        """The reasoning and the answer that are now certain."""
        self._held += text
        reasoning = ""
        if self._phase is Phase.BEFORE:
            self._read_start(last)
        if self._phase is Phase.INSIDE:
            reasoning = self._read_reasoning(last)
        if self._phase is Phase.JUST_AFTER:
            self._held = self._held.lstrip("\n")
            if self._held:
                self._phase = Phase.AFTER
        if self._phase is not Phase.AFTER:
            return reasoning, ""
        answer = self._held
        self._held = ""
        return reasoning, answer

    def _read_start(self, last: bool) -> None:
        start = self._markers.start
        opening = self._held.lstrip()
        if opening.startswith(start):
            self._held = opening.removeprefix(start)
            self._phase = Phase.INSIDE
        elif last or not start.startswith(opening):
            self._phase = Phase.AFTER

    def _read_reasoning(self, last: bool) -> str:
        if not self._has_reasoning:
            self._held = self._held.lstrip("\n")
        before, end, after = self._held.partition(self._markers.end)
        if not (end or last):
            before = before.removesuffix(unfinished_marker(before, self._markers.end))
        reasoning = before.rstrip("\n")
        if end:
            self._held = after
            self._phase = Phase.JUST_AFTER
        else:
            self._held = self._held[len(reasoning) :]
        self._has_reasoning |= bool(reasoning)
        return reasoning
