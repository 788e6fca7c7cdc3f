"""`jaxserve bench MODEL`"""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
import time
from pathlib import Path

import numpy as np

from jaxserve.bench import vision
from jaxserve.bench.workloads import WORKLOADS, Run
from jaxserve.cli import options
from jaxserve.llm import LLM
from jaxserve.models.weights.checkpoint import Checkpoint


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", nargs="?", default=options.DEFAULT_MODEL, help="hub name or folder"
    )
    names = ", ".join([*WORKLOADS, *vision.NAMES])
    parser.add_argument("--only", help=f"comma-separated, from {names}")
    parser.add_argument("--passes", type=int, default=2, help="the best one counts (default: 2)")
    parser.add_argument("--shrink", type=int, default=1, help="divide all lengths by this")
    parser.add_argument("--out", type=Path, help="append one line of JSON for each figure")
    add = parser.add_argument_group("against a server").add_argument
    add("--url", help="stream the throughput workload from this server")
    add("--requests", type=int, default=256, help="in each pass (default: 256)")
    add("--concurrency", type=int, help="most requests at a time (default: all)")
    add("--api-key", help="(default: $JAXSERVE_API_KEY)")
    options.add_engine_options(parser)


def run(args: argparse.Namespace) -> None:
    if min(args.passes, args.shrink) < 1:
        raise ValueError("--passes and --shrink must be at least 1")
    if args.url:
        return _load_server(args)
    if args.requests != 256 or args.concurrency or args.api_key:
        raise ValueError("--requests, --concurrency and --api-key need --url")
    given = options.engine_options(args)
    model = Checkpoint.open(args.model, given.get("revision")).config
    known = [*WORKLOADS, *(vision.NAMES if model.vision else ())]
    names = args.only.split(",") if args.only else known
    if unknown := [name for name in names if name not in known]:
        raise ValueError(f"--only: {unknown[0]!r} is not one of {', '.join(known)}")
    with LLM(args.model, **{"max_model_len": min(8192, model.max_length)} | given) as llm:
        full = Run(llm, np.random.default_rng(0), model.vocab_size, args.shrink)
        workloads = dict(WORKLOADS)
        if model.vision:
            full.reserved = model.vision.reserved_token_ids
            if set(names) & set(vision.NAMES):
                workloads |= vision.vision_workloads(full, model.vision)
        for name in names:
            workload, longest = workloads[name]
            if full.length(longest) > llm.max_model_len:
                print(f"{name:<18} skipped: it needs max_model_len={full.length(longest)}")
                continue
            workload(dataclasses.replace(full, shrink=8 * args.shrink))
            seconds = []
            for _ in range(args.passes):
                start = time.perf_counter()
                tokens = workload(full)
                seconds.append(round(time.perf_counter() - start, 4))
            rate = round(tokens / min(seconds))
            print(
                f"{name:<18} {rate:>9,} tokens/s  ({tokens:,} in {min(seconds):.2f} s)", flush=True
            )
            if args.out:
                figure = dict(name=name, tokens=tokens, seconds=seconds, best_per_s=rate)
                with args.out.open("a") as file:
                    print(json.dumps({"model": args.model, **figure}), file=file)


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
    if args.out:
        with args.out.open("a") as file:
            print(json.dumps(figures), file=file)
