"""Llama 3's form: the whole reply is `{"name": ..., "parameters": {...}}`."""

from __future__ import annotations

import re
from collections.abc import Callable

from jaxserve.text.template import EXAMPLE_FUNCTION
from jaxserve.text.tools.calls import Call, Form, Found, Functions, as_call, leading_json
from jaxserve.text.tools.schemas import call_schema, json_rule

TAG = "<|python_tag|>"  # some models write it before a call


class LlamaForm(Form):
    """No marker tells a call from an answer in JSON, so a reply in JSON is held until its end."""

    SIGN = re.compile(rf'\{{"name": "{EXAMPLE_FUNCTION}", "parameters": ')

    def __init__(self, functions: Functions) -> None:
        super().__init__(functions)
        self._is_text = False

    def feed(self, text: str, last: bool) -> Found:
        self.held += text
        if not self._is_text:
            opening = self.held.lstrip().removeprefix(TAG).lstrip()
            may_be_call = opening.startswith("{") or TAG.startswith(opening)
            if may_be_call and not last:
                return "", []
            calls = self._calls(opening)
            if calls:
                return "", calls
            self._is_text = True
        content = self.held
        self.held = ""
        return content, []

    def _calls(self, text: str) -> list[Call]:
        """The calls that make up the whole text, with semicolons between them."""
        calls = []
        while text:
            value, rest = leading_json(text) or (None, "")
            call = as_call(value)
            if value is None or call is None or call.name not in self.functions:
                return []
            if value.keys() - {"type", "name", "parameters", "arguments"}:
                return []
            calls.append(call)
            text = rest.lstrip().removeprefix(";").lstrip()
        return calls

    @classmethod
    def grammar(cls, functions: Functions, several: bool, marker: Callable[[str], str]) -> str:
        more = '("; " call)*' if several else ""
        call_like = f'/\\s*/ ("{TAG}" | "{{") /(?s:.*)/'
        return (
            f"calls: {marker(TAG)}? call {more}\n"
            f"call: {json_rule(call_schema(functions, 'parameters'))}\n"
            "free: TEXT | calls\n"
            f"TEXT: /(?s:.*)/ & ~({call_like})\n"
        )
