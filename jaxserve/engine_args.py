"""An engine's options as one mutable object, which is how vLLM's programs pass them around."""

from __future__ import annotations

import argparse
import dataclasses
from typing import Any, Self

from jaxserve import vllm_options
from jaxserve.config import EngineConfig
from jaxserve.flags import ENGINE_FIELDS, VLLM_FLAGS, add_engine_flags

_Fields: Any = dataclasses.make_dataclass(
    "_Fields",
    [
        ("model", Any),
        *[
            (field.name, Any, dataclasses.field(default=field.default, repr=field.repr))
            for field in ENGINE_FIELDS
        ],
        *[(name, Any, None) for name in vllm_options.ENGINE],
    ],
)
_FLAGS = ["model", *(field.name for field in ENGINE_FIELDS), *VLLM_FLAGS]


class EngineArgs(_Fields):
    """A dataclass of the arguments of `LLM`. They are checked now, and again when it is built."""

    def __init__(self, model: Any, **options: Any) -> None:
        EngineConfig.from_options(model, **options)
        super().__init__(model, **options)

    @staticmethod
    def add_cli_args(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        parser.add_argument("--model", help="hub name or folder")
        add_engine_flags(parser, as_arguments=True)
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> Self:
        """Takes the engine's options, and leaves the program's own."""
        return cls(**{name: getattr(args, name) for name in _FLAGS if name in args})


class AsyncEngineArgs(EngineArgs):
    """The same, under the name that goes with `AsyncLLM`."""
