"""Arguments whose strings are written without quotes, so that only a schema gives their type."""

from __future__ import annotations

import ast
import json
from typing import Any

from jaxserve.text.tools.schemas import moved

ANNOTATIONS = {"title", "description", "default", "examples", "deprecated", "$schema", "$comment"}
_TYPES = {
    str: {"string"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"integer", "number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}
_MOST_CASES = 256  # bounds the walk through references, which may form a circle


class Parameter:
    """One of the properties in the schema of a function's arguments, which may be malformed."""

    def __init__(self, arguments: dict[str, Any], name: str) -> None:
        properties = arguments.get("properties")
        self._arguments = arguments
        self._own = properties.get(name, {}) if isinstance(properties, dict) else {}
        self._cases, self._is_union = _cases(self._own, arguments)
        self._types = {kind for case in self._cases for kind in _types(case)}

    @property
    def schema(self) -> dict[str, Any]:
        """Its own, with all that it refers to."""
        root = "#/$defs/arguments"
        definitions = {"arguments": moved(self._arguments, root)}
        return {"allOf": [moved(self._own, root)], "$defs": definitions}

    @property
    def is_bare(self) -> bool:
        """Whether it is free text or a choice of texts, or else null. Other values are JSON."""
        keywords = {keyword for case in self._cases for keyword in case} - ANNOTATIONS
        is_simple = self._is_union and keywords <= {"type", "enum", "const"}
        return is_simple and self._types <= {"string", "null"} and self._types != {"null"}

    @property
    def choices(self) -> list[str] | None:
        """The texts that a bare value may be. None stands for any."""
        choices = []
        for case in self._cases:
            values = [None] if case.get("type") == "null" else _listed(case)
            if not values:
                return None
            choices += ["null" if value is None else value for value in values]
        return choices

    def read(self, text: str) -> Any:
        """What is no value of the right type stays text, for the caller to judge."""
        if self.is_bare:
            return None if "null" in self._types and text in ("null", "None") else text
        # Qwen3.5's template writes `True` and `None`, so the model does too.
        for parse in (json.loads, ast.literal_eval):
            try:
                # NaN, and Python's sets and bytes, have no JSON.
                value = json.loads(json.dumps(parse(text), allow_nan=False))
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
            if value is None and "string" not in self._types:
                return None
            if not self._types or self._types & _TYPES[type(value)]:
                return value
        return text


def _cases(schema: Any, root: dict[str, Any]) -> tuple[list[dict[str, Any]], bool]:
    """The schemas that one is made of, and whether it allows just what any one of them does."""
    waiting = [schema]
    cases = []
    is_union = True
    for _ in range(_MOST_CASES):
        if not waiting:
            break
        case = waiting.pop(0)
        if not isinstance(case, dict):
            is_union = False
            continue
        parts = [_target(case["$ref"], root)] if "$ref" in case else []
        for keyword in ("anyOf", "oneOf", "allOf"):
            parts += case[keyword] if isinstance(case.get(keyword), list) else []
        if parts:
            is_union &= case.keys() - ANNOTATIONS in ({"anyOf"}, {"$ref"})
            waiting += parts
        if not parts or _types(case):
            cases.append(case)
    return cases, is_union and not waiting


def _target(reference: Any, root: dict[str, Any]) -> Any:
    found: Any = root
    for key in str(reference).split("/")[1:]:
        found = found.get(key) if isinstance(found, dict) else None
    return found


def _listed(case: dict[str, Any]) -> list[Any]:
    values = [case["const"]] if "const" in case else case.get("enum")
    return values if isinstance(values, list) else []


def _types(case: dict[str, Any]) -> set[str]:
    if values := _listed(case):
        return {kind for value in values for kind in _TYPES[type(value)]}
    named = case.get("type", [])
    return {str(kind) for kind in (named if isinstance(named, list) else [named])}
