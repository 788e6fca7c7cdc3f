"""The command line. Each subcommand is a module with `add_arguments(parser)` and `run(args)`."""

from __future__ import annotations

import argparse
import importlib
import logging
import sys
from collections.abc import Sequence

from jaxserve import EngineError, __version__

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
    parser = argparse.ArgumentParser(prog="jaxserve", description="LLM inference in JAX.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        # Only the chosen command is imported, so that none pays for another's libraries.
        if name in argv[:1]:
            module = importlib.import_module(f"{__name__}.{name}")
            module.add_arguments(command)
            command.set_defaults(run=module.run)
    args = parser.parse_args(argv)

    logging.basicConfig(format="%(message)s")
    logging.getLogger("jaxserve").setLevel(logging.INFO)
    try:
        args.run(args)
    except (ValueError, OSError, EngineError) as error:
        sys.exit(f"jaxserve: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
