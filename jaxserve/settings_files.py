"""The JSON files that come with a checkpoint or an adapter, and the types of their fields."""

from __future__ import annotations

import contextlib
import json
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from jaxserve.checks import is_number, refuse

# Takes a field's name and value, and returns the value in its normal form or raises a ValueError.
Check = Callable[[str, Any], Any]
Fields = Mapping[str, Check]


def read_json(file: Path, fields: Fields | None = None) -> dict[str, Any]:
    """The file's object with `fields` checked, or an empty one if there is no such file."""
    if not file.is_file():
        return {}
    try:
        content = json.loads(file.read_bytes())  # Given bytes, it drops a byte order mark.
    except OSError as error:
        raise ValueError(f"{file} cannot be read: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{file} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{file} must hold a JSON object")
    with naming(file):
        return checked(content, fields or {})


def checked(settings: Mapping[str, Any], fields: Fields, prefix: str = "") -> dict[str, Any]:
    """A copy with `fields` in their normal form. Other keys are kept as they are."""
    normal = dict(settings)
    for name, check in fields.items():
        if name in settings:
            normal[name] = check(prefix + name, settings[name])
    return normal


@contextlib.contextmanager
def naming(source: Path | str) -> Iterator[None]:
    """Puts the file's name before a refusal of one of its fields."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"{source}: {error}") from None


def integer(low: float = -math.inf, high: float = math.inf) -> Check:
    """A whole float counts, since many writers of JSON have only one kind of number."""

    def check(field: str, value: Any) -> int:
        if not (_is_finite(value) and value == int(value) and low <= value <= high):
            refuse(field, value, f"an integer{_range(low, high)}")
        return int(value)

    return check


def number(low: float = -math.inf, high: float = math.inf) -> Check:
    def check(field: str, value: Any) -> float:
        if not (_is_finite(value) and low <= value <= high):
            refuse(field, value, f"a number{_range(low, high)}")
        return float(value)

    return check


def positive(high: float = math.inf) -> Check:
    def check(field: str, value: Any) -> float:
        if not (_is_finite(value) and 0 < value <= high):
            most = f" and at most {high:g}" if high < math.inf else ""
            refuse(field, value, f"a number above 0{most}")
        return float(value)

    return check


def flag(field: str, value: Any) -> bool:
    if value not in (True, False):
        refuse(field, value, "true or false")
    return bool(value)


def string(field: str, value: Any) -> str:
    if not isinstance(value, str):
        refuse(field, value, "a string")
    return value


def optional(inner: Check) -> Check:
    return lambda field, value: None if value is None else inner(field, value)


def list_of(inner: Check) -> Check:
    def check(field: str, values: Any) -> list[Any]:
        if not isinstance(values, list | tuple):
            refuse(field, values, "a list")
        return [inner(f"{field}[{index}]", value) for index, value in enumerate(values)]

    return check


def one_or_list_of(inner: Check) -> Check:
    def check(field: str, value: Any) -> Any:
        return (list_of(inner) if isinstance(value, list | tuple) else inner)(field, value)

    return check


def dict_of(inner: Check) -> Check:
    """An object whose keys are data, and whose values are all of one type."""

    def check(field: str, values: Any) -> dict[str, Any]:
        entries = section({})(field, values).items()
        return {key: inner(f"{field}[{key!r}]", value) for key, value in entries}

    return check


def section(fields: Fields) -> Check:
    """An object with fields of its own."""

    def check(field: str, values: Any) -> dict[str, Any]:
        if not isinstance(values, Mapping):
            refuse(field, values, "an object")
        return checked(values, fields, prefix=f"{field}.")

    return check


def _is_finite(value: Any) -> bool:
    # `math.isfinite` would raise on an integer that is too large for a float.
    return is_number(value) and -1e300 < value < 1e300


def _range(low: float, high: float) -> str:
    if high < math.inf:
        return f" from {low:.12g} to {high:.12g}"
    return f" of at least {low:.12g}" if low > -math.inf else ""
