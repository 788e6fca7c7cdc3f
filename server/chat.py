"""What a chat request asks of the reply: its form, its reasoning and its tool calls."""

from __future__ import annotations

import json
import secrets
import string
from dataclasses import dataclass
from typing import Any

from jaxserve.sampling_params import BeamSearchParams, SamplingParams, StructuredOutputsParams
from jaxserve.server.protocol import ChatBody, Function, Tool
from jaxserve.server.settings import Settings
from jaxserve.text.codec import Codec
from jaxserve.text.grammar_compiler import names_text
from jaxserve.text.reasoning import Markers, Phase, ReasoningReader, find_markers, phase_after
from jaxserve.text.tool_forms import find_form, reply_grammar
from jaxserve.text.tools.calls import Call, Form, Functions, Reader
from jaxserve.text.tools.forced import ListOfCalls, NamedCall
from jaxserve.text.tools.schemas import call_list_schema

_ANY_OBJECT = {"type": "object"}


@dataclass
class ChatFormat:
    codec: Codec
    output: StructuredOutputsParams | None  # the form of the answer, with any calls
    markers: Markers | None = None
    functions: Functions | None = None
    call_reader: type[Reader] | None = None
    several_calls: bool = True

    def first_phase(self, prompt_ids: list[int]) -> Phase:
        return phase_after(prompt_ids, self.markers, self.codec) if self.markers else Phase.AFTER

    def apply(self, params: SamplingParams | BeamSearchParams) -> None:
        """Makes the engine wait for the reasoning, and keep the markers that are to be read."""
        if isinstance(params, BeamSearchParams):
            return
        if self.markers and self.output and params.thinking_token_budget is None:
            params.thinking_token_budget = -1
        markers = list(self.markers or ())
        if self.call_reader and issubclass(self.call_reader, Form):
            markers += self.call_reader.MARKERS
        if self.codec.special_ids.intersection(map(self.codec.pipeline.token_to_id, markers)):
            params.skip_special_tokens = False


def chat_format(
    body: ChatBody,
    output: StructuredOutputsParams | None,
    codec: Codec,
    settings: Settings,
    reasoning_parser: str,
) -> ChatFormat:
    """`output` is the form that the request gives for an answer without calls."""
    template = codec.template(settings.chat_template, bool(body.tools))
    chat = ChatFormat(codec, output, find_markers(reasoning_parser, codec, template))
    if chat.markers is None and body.thinking_token_budget not in (None, -1):
        raise ValueError(
            "thinking_token_budget: this model has no known markers of reasoning; "
            "name them with --reasoning-parser"
        )
    if chat.markers and output and names_text(output, chat.markers.end):
        chat.markers = None  # the form covers the reasoning too, so the content must be all of it

    functions = _functions(body)
    if not functions:
        return chat
    chat.functions = {function.name: _arguments(function) for function in functions}
    chat.several_calls = body.parallel_tool_calls and template.takes_parallel_calls
    if isinstance(body.tool_choice, Tool):
        chat.call_reader = NamedCall
        chat.output = StructuredOutputsParams(json=_arguments(functions[0]))
    elif body.tool_choice == "required":
        chat.call_reader = ListOfCalls
        schema = call_list_schema(chat.functions, chat.several_calls)
        chat.output = StructuredOutputsParams(json=schema)
    else:
        form = find_form(settings.tool_call_parser, template)
        chat.call_reader = form
        if output or any(function.strict for function in functions):
            enforced = {f.name: _arguments(f) if f.strict else _ANY_OBJECT for f in functions}
            grammar = reply_grammar(form, enforced, chat.several_calls, _schema(output), codec)
            chat.output = StructuredOutputsParams(grammar=grammar)
    return chat


def _functions(body: ChatBody) -> list[Function]:
    """Those that the reply may call."""
    functions = {tool.function.name: tool.function for tool in body.tools or ()}
    if len(functions) != len(body.tools or ()):
        raise ValueError("tools: two have the same name")
    if isinstance(body.tool_choice, Tool):
        name = body.tool_choice.function.name
        if name not in functions:
            raise ValueError(f"tool_choice: {name!r} is not among the tools")
        return [functions[name]]
    if body.tool_choice == "required" and not functions:
        raise ValueError('tool_choice: "required" needs tools')
    return [] if body.tool_choice == "none" else list(functions.values())


def _arguments(function: Function) -> dict[str, Any]:
    return {"type": "object", **(function.parameters or {"additionalProperties": False})}


def _schema(output: StructuredOutputsParams | None) -> dict[str, Any] | None:
    if output is None:
        return None
    if output.json_object:
        return _ANY_OBJECT
    if output.json is None:
        raise ValueError(
            'tool_choice: under "auto", structured_outputs must be JSON; or set it to "none"'
        )
    assert isinstance(output.json, str)  # as the validator leaves it
    return json.loads(output.json)


class MessageReader:
    """Turns the text of one sample, as it arrives, into the fields of OpenAI's message."""

    def __init__(self, chat: ChatFormat, phase: Phase) -> None:
        self.call_count = 0
        self._several_calls = chat.several_calls
        self._reasoning = ReasoningReader(chat.markers, phase) if chat.markers else None
        self._calls = chat.call_reader(chat.functions or {}) if chat.call_reader else None

    def feed(self, text: str, last: bool) -> dict[str, Any]:
        message: dict[str, Any] = {}
        if self._reasoning:
            reasoning, text = self._reasoning.feed(text, last)
            message["reasoning"] = reasoning or None
        if self._calls:
            text, calls = self._calls.feed(text, last)
            deltas = [delta for delta in map(self._delta, calls) if delta]
            if deltas:
                message["tool_calls"] = deltas
        message["content"] = text or (None if self.call_count else "")
        return message

    def _delta(self, call: Call) -> dict[str, Any] | None:
        if call.name is None:
            return {"index": self.call_count - 1, "function": {"arguments": call.arguments}}
        if self.call_count and not self._several_calls:
            return None
        self.call_count += 1
        return {
            "index": self.call_count - 1,
            "id": _call_id(),
            "type": "function",
            "function": call._asdict(),
        }


def _call_id() -> str:
    """Mistral's templates take only nine letters and digits."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
