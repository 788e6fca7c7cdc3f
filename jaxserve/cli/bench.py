"""`jaxserve bench MODEL`"""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
import time
from pathlib import Path
from typing import Any

import numpy as np

from jaxserve.bench import arrivals, vision
from jaxserve.bench.figures import describe_throughput, describe_waits, of_fastest
from jaxserve.bench.workloads import WORKLOADS, Run, Workload
from jaxserve.cli import options
from jaxserve.config import EngineConfig
from jaxserve.llm import LLM
from jaxserve.models.weights.checkpoint import Checkpoint

_DEFAULT_REQUESTS = 256
_NEED_A_TOKENIZER = ("rollout_bad_words", "mixed", "schema", *vision.NAMES)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", nargs="?", default=options.DEFAULT_MODEL, help="hub name or folder"
    )
    names = ", ".join([*WORKLOADS, *arrivals.WORKLOADS, *vision.NAMES])
    parser.add_argument("--only", help=f"comma-separated, from {names}")
    parser.add_argument("--passes", type=int, default=2, help="the best one counts (default: 2)")
    parser.add_argument("--shrink", type=int, default=1, help="divide all lengths by this")
    parser.add_argument("--out", type=Path, help="append one line of JSON for each figure")
    add = parser.add_argument_group("against a server").add_argument
    add("--url", help="stream the throughput workload from this server")
    add(
        "--requests",
        type=int,
        default=_DEFAULT_REQUESTS,
        help="in each pass (default: %(default)s)",
    )
    add("--concurrency", type=int, help="most requests at a time (default: all)")
    add("--api-key", help="(default: $JAXSERVE_API_KEY)")
    options.add_engine_options(parser)


def run(args: argparse.Namespace) -> None:
    if min(args.passes, args.shrink) < 1:
        raise ValueError("--passes and --shrink must be at least 1")
    if args.url:
        return _load_server(args)
    if args.requests != _DEFAULT_REQUESTS or args.concurrency or args.api_key:
        raise ValueError("--requests, --concurrency and --api-key need --url")
    given = options.engine_options(args)
    model = Checkpoint.of(EngineConfig.from_options(args.model, **given)).config
    workloads = WORKLOADS | arrivals.WORKLOADS
    known = [*workloads, *(vision.NAMES if model.vision else ())]
    names = args.only.split(",") if args.only else known
    for name in names:
        if name not in known:
            raise ValueError(f"--only: {name!r} is not one of {', '.join(known)}")
    given.setdefault("max_model_len", min(8192, model.max_length))
    with LLM(args.model, **given) as llm:
        full = Run(llm, np.random.default_rng(0), model.vocab_size, args.shrink)
        if model.vision:
            full.reserved = model.vision.reserved_token_ids
            if set(names) & set(vision.NAMES):
                workloads |= vision.vision_workloads(full, model.vision)
        for name in names:
            lacking = _lacking(name, workloads[name], full)
            if lacking:
                print(f"{name:<18} skipped: it needs {lacking}")
                continue
            figures = _measure(workloads[name], full, args.passes)
            print(_describe(name, figures), flush=True)
            _save({"model": args.model, "name": name, **figures}, args.out)


def _lacking(name: str, workload: Workload, full: Run) -> str | None:
    """What this engine would need to run the workload."""
    config = full.llm.engine_config
    if full.length(workload.longest) > full.llm.max_model_len:
        return f"max_model_len={full.length(workload.longest)}"
    if name in _NEED_A_TOKENIZER and config.skip_tokenizer_init:
        return "a tokenizer"
    if name == "mixed" and config.max_logprobs < 5:
        return "max_logprobs=5"
    if name in arrivals.WORKLOADS and config.spans_processes:
        return "one process to drive all the devices"
    return None


def _measure(workload: Workload, full: Run, passes: int) -> dict[str, Any]:
    """Warms up on a smaller run, and gives the figures of the fastest pass."""
    workload.run(dataclasses.replace(full, shrink=8 * full.shrink))
    outcomes = []
    seconds = []
    for _ in range(passes):
        start = time.perf_counter()
        outcomes.append(workload.run(full))
        seconds.append(time.perf_counter() - start)
    return of_fastest(outcomes, seconds)


def _describe(name: str, figures: dict[str, Any]) -> str:
    summary = f"{name:<18} {describe_throughput(figures)}"
    return "\n  ".join([summary, *describe_waits(figures)])


def _load_server(args: argparse.Namespace) -> None:
    from jaxserve.bench import http

    if options.engine_options(args) or args.only not in (None, "throughput"):
        raise ValueError("--url runs only the throughput workload, and takes no engine options")
    if args.model != options.DEFAULT_MODEL:
        raise ValueError("--url measures the model that the server has, and takes no other")
    if args.requests < 1 or (args.concurrency is not None and args.concurrency < 1):
        raise ValueError("--requests and --concurrency must be at least 1")
    figures = http.measure(
        args.url,
        requests=args.requests,
        concurrency=args.concurrency,
        passes=args.passes,
        shrink=args.shrink,
        api_key=args.api_key or os.environ.get("JAXSERVE_API_KEY"),
    )
    print(http.describe(figures))
    _save(figures, args.out)


def _save(figures: dict[str, Any], out: Path | None) -> None:
    if out:
        with out.open("a") as file:
            print(json.dumps(figures), file=file)
