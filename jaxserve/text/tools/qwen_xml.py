"""The form of Qwen3.5 and Qwen3-Coder, with a tag around each argument:

    <tool_call>
    <function=search>
    <parameter=query>
    any text, with no quotes or escapes
    </parameter>
    </function>
    </tool_call>

Only the tool's schema says whether `1` is a number or a string.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from typing import Any

from jaxserve.text.template import EXAMPLE_FUNCTION
from jaxserve.text.tools.bare_values import ANNOTATIONS, Parameter
from jaxserve.text.tools.calls import Call, Functions, MarkedForm, unfinished_marker
from jaxserve.text.tools.hermes import CLOSE, OPEN
from jaxserve.text.tools.schemas import json_rule

_NAME = r"[^<>\n]+"
_START = re.compile(rf"\s*<function=({_NAME})>")
_END = re.compile(rf"</function>\s*{CLOSE}")
# Models sometimes leave out the closing tag, so the start of a line ends a value too.
_PARAMETER = re.compile(rf"(?:^|</parameter>\s*|\n)<parameter=({_NAME})>")
_VALUE_END = "\n</parameter>\n"
_ENFORCED = {"type", "properties", "required", "additionalProperties", "$defs", "definitions"}
_TEXT_RULES = rf"""
any_parameter: "<parameter=" /{_NAME}/ ">\n" VALUE
VALUE: UNTAGGED {json.dumps(_VALUE_END)}
UNTAGGED: /(?s:.*)/ & ~/(?s:.*)(<parameter=|<\/parameter>|<\/function>)(?s:.*)/
"""


class QwenXmlForm(MarkedForm):
    SIGN = re.compile(rf"{OPEN}\s*<function={EXAMPLE_FUNCTION}>")
    MARKERS = (OPEN, CLOSE)

    def leading_calls(self, text: str, last: bool) -> tuple[list[Call], str] | None:
        start = _START.match(text)
        if start is None:
            return None
        if last and not _END.search(text):  # The reply may have been cut within the last tag.
            text = text.removesuffix(unfinished_marker(text, CLOSE)) + CLOSE
        end = _END.search(text, start.end())
        if end is None:
            return None
        stray, *pairs = _PARAMETER.split(text[start.end() : end.start()].lstrip())
        if stray:
            return None
        schema = self.functions.get(start[1], {})
        arguments = {
            name: Parameter(schema, name).read(_without_layout(value))
            for name, value in zip(pairs[::2], pairs[1::2], strict=True)
        }
        return [Call(start[1], json.dumps(arguments, ensure_ascii=False))], text[end.end() :]

    @classmethod
    def grammar(cls, functions: Functions, several: bool, marker: Callable[[str], str]) -> str:
        more = f'("\\n" {marker(OPEN)} after_marker)*' if several else '""'
        calls = " | ".join(_call_rule(name, schema) for name, schema in functions.items())
        return (
            f"calls: {marker(OPEN)} after_marker more\n"
            f'after_marker: "\\n" call "</function>\\n" {marker(CLOSE)}\n'
            f"more: {more}\n"
            f"call: {calls}\n"
            f"{_TEXT_RULES}{cls.free_rules(marker)}"
        )


def _without_layout(value: str) -> str:
    """One line break at each end belongs to the tags. Any other white space is the value's."""
    if value.rstrip().endswith("</parameter>"):
        value = value.rstrip().removesuffix("</parameter>")
    return value.removeprefix("\n").removesuffix("\n")


def _call_rule(function: str, schema: dict[str, Any]) -> str:
    """Lark for a call up to `</function>`. Its arguments come in the order of the schema."""
    if others := sorted(schema.keys() - _ENFORCED - ANNOTATIONS):
        raise ValueError(
            f"tools: the parameters of {function!r} have {', '.join(others)}, which this model's "
            'form of call cannot enforce; leave out "strict", or use tool_choice "required"'
        )
    properties = schema.get("properties", {})
    required = schema.get("required", [])
    is_listed = isinstance(required, list) and all(isinstance(name, str) for name in required)
    if not (isinstance(properties, dict) and is_listed):
        raise ValueError(f"tools: {function!r} needs an object of properties, and a list required")
    parts = [_opening("function", function)]
    for name in dict.fromkeys([*properties, *required]):
        argument = f"{_opening('parameter', name)} ({_value_rule(Parameter(schema, name))})"
        parts.append(argument if name in required else f"({argument})?")
    if len(parts) == 1 and schema.get("additionalProperties", True) is True:
        parts.append("any_parameter*")
    return " ".join(parts)


def _opening(tag: str, name: str) -> str:
    if not re.fullmatch(_NAME, name):
        raise ValueError(f"tools: this model's form of call cannot write the {tag} name {name!r}")
    return json.dumps(f"<{tag}={name}>\n", ensure_ascii=False)


def _value_rule(parameter: Parameter) -> str:
    if not parameter.is_bare:
        return f"{json_rule(parameter.schema)} {json.dumps(_VALUE_END)}"
    if parameter.choices is None:
        return "VALUE"
    texts = (choice + _VALUE_END for choice in parameter.choices)
    return " | ".join(json.dumps(text, ensure_ascii=False) for text in texts)
