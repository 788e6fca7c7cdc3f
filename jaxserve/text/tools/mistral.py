"""Mistral's forms: `[TOOL_CALLS]` and then a JSON list of calls, or one `name[ARGS]{...}`."""

from __future__ import annotations

import json
import re
from collections.abc import Callable

from jaxserve.text.tools.calls import Call, Functions, MarkedForm, as_call, leading_json
from jaxserve.text.tools.schemas import call_list_schema, json_rule

OPEN = "[TOOL_CALLS]"
CALL_ID = "[CALL_ID]"
ARGS = "[ARGS]"
_NAME = re.compile(r"\s*([^\s\[\]{}]+)(?:\[CALL_ID\]\w+)?\[ARGS\](?=\s*\{)")


class MistralForm(MarkedForm):
    SIGN = re.compile(re.escape(OPEN))
    MARKERS = (OPEN, CALL_ID, ARGS)

    def leading_calls(self, text: str, last: bool) -> tuple[list[Call], str] | None:
        named = _NAME.match(text)
        found = leading_json(text[named.end() :] if named else text)
        if found is None:
            return None
        value, rest = found
        if named:
            value = [{"name": named[1], "arguments": value}]
        if not isinstance(value, list) or not value:
            return None
        calls = [call for call in map(as_call, value) if call]
        return (calls, rest) if len(calls) == len(value) else None

    @classmethod
    def grammar(cls, functions: Functions, several: bool, marker: Callable[[str], str]) -> str:
        call_id = f"({marker(CALL_ID)} /[a-zA-Z0-9]{{9}}/)?"
        rules = ""
        named = []
        for index, (name, arguments) in enumerate(functions.items()):
            named.append(f"{json.dumps(name)} {call_id} {marker(ARGS)} arguments_{index}")
            rules += f"arguments_{index}: {json_rule(arguments)}\n"
        more = f"({marker(OPEN)} named)*" if several else '""'
        return (
            f"calls: {marker(OPEN)} after_marker more\n"
            'after_marker: " "? listed | named\n'
            f"more: {more}\n"
            f"listed: {json_rule(call_list_schema(functions, several))}\n"
            f"named: {' | '.join(named)}\n"
            f"{rules}{cls.free_rules(marker)}"
        )
