"""`jaxserve bench MODEL`"""

from __future__ import annotations

import argparse
import dataclasses
import json
import time
from pathlib import Path

import numpy as np

from jaxserve.bench.workloads import WORKLOADS, Run
from jaxserve.cli import options
from jaxserve.llm import LLM
from jaxserve.models.checkpoint import Checkpoint


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", nargs="?", default=options.DEFAULT_MODEL, help="hub name or folder"
    )
    parser.add_argument("--only", help=f"comma-separated, from {', '.join(WORKLOADS)}")
    parser.add_argument("--passes", type=int, default=2, help="the best one counts (default: 2)")
    parser.add_argument("--shrink", type=int, default=1, help="divide all lengths by this")
    parser.add_argument("--out", type=Path, help="append one line of JSON for each figure")
    options.add_engine_options(parser)


def run(args: argparse.Namespace) -> None:
    if min(args.passes, args.shrink) < 1:
        raise ValueError("--passes and --shrink must be at least 1")
    names = args.only.split(",") if args.only else list(WORKLOADS)
    if unknown := [name for name in names if name not in WORKLOADS]:
        raise ValueError(f"--only: {unknown[0]!r} is not one of {', '.join(WORKLOADS)}")
    given = options.engine_options(args)
    model = Checkpoint.open(args.model, given.get("revision")).config
    with LLM(args.model, **{"max_model_len": min(8192, model.max_length)} | given) as llm:
        full = Run(llm, np.random.default_rng(0), model.vocab_size, args.shrink)
        for name in names:
            workload, longest = WORKLOADS[name]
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
