"""A chat template, and what it can do.

Each ability is learnt by rendering a small conversation and looking at the result. If that fails,
nothing is assumed, and the caller's conversation reaches the template as it is.
"""

from __future__ import annotations

import functools
import json
import os
import re
import reprlib
import threading
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jaxserve.validation import MAX_ROLES, check_text

Message = dict[str, Any]

EXAMPLE_FUNCTION = "plugh"
_MARK = "Xyzzy"
_ASK = {"role": "user", "content": "Ask"}
_ANSWER = {"role": "assistant", "content": "Answer"}
_PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer", "description": "A"}}}
_TOOL = {
    "type": "function",
    "function": {"name": EXAMPLE_FUNCTION, "description": "Does", "parameters": _PARAMETERS},
}
_CALL_ID = "a1b2c3d4e"
# A list of parts that a template printed whole, as Python or as JSON.
_PRINTED_PART = re.compile(rf"""text['"]: ?['"]{_MARK}""")
# Two threads that both miss the cache would each compile a template, and one would be dropped.
_COMPILING = threading.Lock()


def read_template(given: Any) -> str:
    """The source of a template that was given as Jinja text, or as the path of a file."""
    if isinstance(given, os.PathLike):
        given = os.fspath(given)
    source = check_text("chat_template", given)
    path = os.path.expanduser(source)
    if os.path.isfile(path):
        try:
            source = Path(path).read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise ValueError(f"chat_template: {given} cannot be read as UTF-8: {error}") from None
    if "{{" not in source and "{%" not in source:
        name = given if os.path.isfile(path) else reprlib.repr(given)
        raise ValueError(f"chat_template: {name} is neither a Jinja template nor the file of one")
    return source


class Role(NamedTuple):
    """How a template treats the messages of one role."""

    takes_text: bool
    takes_parts: bool
    is_dropped: bool  # it renders without error, and without the content


class CallStyle(NamedTuple):
    """The forms of an assistant's turn in which a template shows its tool calls."""

    empty_contents: list[str | None]
    arguments_as_text: bool


_USUAL_STYLE = CallStyle([""], arguments_as_text=False)


class _OwnSource(str):
    """A source that equals no other, so that transformers' cache compiles it separately.

    `Template.render` patches the compiled template, which no other caller may then share.
    """

    __hash__ = object.__hash__

    def __eq__(self, other: object) -> bool:
        return self is other


class Template:
    def __init__(self, source: str, max_characters: int, special_tokens: Mapping[str, Any]) -> None:
        self.max_characters = max_characters
        self._source = _OwnSource(source.removeprefix("\ufeff"))
        self._special_tokens = special_tokens
        self.role = functools.lru_cache(maxsize=2 * MAX_ROLES)(self._role)

    def render(self, messages: Sequence[Message], **variables: Any) -> str:
        """Runs in transformers' sandbox, and stops as soon as the text is too long."""
        from transformers.utils import chat_template_utils as jinja

        variables = {**self._special_tokens, **variables}
        try:
            # Jinja gathers all output through `concat`, and transformers has no option for it.
            with _COMPILING:
                jinja._compile_jinja_template(self._source).environment.concat = self._join
            result: Any = jinja.render_jinja_template(
                [messages], chat_template=self._source, **variables
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise ValueError(f"messages: the chat template failed: {error}") from error
        return result[0][0]

    def _join(self, pieces: Iterable[str]) -> str:
        kept = []
        length = 0
        for piece in pieces:
            length += len(piece)
            if length > self.max_characters:
                raise ValueError(f"its text may be {self.max_characters} characters long")
            kept.append(piece)
        return "".join(kept)

    @functools.cached_property
    def knows_developer(self) -> bool:
        """A template that prints any role's name does not know this one."""
        known = self._show("developer", _MARK) or ""
        invented = self._show("invented", _MARK) or ""
        return _MARK in known and known.lower() != invented.lower().replace("invented", "developer")

    @functools.cached_property
    def ignores_tools(self) -> bool:
        plain = self._try([_ASK])
        return plain is not None and plain == self._try([_ASK], tools=[_TOOL])

    @functools.cached_property
    def call_style(self) -> CallStyle | None:
        """None if the template leaves tool calls out."""
        plain = self._try([_ASK, {"role": "assistant", "content": ""}], tools=[_TOOL])
        rendered = False
        for as_text in (False, True):
            texts = {empty: self._show_calls(empty, as_text) for empty in ("", None)}
            rendered |= any(text is not None for text in texts.values())
            nones = (plain or "").count("None")
            shown = [
                empty
                for empty, text in texts.items()
                if text is not None and text != plain and text.count("None") == nones
            ]
            if shown:
                return CallStyle(shown, as_text)
        return None if rendered else _USUAL_STYLE

    @functools.cached_property
    def example_call(self) -> str | None:
        """A conversation with a call in the template's own form, if the model is to use that."""
        style = self.call_style
        if style is None or self.ignores_tools:
            return None
        return self._show_calls(style.empty_contents[0], style.arguments_as_text)

    @functools.cached_property
    def takes_parallel_calls(self) -> bool:
        style = self.call_style
        if style is None or self.example_call is None:
            return True
        return self._show_calls(style.empty_contents[0], style.arguments_as_text, 2) is not None

    @functools.cached_property
    def example_reasoning(self) -> str:
        """Renderings in which a reasoning model's template writes its markers."""
        thought = {**_ANSWER, "reasoning_content": _MARK}
        texts = [self._try([_ASK, thought])]
        for enabled in (True, False):
            texts.append(self._try([_ASK], add_generation_prompt=True, enable_thinking=enabled))
        return "".join(text or "" for text in texts)

    def _role(self, role: str) -> Role:
        text = self._show(role, _MARK)
        parts = self._show(role, [{"type": "text", "text": _MARK}])
        takes_text = _MARK in (text or "")
        takes_parts = _MARK in (parts or "") and not _PRINTED_PART.search(parts or "")
        return Role(takes_text, takes_parts, text is not None and not (takes_text or takes_parts))

    def _show(self, role: str, content: Any) -> str | None:
        """A message of this role, in the places where such a message may stand."""
        message = {"role": role, "content": content}
        if role == "user":
            return self._try([message], convert=False)
        if role == "assistant":
            places = [[_ASK, message, _ASK]]
        elif role == "tool":
            message |= {"tool_call_id": _CALL_ID, "name": EXAMPLE_FUNCTION}
            style = self.call_style or _USUAL_STYLE
            turn = _calling(style.empty_contents[0], style.arguments_as_text, 1)
            places = [[_ASK, turn, message]]
        else:
            places = [[message, _ASK], [_ASK, message]]
        texts = [text for place in places if (text := self._try(place)) is not None]
        return "".join(texts) if texts else None

    def _show_calls(self, content: str | None, as_text: bool, count: int = 1) -> str | None:
        return self._try([_ASK, _calling(content, as_text, count)], tools=[_TOOL])

    def _try(self, messages: list[Any], convert: bool = True, **variables: Any) -> str | None:
        if convert and not self.role("user").takes_text and self.role("user").takes_parts:
            messages = [_in_parts(m) if m is _ASK or m is _ANSWER else m for m in messages]
        try:
            return self.render(messages, **variables)
        except ValueError:
            return None


def _in_parts(message: Message) -> Message:
    return {**message, "content": [{"type": "text", "text": message["content"]}]}


def _calling(content: str | None, as_text: bool, count: int) -> Message:
    arguments = {"a": 1}
    function = {
        "name": EXAMPLE_FUNCTION,
        "arguments": json.dumps(arguments) if as_text else arguments,
    }
    call = {"id": _CALL_ID, "type": "function", "function": function}
    return {"role": "assistant", "content": content, "tool_calls": [call] * count}
