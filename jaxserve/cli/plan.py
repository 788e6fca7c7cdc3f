"""`jaxserve plan MODEL`"""

from __future__ import annotations

import argparse

from jaxserve.cli import options
from jaxserve.config import EngineConfig


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="hub name or folder")
    options.add_engine_options(parser)


def run(args: argparse.Namespace) -> None:
    from jaxserve.models.weights.checkpoint import Checkpoint
    from jaxserve.runtime.runner import Runner

    config = EngineConfig.from_options(args.model, **options.engine_options(args))
    runner = Runner(config, Checkpoint.of(config))
    runner.executor.start_compiling()
    runner.planner.confirm()
    geometry = runner.geometry
    print(
        f"{config.model} on {geometry.device.device_kind}, {geometry.dtype}, "
        f"max_model_len={geometry.max_model_len}, {len(runner.executor.programs)} programs"
    )
    print(runner.planner.plan)
