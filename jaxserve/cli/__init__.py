"""The command line. Each subcommand is a module with `add_arguments(parser)` and `run(args)`."""

from __future__ import annotations

import argparse
import importlib
import logging
import sys
from collections.abc import Sequence

from jaxserve import EngineError, FlexibleArgumentParser, __version__

COMMANDS = {
    "generate": "complete a prompt",
    "chat": "talk to a model in the terminal",
    "serve": "start the OpenAI-compatible server",
    "plan": "print the memory plan, without loading weights",
    "convert": "write a model as an orbax checkpoint",
    "bench": "time the standard workloads, in process or against a server",
}


def main(argv: Sequence[str] | None = None) -> None:
    argv = sys.argv[1:] if argv is None else argv
    parser = FlexibleArgumentParser(prog="jaxserve", description="LLM inference in JAX.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        # Only the chosen command is imported, so that none pays for another's libraries.
        if name in argv[:1]:
            module = importlib.import_module(f"{__name__}.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    args = parser.parse_args(_with_model_first(argv))

    logging.basicConfig(format="%(message)s")
    logging.getLogger("jaxserve").setLevel(logging.INFO)
    try:
        args.run(args)
    except (ValueError, OSError, EngineError) as error:
        sys.exit(f"jaxserve: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def _with_model_first(argv: Sequence[str]) -> Sequence[str]:
    """Takes `--model MODEL`, as vLLM does, where the model is the command's first argument."""
    if not argv or argv[0] not in ("serve", "plan", "bench"):
        return argv
    parser = argparse.ArgumentParser(f"jaxserve {argv[0]}", add_help=False, allow_abbrev=False)
    parser.add_argument("--model")
    found, rest = parser.parse_known_args(argv[1:])
    return argv if found.model is None else [argv[0], found.model, *rest]
