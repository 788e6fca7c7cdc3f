"""Command-line flags made from the fields of a dataclass, in the spellings that vLLM takes too."""

from __future__ import annotations

import argparse
import dataclasses
import decimal
import json
import re
import sys
from collections.abc import Callable
from typing import Any

from jaxserve import vllm_options
from jaxserve.config import CHOICES, EngineConfig

ENGINE_FIELDS = [field for field in dataclasses.fields(EngineConfig) if field.name != "model"]
# vLLM's `add_cli_args` leaves these two names to the program.
VLLM_FLAGS = [name for name in vllm_options.ENGINE if name not in ("chat_template", "task")]

_SHORT = {
    "tensor_parallel_size": ["-tp"],
    "pipeline_parallel_size": ["-pp"],
    "data_parallel_size": ["-dp"],
}
_MULTIPLES = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}


class FlexibleArgumentParser(argparse.ArgumentParser):
    """Takes `--max_model_len` for `--max-model-len`."""

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        words = sys.argv[1:] if args is None else args
        return super().parse_known_args([self._dashed(word) for word in words], namespace)

    def _dashed(self, word: str) -> str:
        name, equals, value = word.partition("=")
        dashed = name.replace("_", "-")
        is_flag = name.startswith("--") and dashed in self._option_string_actions
        return f"{dashed}{equals}{value}" if is_flag else word


def add_engine_flags(parser: argparse.ArgumentParser, as_arguments: bool = False) -> None:
    """Adds a flag for each of our engine options, and a hidden one for each of vLLM's.

    With `as_arguments`, the namespace gets every option under its name, ready for `LLM`. Otherwise
    it gets only those of our own that were given, and `given_vllm_options` reads vLLM's from it.
    """
    group = parser.add_argument_group("engine options")
    for field in ENGINE_FIELDS:
        add_flag(group, field, field.default if as_arguments else argparse.SUPPRESS)
    for name in VLLM_FLAGS:
        if _flag(name) in parser._option_string_actions:
            continue  # The command has a flag of its own by this name.
        kind = vllm_options.ENGINE[name].kind
        form: dict[str, Any] = {"type": {int: _integer, dict: _json}.get(kind, kind)}
        if kind is bool:
            form = {"action": argparse.BooleanOptionalAction, "default": False}
        destination = name if as_arguments else f"vllm_{name}"
        group.add_argument(*_spellings(name), dest=destination, help=argparse.SUPPRESS, **form)


def given_vllm_options(args: argparse.Namespace) -> dict[str, Any]:
    values = {name: getattr(args, f"vllm_{name}", None) for name in VLLM_FLAGS}
    return {
        name: value for name, value in values.items() if value is not None and value is not False
    }


def add_flag(group: Any, field: dataclasses.Field[Any], default: Any = argparse.SUPPRESS) -> None:
    kind = str(field.type).removesuffix(" | None")
    scalars: dict[str, Callable[[str], Any]] = {"int": _integer, "float": float, "str": str}
    form: dict[str, Any]
    if field.name == "devices":
        form = {"type": _devices}
    elif kind == "bool":
        form = {"action": argparse.BooleanOptionalAction}
    elif kind in scalars:
        form = {"type": scalars[kind], "metavar": kind.upper()}
        if field.name in CHOICES:
            form["metavar"] = "|".join(map(str, CHOICES[field.name]))
    elif "list[" in kind:
        element = int if "list[int]" in kind else str
        form = {"type": element, "action": "extend", "nargs": "+", "metavar": "ITEM"}
    else:
        form = {"type": _json, "metavar": "JSON"}
    # A sampling option's default depends on the command, so only the engine's are shown.
    text = field.metadata.get("help")
    if text and field.default is not None:
        text += f" (default: {field.default})"
    group.add_argument(*_spellings(field.name), default=default, help=text, **form)


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _spellings(name: str) -> list[str]:
    return [_flag(name), *_SHORT.get(name, ())]


def _integer(text: str) -> int:
    """Also 32k, which is 32,000, and 32K, which is 32,768."""
    scaled = re.fullmatch(r"([0-9]+(?:\.[0-9]+)?)([kmgKMG])", text)
    if scaled:
        return int(decimal.Decimal(scaled[1]) * _MULTIPLES[scaled[2]])
    try:
        return int(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not an integer like 512 or 32k") from None


def _devices(text: str) -> str | list[int]:
    try:
        return text if text in ("cpu", "gpu") else [int(number) for number in text.split(",")]
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not cpu, gpu or numbers like 0,1") from None


def _json(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not JSON ({error})") from None
