"""Flags made from the fields of `EngineConfig` and `SamplingParams`, so that none is missed."""

from __future__ import annotations

import argparse
import dataclasses
from typing import Any

from jaxserve import flags
from jaxserve.sampling_params import SamplingParams, StructuredOutputsParams

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# --seed belongs to the engine, and seeds the requests through it.
_SAMPLING_FIELDS = [
    field
    for field in dataclasses.fields(SamplingParams)
    if field.name not in ("seed", "logits_processors", "output_kind")
]


def add_engine_options(parser: argparse.ArgumentParser) -> None:
    flags.add_engine_flags(parser)


def engine_options(args: argparse.Namespace) -> dict[str, Any]:
    """The engine options that were given, as keyword arguments for `LLM`."""
    return flags.given_vllm_options(args) | _given(args, flags.ENGINE_FIELDS)


def add_sampling_options(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sampling options")
    for field in _SAMPLING_FIELDS:
        flags.add_flag(group, field)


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
