"""Flags made from the fields of `EngineConfig` and `SamplingParams`, so that none is missed."""

from __future__ import annotations

import argparse
import dataclasses
import json
from typing import Any

from jaxserve.config import CHOICES, WITHOUT_EFFECT, EngineConfig
from jaxserve.sampling_params import SamplingParams, StructuredOutputsParams

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_ENGINE_FIELDS = [field for field in dataclasses.fields(EngineConfig) if field.name != "model"]
# --seed belongs to the engine, and seeds the requests through it.
_SAMPLING_FIELDS = [
    field
    for field in dataclasses.fields(SamplingParams)
    if field.name not in ("seed", "logits_processors", "output_kind")
]


def add_engine_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("engine options")
    for field in _ENGINE_FIELDS:
        _add_flag(group, field)
    for name in WITHOUT_EFFECT:
        form: dict[str, Any] = {"type": float} if name == "swap_space" else {"action": "store_true"}
        group.add_argument(_flag(name), help="accepted from vLLM; has no effect", **form)


def engine_options(args: argparse.Namespace) -> dict[str, Any]:
    """The engine options that were given, as keyword arguments for `LLM`."""
    return _given(args, _ENGINE_FIELDS)


def add_sampling_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sampling options")
    for field in _SAMPLING_FIELDS:
        _add_flag(group, field)


def sampling_params(args: argparse.Namespace, **defaults: Any) -> SamplingParams:
    given = _given(args, _SAMPLING_FIELDS)
    if "structured_outputs" in given:
        try:
            given["structured_outputs"] = StructuredOutputsParams(**given["structured_outputs"])
        except TypeError as error:
            raise ValueError(f"--structured-outputs: {error}") from None
    return SamplingParams(**defaults | given)


def _given(args: argparse.Namespace, fields: list[dataclasses.Field[Any]]) -> dict[str, Any]:
    return {field.name: getattr(args, field.name) for field in fields if field.name in args}


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _add_flag(group: Any, field: dataclasses.Field[Any]) -> None:
    kind = str(field.type).removesuffix(" | None")
    scalars = {"int": int, "float": float, "str": str}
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
    group.add_argument(_flag(field.name), default=argparse.SUPPRESS, help=text, **form)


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
