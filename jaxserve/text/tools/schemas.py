"""The JSON schemas of tool calls, and the Lark rule that enforces a schema."""

from __future__ import annotations

import json
from typing import Any

from jaxserve.text.tools.calls import Functions

# Given free white space, a model can write it until max_tokens.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def json_rule(schema: dict[str, Any]) -> str:
    """Lark for the JSON that fits a schema."""
    own = schema.get("x-guidance", {})
    style = _JSON_STYLE | own if isinstance(own, dict) else own
    return f"%json {json.dumps({**schema, 'x-guidance': style})}"


def call_schema(functions: Functions, key: str = "arguments") -> dict[str, Any]:
    """The schema of `{"name": ..., key: ...}`, for a call of any of the functions."""
    calls = []
    definitions = {}
    for index, (name, arguments) in enumerate(functions.items()):
        root = f"#/$defs/{index}"
        definitions[str(index)] = moved(arguments, root)
        calls.append(
            {
                "type": "object",
                "properties": {"name": {"const": name}, key: {"$ref": root}},
                "required": ["name", key],
                "additionalProperties": False,
            }
        )
    return {"anyOf": calls, "$defs": definitions}


def call_list_schema(functions: Functions, several: bool) -> dict[str, Any]:
    call = call_schema(functions)
    definitions = call.pop("$defs")
    most = {} if several else {"maxItems": 1}
    return {"type": "array", "items": call, "minItems": 1, **most, "$defs": definitions}


def moved(schema: Any, root: str) -> Any:
    """A schema whose references to its own parts still hold when it stands at `root`."""
    if isinstance(schema, list):
        return [moved(item, root) for item in schema]
    if not isinstance(schema, dict):
        return schema
    result = {key: moved(value, root) for key, value in schema.items()}
    target = result.get("$ref")
    if isinstance(target, str) and target.partition("/")[0] == "#":
        result["$ref"] = root + target[1:]
    return result
