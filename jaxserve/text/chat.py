"""A conversation in, the text of a prompt out."""

from __future__ import annotations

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
_LOOP_OVER_PARTS = re.compile(r"\bfor\s+\w+\s+in\s+[\w.\['\"]*content\b")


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
    if reserved := _RESERVED.intersection(variables):
        raise ValueError(f"chat_template_kwargs may not set {', '.join(sorted(reserved))}")
    conversation = [_message(f"messages[{i}]", m, template) for i, m in enumerate(messages)]
    try:
        rendered, _ = render_jinja_template(
            [conversation],
            tools=list(tools) if tools else None,
            chat_template=template,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            **variables,
        )
    except Exception as error:  # a template is a program, and can raise anything
        raise ValueError(f"messages: the chat template failed: {error}") from error
    return rendered[0]


def _message(field: str, message: Any, template: str) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise ValueError(f"{field} must be a dict with a role; got {reprlib.repr(message)}")
    content, takes_parts = message.get("content"), _LOOP_OVER_PARTS.search(template)
    if content is None and message["role"] == "assistant":
        content = ""  # a turn that only calls tools
    elif isinstance(content, list | tuple):
        parts = [_part(f"{field}.content[{i}]", part) for i, part in enumerate(content)]
        if takes_parts and parts:
            content = parts
        elif all(part["type"] == "text" for part in parts):
            content = "\n".join(part["text"] for part in parts)
        else:
            raise ValueError(f"{field}.content: this model's chat template takes only text")
    elif not isinstance(content, str):
        raise ValueError(
            f"{field}.content must be a string or a list of parts; got {reprlib.repr(content)}"
        )
    if isinstance(content, str) and takes_parts and "string" not in template:
        content = [_part(field, content)]  # it would loop over the characters, and print nothing
    return {**message, "content": content}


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
