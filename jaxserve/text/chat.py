"""A conversation in, the text of a prompt out.

Messages reach the template as they came, unless it would drop or garble them in that form.
"""

from __future__ import annotations

import contextlib
import json
import reprlib
from collections.abc import Mapping
from typing import Any

from jaxserve.text.template import CallStyle, Message, Template
from jaxserve.text.tools import hermes
from jaxserve.validation import MAX_MESSAGES, MAX_ROLES, check_count, check_size

# The renderer's own arguments, which a template variable must not replace.
_RESERVED = {
    "self",
    "messages",
    "conversations",
    "tools",
    "chat_template",
    "add_generation_prompt",
    "continue_final_message",
    "return_assistant_tokens_mask",
}


def render(
    template: Template,
    messages: Any,
    tools: Any,
    variables: Mapping[str, Any],
    add_generation_prompt: bool,
    continue_final_message: bool,
) -> str:
    if not isinstance(messages, list | tuple) or not messages:
        raise ValueError(f"messages must be a non-empty list; got {reprlib.repr(messages)}")
    check_count("messages", len(messages), MAX_MESSAGES)
    if tools is not None and not isinstance(tools, list | tuple):
        raise ValueError(f"tools must be a list; got {reprlib.repr(tools)}")
    if add_generation_prompt and continue_final_message:
        raise ValueError("continue_final_message needs add_generation_prompt=False")
    reserved = _RESERVED.intersection(variables)
    if reserved:
        raise ValueError(f"chat_template_kwargs may not set {', '.join(sorted(reserved))}")

    conversation = [_message(f"messages[{i}]", given) for i, given in enumerate(messages)]
    check_size("messages", (conversation, tools, dict(variables)), template.max_characters)
    if len({message["role"] for message in conversation}) > MAX_ROLES:
        raise ValueError(f"messages may have at most {MAX_ROLES} different roles")
    describe_tools = bool(tools) and template.ignores_tools
    for index, message in enumerate(conversation):
        _fit_role(f"messages[{index}]", message, template)
        if "tool_calls" in message:
            _fit_calls(message, None if describe_tools else template.call_style)
        _fit_content(f"messages[{index}]", message, template)
    if describe_tools:
        _describe_tools(conversation, tools, template)
    text = template.render(
        conversation,
        tools=list(tools) if tools else None,
        add_generation_prompt=add_generation_prompt,
        continue_final_message=continue_final_message,
        **variables,
    )
    if not text:
        raise ValueError("messages: the chat template made an empty prompt of them")
    return text


def as_dict(message: Any) -> Any:
    """The openai package returns a reply as an object, which callers append to their history."""
    return message.model_dump() if hasattr(message, "model_dump") else message


# Checks


def _message(field: str, given: Any) -> Message:
    """A checked copy without its empty fields, since templates often test only for the key."""
    given = as_dict(given)
    if not isinstance(given, Mapping) or not isinstance(given.get("role"), str):
        raise ValueError(f"{field} must be a dict with a role; got {reprlib.repr(given)}")
    message = {key: value for key, value in given.items() if value is not None}
    if "reasoning" in message:
        message.setdefault("reasoning_content", message["reasoning"])

    calls = message.pop("tool_calls", [])
    if not isinstance(calls, list | tuple):
        raise ValueError(f"{field}.tool_calls must be a list; got {reprlib.repr(calls)}")
    if calls:
        message["tool_calls"] = [_call(f"{field}.tool_calls", as_dict(call)) for call in calls]

    content = given.get("content")
    if content is None and message["role"] == "assistant":
        content = None if calls and "content" in given else ""
    elif isinstance(content, list | tuple):
        content = [_part(f"{field}.content[{i}]", part) for i, part in enumerate(content)] or ""
    elif not isinstance(content, str):
        raise ValueError(
            f"{field}.content must be a string or a list of parts; got {reprlib.repr(content)}"
        )
    message["content"] = content
    return message


def _call(field: str, call: Any) -> dict[str, Any]:
    match call:
        case {"function": {"name": str(name), "arguments": arguments}}:
            return {**call, "function": {"name": name, "arguments": arguments}}
        case {"name": str(name), "arguments": arguments}:
            return {**call, "function": {"name": name, "arguments": arguments}}
    raise ValueError(f"{field} must be a list of calls, each a function with name and arguments")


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


# Fitting a message to the template


def _fit_role(field: str, message: Message, template: Template) -> None:
    if message["role"] == "developer" and not template.knows_developer:
        message["role"] = "system"
    role = template.role(message["role"])
    if role.takes_text or role.takes_parts:
        return
    if message["role"] == "tool" and (role.is_dropped or template.ignores_tools):
        message["role"] = "user"
        message["content"] = hermes.write_result(_joined(field, message["content"]))
    elif role.is_dropped and not template.role("user").is_dropped:
        raise ValueError(
            f"{field}.role: this chat template leaves out messages of the role "
            f"{reprlib.repr(message['role'])}"
        )


def _fit_calls(message: Message, style: CallStyle | None) -> None:
    """Without a style of the template's own, the calls become text."""
    for call in message["tool_calls"]:
        function = call["function"]
        arguments = function["arguments"]
        if style and style.arguments_as_text:
            if not isinstance(arguments, str):
                function["arguments"] = _json(arguments)
        elif isinstance(arguments, str):  # as OpenAI sends them
            with contextlib.suppress(ValueError, RecursionError):
                function["arguments"] = json.loads(arguments or "{}")
    if style is None:
        for call in message.pop("tool_calls"):
            _append(message, hermes.write_call(_json(call["function"])))
    elif not message["content"] and message["content"] not in style.empty_contents:
        message["content"] = style.empty_contents[0]


def _fit_content(field: str, message: Message, template: Template) -> None:
    role = template.role(message["role"])
    content = message["content"]
    if isinstance(content, list) and not role.takes_parts:
        message["content"] = _joined(field, content)
    elif isinstance(content, str) and role.takes_parts and not role.takes_text:
        message["content"] = [_part(field, content)]


def _describe_tools(conversation: list[Message], tools: Any, template: Template) -> None:
    """Writes the tools into the first message, which is a system message if there may be one."""
    from transformers.utils.chat_template_utils import get_json_schema

    try:
        schemas = [get_json_schema(tool) if callable(tool) else tool for tool in tools]
    except Exception as error:  # transformers raises its own kinds for hints and docstrings
        raise ValueError(f"tools: {error}") from None
    system = template.role("system")
    has_system = conversation[0]["role"] in ("system", "developer")
    if not has_system and (system.takes_text or system.takes_parts):
        conversation.insert(0, {"role": "system", "content": ""})
    _append(conversation[0], hermes.describe([_json(schema) for schema in schemas]))
    _fit_content("tools", conversation[0], template)


def _joined(field: str, content: str | list[dict[str, Any]]) -> str:
    if isinstance(content, str):
        return content
    if any(part["type"] != "text" for part in content):
        raise ValueError(f"{field}.content: this model's chat template takes only text here")
    return "\n".join(part["text"] for part in content)


def _append(message: Message, text: str) -> None:
    content = message["content"]
    if isinstance(content, list):
        content.append({"type": "text", "text": text})
    else:
        message["content"] = f"{content}\n{text}" if content else text


def _json(value: Any) -> str:
    try:
        return json.dumps(value, ensure_ascii=False)
    except (TypeError, ValueError) as error:
        raise ValueError(f"tools and their calls must be JSON: {error}") from None
