"""Qwen's and Hermes' form: `<tool_call>{"name": ..., "arguments": {...}}</tool_call>`.

It also serves the models whose template knows nothing of tools.
"""

from __future__ import annotations

import re
from collections.abc import Callable

from jaxserve.text.template import EXAMPLE_FUNCTION
from jaxserve.text.tools.calls import Call, Functions, MarkedForm, as_call, leading_json
from jaxserve.text.tools.schemas import call_schema, json_rule

OPEN = "<tool_call>"
CLOSE = "</tool_call>"


class HermesForm(MarkedForm):
    SIGN = re.compile(rf"{OPEN}\s*\{{[^<]*{EXAMPLE_FUNCTION}")
    MARKERS = (OPEN, CLOSE)

    def leading_calls(self, text: str, last: bool) -> tuple[list[Call], str] | None:
        if CLOSE not in text and not last:
            return None
        # Parsed before the tag is sought, since the tag may also stand inside a string.
        value, rest = leading_json(text) or (None, "")
        call = as_call(value)
        rest = rest.lstrip()
        closed = rest.startswith(CLOSE) or (last and CLOSE.startswith(rest))
        return ([call], rest[len(CLOSE) :]) if call and closed else None

    @classmethod
    def grammar(cls, functions: Functions, several: bool, marker: Callable[[str], str]) -> str:
        more = f'("\\n" {marker(OPEN)} after_marker)*' if several else '""'
        return (
            f"calls: {marker(OPEN)} after_marker more\n"
            f'after_marker: "\\n" call "\\n" {marker(CLOSE)}\n'
            f"more: {more}\n"
            f"call: {json_rule(call_schema(functions))}\n"
            f"{cls.free_rules(marker)}"
        )


def describe(tools: list[str]) -> str:
    """Tells a model of the tools, each given as JSON."""
    listed = "\n".join(tools)
    example = write_call('{"name": <the function\'s name>, "arguments": <a JSON object>}')
    return (
        f"You can call these functions:\n<tools>\n{listed}\n</tools>\n"
        f"Write each call like this:\n{example}"
    )


def write_call(call: str) -> str:
    return f"{OPEN}\n{call}\n{CLOSE}"


def write_result(result: str) -> str:
    return f"<tool_response>\n{result}\n</tool_response>"
