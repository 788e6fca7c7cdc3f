"""A conversation in, the text of a prompt out."""

from __future__ import annotations

import contextlib
import json
import re
import reprlib
from collections.abc import Mapping
from typing import Any

# The renderer's own arguments, which a template variable must not replace.
_RESERVED = {
    "messages",
    "conversations",
    "tools",
    "chat_template",
    "add_generation_prompt",
    "continue_final_message",
    "return_assistant_tokens_mask",
}
# The mark of a template that takes a list of content parts, as those of vision models do.
_LOOP_OVER_PARTS = re.compile(r"\bfor\s+\w+\s+in\s+[\w.\[\]'\"]*content\b")
_TOOLS_NOTE = """You can call these functions:
<tools>
{}
</tools>
Write each call like this:
<tool_call>
{{"name": <the function's name>, "arguments": <a JSON object>}}
</tool_call>"""


def render(
    template: str,
    messages: Any,
    tools: Any,
    variables: Mapping[str, Any],
    add_generation_prompt: bool,
    continue_final_message: bool,
) -> str:
    """Run a Jinja chat template in transformers' sandbox."""
    from transformers.utils.chat_template_utils import render_jinja_template

    if not isinstance(messages, list | tuple) or not messages:
        raise ValueError(f"messages must be a non-empty list; got {reprlib.repr(messages)}")
    if tools is not None and not isinstance(tools, list | tuple):
        raise ValueError(f"tools must be a list; got {reprlib.repr(tools)}")
    if add_generation_prompt and continue_final_message:
        raise ValueError("continue_final_message needs add_generation_prompt=False")
    reserved = _RESERVED.intersection(variables)
    if reserved:
        raise ValueError(f"chat_template_kwargs may not set {', '.join(sorted(reserved))}")
    conversation = [_message(f"messages[{i}]", m) for i, m in enumerate(messages)]
    if "tools" not in template:
        conversation = _with_tools_as_text(conversation, tools)
    for place, message in enumerate(conversation):
        message["content"] = _content(f"messages[{place}]", message["content"], template)
    try:
        result: Any = render_jinja_template(
            [conversation],
            tools=list(tools) if tools else None,
            chat_template=template,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            **variables,
        )
    except Exception as error:  # a template is a program, and can raise anything
        raise ValueError(f"messages: the chat template failed: {error}") from error
    return result[0][0]


def _message(field: str, message: Any) -> dict[str, Any]:
    """A checked copy, whose content is a string or a list of parts."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise ValueError(f"{field} must be a dict with a role; got {reprlib.repr(message)}")
    content = message.get("content")
    if content is None and message["role"] == "assistant":
        content = ""  # a turn that only calls tools
    elif isinstance(content, list | tuple):
        content = [_part(f"{field}.content[{i}]", part) for i, part in enumerate(content)] or ""
    elif not isinstance(content, str):
        raise ValueError(
            f"{field}.content must be a string or a list of parts; got {reprlib.repr(content)}"
        )
    checked = {**message, "content": content}
    calls = message.get("tool_calls")
    if calls:
        listed = calls if isinstance(calls, list | tuple) else [None]
        checked["tool_calls"] = [_call(f"{field}.tool_calls", call) for call in listed]
    return checked


def _call(field: str, call: Any) -> dict[str, Any]:
    """OpenAI sends the arguments as a string of JSON, where templates expect a dict."""
    match call:
        case {"function": {"name": str(name), "arguments": arguments}}:
            if isinstance(arguments, str):
                with contextlib.suppress(ValueError, RecursionError):
                    arguments = json.loads(arguments or "{}")
            return {**call, "function": {"name": name, "arguments": arguments}}
    raise ValueError(f"{field} must be a list of calls, each a function with name and arguments")


def _with_tools_as_text(conversation: list[dict[str, Any]], tools: Any) -> list[dict[str, Any]]:
    """For a template that would drop them, writes tools and calls out in Qwen's form."""
    for message in conversation:
        for call in message.pop("tool_calls", None) or ():
            _append(message, f"<tool_call>\n{_json(call['function'])}\n</tool_call>")
    if tools:
        if conversation[0]["role"] != "system":
            conversation = [{"role": "system", "content": ""}, *conversation]
        _append(conversation[0], _TOOLS_NOTE.format("\n".join(map(_json, tools))))
    return conversation


def _json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except TypeError as error:
        raise ValueError(f"tools and their calls must be JSON: {error}") from None


def _append(message: dict[str, Any], text: str) -> None:
    content = message["content"]
    if isinstance(content, list):
        content.append({"type": "text", "text": text})
    else:
        message["content"] = f"{content}\n{text}" if content else text


def _content(field: str, content: str | list[dict[str, Any]], template: str) -> Any:
    """The content in the form that this template reads."""
    takes_parts = _LOOP_OVER_PARTS.search(template)
    if isinstance(content, str):
        # A template that never asks would loop over the characters, and print nothing.
        return [_part(field, content)] if takes_parts and "string" not in template else content
    if takes_parts:
        return content
    if any(part["type"] != "text" for part in content):
        raise ValueError(f"{field}.content: this model's chat template takes only text")
    return "\n".join(part["text"] for part in content)


def _part(field: str, part: Any) -> dict[str, Any]:
    """A part as templates expect it. They only mark where a picture goes, so they never see it."""
    match part:
        case str(text) | {"type": "text", "text": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "image" | "image_url" | "image_pil"}:
            return {"type": "image"}
        case {"type": "video"}:
            return {"type": "video"}
    raise ValueError(f"{field} must be a text, image or video part; got {reprlib.repr(part)}")
