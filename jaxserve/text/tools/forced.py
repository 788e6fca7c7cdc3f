"""Calls that a request demands. A JSON schema shapes the whole answer, for any model."""

from __future__ import annotations

from jaxserve.text.tools.calls import Call, Found, Functions, Reader, as_call, leading_json


class NamedCall(Reader):
    """The answer is the arguments of the only function."""

    def __init__(self, functions: Functions) -> None:
        super().__init__(functions)
        self._name: str | None = next(iter(functions))

    def feed(self, text: str, last: bool) -> Found:
        if not text:
            return "", []
        call = Call(self._name, text)
        self._name = None
        return "", [call]


class ListOfCalls(Reader):
    """The answer is a JSON list of calls. One that max_tokens cut short is left as content."""

    def feed(self, text: str, last: bool) -> Found:
        self.held += text
        calls = []
        while "}" in text:
            value, rest = leading_json(self.held.lstrip("[, ")) or (None, "")
            call = as_call(value)
            if call is None:
                break
            calls.append(call)
            self.held = rest
        return self.held.lstrip("[], ") if last else "", calls
