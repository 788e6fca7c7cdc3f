"""Reading tool calls: what their forms have in common.

What a reader finds never depends on where the text was cut, so a stream adds up to the whole reply.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

# From the name of each function to the JSON schema of its arguments.
Functions = Mapping[str, dict[str, Any]]


class Call(NamedTuple):
    """A call or, if it has no name, more of the last call's arguments."""

    name: str | None
    arguments: str


Found = tuple[str, list[Call]]  # content and calls


class Reader:
    """Finds the calls in the answer of one sample."""

    def __init__(self, functions: Functions) -> None:
        self.functions = functions
        self.held = ""

    def feed(self, text: str, last: bool) -> Found:
        raise NotImplementedError


class Form(Reader):
    """A way in which a model writes calls of its own accord."""

    SIGN: ClassVar[re.Pattern[str]]  # found where a template has written a call in this form
    MARKERS: ClassVar[tuple[str, ...]] = ()  # the reader must see these, even as special tokens

    @classmethod
    def grammar(cls, functions: Functions, several: bool, marker: Callable[[str], str]) -> str:
        """Lark rules for `calls`, a reply of calls alone, and `free`, any reply with valid calls.

        `marker` gives the Lark for a marker, which is text or a special token.
        """
        raise NotImplementedError


class MarkedForm(Form):
    """Calls follow the first of `MARKERS`, among text. What is no valid call stays as content."""

    def __init__(self, functions: Functions) -> None:
        super().__init__(functions)
        self._after_call = False

    def leading_calls(self, text: str, last: bool) -> tuple[list[Call], str] | None:
        """The complete calls with which the text after a marker starts, and what follows them."""
        raise NotImplementedError

    def feed(self, text: str, last: bool) -> Found:
        opening = self.MARKERS[0]
        self.held += text
        content = ""
        calls = []
        while True:
            if self._after_call:
                self.held = self.held.lstrip()
                self._after_call = not self.held
            before, marker, rest = self.held.partition(opening)
            found = self.leading_calls(rest, last) if marker else None
            if found:
                calls += found[0]
                content += before.rstrip()
                self.held = found[1]
                self._after_call = True
            elif marker and last:
                # Only now is it certain that this is no call. A good one may follow it.
                content += before + marker
                self.held = rest
            else:
                break
        if last:
            return content + self.held, calls
        if not marker:
            before = before.removesuffix(unfinished_marker(before, opening))
        # White space is held too: next to a call it is layout, not content.
        safe = before.rstrip()
        self.held = self.held[len(safe) :]
        return content + safe, calls

    @classmethod
    def free_rules(cls, marker: Callable[[str], str]) -> str:
        """Lark for `free`: text, and calls from the first marker on.

        The subclass must define the rules `after_marker` and `more`.
        """
        opening = marker(cls.MARKERS[0])
        free = "free: TEXT | lead after_marker more\n"
        if opening.startswith('"'):
            return f"{free}lead[lazy]: TEXT {opening}\nTEXT: /(?s:.*)/\n"
        # The text may not spell a special token with ordinary ones, or the reader would take it.
        spelled = f"/(?s:.*)/ {json.dumps(cls.MARKERS[0])} /(?s:.*)/"
        return f"{free}lead: TEXT? {opening}\nTEXT: /(?s:.*)/ & ~({spelled})\n"


def unfinished_marker(text: str, marker: str) -> str:
    """The longest end of the text that could still grow into the marker."""
    return next(marker[:n] for n in reversed(range(len(marker))) if text.endswith(marker[:n]))


def leading_json(text: str) -> tuple[Any, str] | None:
    """The JSON value with which the text starts, and what follows it."""
    text = text.lstrip()
    try:
        value, end = json.JSONDecoder().raw_decode(text)
    except (ValueError, RecursionError):
        return None
    return value, text[end:]


def as_call(value: Any) -> Call | None:
    """The call that a JSON object stands for. Models mix up the two names for its arguments."""
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        return None
    arguments = value.get("arguments", value.get("parameters", {}))
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    return Call(value["name"], arguments)
