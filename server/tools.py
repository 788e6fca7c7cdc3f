"""Tool calls: the schema that forces one, and readers that find them in text as it arrives.

Left to itself, a Qwen model writes each call as
`<tool_call>{"name": ..., "arguments": {...}}</tool_call>`. A forced call is plain JSON instead.
What a reader finds never depends on where the text was cut, so a stream adds up to the whole reply.
"""

from __future__ import annotations

import json
import uuid
from typing import Any

from jaxserve.server.protocol import ChatBody, Function, Tool

OPEN = "<tool_call>"
CLOSE = "</tool_call>"
# Content, and OpenAI's deltas of tool calls.
Found = tuple[str, list[dict[str, Any]]]


def forced_schema(body: ChatBody) -> dict[str, Any] | None:
    """The JSON schema of the reply, if `tool_choice` demands a call."""
    functions = {tool.function.name: tool.function for tool in body.tools or ()}
    if len(functions) != len(body.tools or ()):
        raise ValueError("tools: two have the same name")
    if isinstance(body.tool_choice, Tool):
        name = body.tool_choice.function.name
        if name not in functions:
            raise ValueError(f"tool_choice: {name!r} is not among the tools")
        return _arguments(functions[name])
    if body.tool_choice == "required":
        if not functions:
            raise ValueError('tool_choice: "required" needs tools')
        return _list_of_calls(list(functions.values()), body.parallel_tool_calls)
    if functions and body.tool_choice != "none":
        _check_free_choice(body, list(functions.values()))
    return None


def _check_free_choice(body: ChatBody, functions: list[Function]) -> None:
    if any(function.strict for function in functions):
        raise ValueError('tools: strict is enforced only with tool_choice "required" or a name')
    if body.structured_outputs or (body.response_format and body.response_format.type != "text"):
        raise ValueError('tool_choice: a structured reply can call no tool; set it to "none"')


def _arguments(function: Function) -> dict[str, Any]:
    return {"type": "object", **(function.parameters or {"additionalProperties": False})}


def _list_of_calls(functions: list[Function], several: bool) -> dict[str, Any]:
    calls = [
        {
            "type": "object",
            "properties": {"name": {"const": f.name}, "arguments": {"$ref": f"#/$defs/{i}"}},
            "required": ["name", "arguments"],
            "additionalProperties": False,
        }
        for i, f in enumerate(functions)
    ]
    return {
        "type": "array",
        "items": {"anyOf": calls},
        "minItems": 1,
        **({} if several else {"maxItems": 1}),
        "$defs": {str(i): _moved(_arguments(f), f"#/$defs/{i}") for i, f in enumerate(functions)},
    }


def _moved(schema: Any, root: str) -> Any:
    """A schema whose references to its own parts still hold when it stands at `root`."""
    if isinstance(schema, list):
        return [_moved(item, root) for item in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _moved(value, root) for key, value in schema.items()}
    target = moved.get("$ref")
    if isinstance(target, str) and target.partition("/")[0] == "#":
        moved["$ref"] = root + target[1:]
    return moved


def reader(body: ChatBody) -> Reader | None:
    """A reader for one sample."""
    if isinstance(body.tool_choice, Tool):
        return NamedCall(body.tool_choice.function.name)
    if body.tool_choice == "required":
        return ListOfCalls()
    if body.tools and body.tool_choice != "none":
        return TaggedCalls(body.parallel_tool_calls)
    return None


class Reader:
    def __init__(self) -> None:
        self.count = 0
        self.held = ""

    def feed(self, text: str, last: bool) -> Found:
        raise NotImplementedError

    def _call(self, name: str, arguments: Any) -> dict[str, Any]:
        self.count += 1
        text = (
            arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        )
        return {
            "index": self.count - 1,
            "id": f"call_{uuid.uuid4().hex[:24]}",
            "type": "function",
            "function": {"name": name, "arguments": text},
        }


class NamedCall(Reader):
    """The whole text is the arguments of one known function."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def feed(self, text: str, last: bool) -> Found:
        if not self.count:
            return "", [self._call(self.name, text)]
        return "", [{"index": 0, "function": {"arguments": text}}] if text else []


class ListOfCalls(Reader):
    """The text is a JSON list of calls. One that max_tokens cut short is left as content."""

    def feed(self, text: str, last: bool) -> Found:
        self.held += text
        calls = []
        while "}" in text and (start := self.held.find("{")) >= 0:
            try:
                call, end = json.JSONDecoder().raw_decode(self.held, start)
            except (ValueError, RecursionError):
                break
            calls.append(self._call(call["name"], call["arguments"]))
            self.held = self.held[end:]
        return self.held.lstrip("[], ") if last else "", calls


class TaggedCalls(Reader):
    """Calls stand between tags, among ordinary text. What is no valid call stays as content."""

    def __init__(self, several: bool) -> None:
        super().__init__()
        self.several = several
        self.after_call = False

    def feed(self, text: str, last: bool) -> Found:
        self.held += text
        content = ""
        calls = []
        while True:
            if self.after_call:
                self.held = self.held.lstrip()
                self.after_call = not self.held
            before, tag, rest = self.held.partition(OPEN)
            found = _leading_call(rest, last) if tag else None
            if tag and last and not found:
                # Only now is it certain that this is no call. A good one may follow it.
                content += before + tag
                self.held = rest
                continue
            if not found:
                break
            call, self.held = found
            content += before.rstrip()
            self.after_call = True
            if self.several or not self.count:
                calls.append(self._call(call["name"], call.get("arguments", {})))
        if last:
            return content + self.held, calls
        if not tag:
            begun = next(n for n in reversed(range(len(OPEN))) if before.endswith(OPEN[:n]))
            before = before[: len(before) - begun]
        # White space is held too: next to a call it is layout, not content.
        safe = before.rstrip()
        self.held = self.held[len(safe) :]
        return content + safe, calls


def _leading_call(text: str, last: bool) -> tuple[dict[str, Any], str] | None:
    """The call with which `text` starts, and what follows its closing tag."""
    if CLOSE not in text and not last:
        return None
    text = text.lstrip()
    try:
        # Parsed before the tag is sought, since the tag may also stand inside a string.
        call, end = json.JSONDecoder().raw_decode(text)
    except (ValueError, RecursionError):
        return None
    rest = text[end:].lstrip()
    closed = rest.startswith(CLOSE) or (last and CLOSE.startswith(rest))
    if closed and isinstance(call, dict) and isinstance(call.get("name"), str):
        return call, rest[len(CLOSE) :]
    return None
