"""Sends mixed requests through a tiny model in a small pool, and checks that nothing is left.

python benchmarks/soak.py [--requests 100000] [--seed 0] [--model dense|window|recurrent] [--drafts]

With --drafts, some requests are sent again to an engine without, which must answer alike.
"""

from __future__ import annotations

import argparse
import gc
import json
import os
import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers

from jaxserve import BeamSearchParams, SamplingParams
from jaxserve.config import EngineConfig
from jaxserve.core.request import Request
from jaxserve.engine.engine import Engine

VOCAB, EOS, IN_ENGINE = 128, 0, 48
MODEL = dict(
    model_type="llama",
    architectures=["LlamaForCausalLM"],
    vocab_size=VOCAB,
    hidden_size=16,
    intermediate_size=16,
    num_hidden_layers=1,
    num_attention_heads=1,
    num_key_value_heads=1,
    max_position_embeddings=256,
    eos_token_id=EOS,
)
POOL = dict(block_size=16, num_gpu_blocks_override=48, max_num_seqs=64, max_num_batched_tokens=64)
DRAFTS = {"method": "ngram", "num_speculative_tokens": 3}


@dataclass(frozen=True)
class Variant:
    model: dict[str, Any] = field(default_factory=dict)
    pool: dict[str, Any] = field(default_factory=dict)
    stems: tuple[int, ...] = (0, 16, 32)  # the lengths of what prompts have in common


VARIANTS = {
    "dense": Variant(),
    "window": Variant(
        dict(model_type="mistral", architectures=["MistralForCausalLM"], sliding_window=8),
        dict(max_num_seqs=4),
        stems=(0, 32, 192),
    ),
    "recurrent": Variant(
        dict(
            model_type="qwen3_5_text",
            architectures=["Qwen3_5ForCausalLM"],
            num_hidden_layers=2,
            layer_types=["linear_attention", "full_attention"],
            head_dim=16,
            linear_num_key_heads=1,
            linear_num_value_heads=1,
            linear_key_head_dim=8,
            linear_value_head_dim=8,
        )
    ),
}


@dataclass(frozen=True)
class Reading:
    """Taken while the engine is idle."""

    requests: int
    resident_bytes: int
    python_blocks: int
    device_bytes: int


def build_engine(variant: Variant, **options: Any) -> Engine:
    """Random weights, and a tokenizer whose words are w0, w1 and so on."""
    tokenizer = Tokenizer(models.WordLevel({f"w{i}": i for i in range(VOCAB)}, "w1"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    settings = {"tokenizer_class": "PreTrainedTokenizerFast"}
    options |= dict(POOL | variant.pool, load_format="dummy", devices="cpu", max_logprobs=2, seed=0)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(MODEL | variant.model))
        Path(folder, "tokenizer_config.json").write_text(json.dumps(settings))
        tokenizer.save(f"{folder}/tokenizer.json")
        engine = Engine(EngineConfig.from_options(folder, **options))
    # Dummy weights are so small that every context would give the same logprobs.
    rng = np.random.default_rng(0)
    shapes = {name: tensor.shape for name, tensor in engine.read_weights().items()}
    engine.load_weights({name: rng.normal(0, 0.5, shape) for name, shape in shapes.items()})
    engine.runner.executor.warm_up()
    return engine


def random_requests(engine: Engine, stems: tuple[int, ...], rng: random.Random) -> list[Request]:
    """One request, or two with equal prompts. Prompts often start alike."""
    stem = [rng.randrange(1, 8)] * rng.choice(stems)
    prompt = {"prompt_token_ids": stem + rng.choices(range(VOCAB), k=rng.choice([1, 2, 3, 15]))}
    words = rng.choice([None, [f"w{rng.randrange(1, VOCAB)}", "w5 w6"]])
    stop = rng.choice([None, "w9"])
    params: SamplingParams | BeamSearchParams
    if rng.random() < 0.15:
        params = BeamSearchParams(rng.randint(2, 4), rng.randint(1, 3), bad_words=words, stop=stop)
    else:
        params = SamplingParams(
            n=rng.choice([1, 1, 2, 4]),
            max_tokens=rng.choice([0, 1, 2, 3, 4, 20]),
            seed=rng.randrange(2**31),
            top_k=rng.choice([0, 20, 100]),
            bad_words=words,
            logit_bias=rng.choice([None, {EOS: 4}]),
            stop=stop,
            allowed_token_ids=rng.choice([None, None, list(range(20)), [2, 3]]),
            repetition_penalty=rng.choice([1, 1, 1.1]),
            logprobs=rng.choice([None, 2]),
            prompt_logprobs=rng.choice([None, None, 0, 2]),
        )
    copies = rng.choice([1, 1, 1, 2])
    return engine.prepare([prompt] * copies, [params] * copies)


def stage(engine: Engine, request: Request) -> str:
    first = request.sequences[0]
    if request.unfinished < len(request.sequences):
        return "partly finished"
    if first in engine.scheduler.waiting:
        return "queued" if request.cached_tokens is None else "preempted"
    return "in prefill" if first.computed < request.prompt.length else "in decode"


def send(
    engine: Engine, stems: tuple[int, ...], count: int, rng: random.Random, endings: Counter[str]
) -> list[Request]:
    """Keeps the engine full until `count` requests have ended, aborting some on the way.

    Returns a tenth of those that sampled to their end.
    """
    kept = []
    while count or engine.busy:
        for _ in range(IN_ENGINE - engine.stats().requests):
            if count:
                requests = random_requests(engine, stems, rng)[:count]
                engine.add(requests)
                count -= len(requests)
        for request in engine.step():
            if request.finished:
                (engine.beam_output if request.beams else engine.output)(request)
                endings[str(request.sequences[0].finish_reason)] += 1
                if not request.beams and rng.random() < 0.1:
                    kept.append(request)
        for request in engine.scheduler.requests():
            if rng.random() < 0.015:
                endings[f"aborted {stage(engine, request)}"] += 1
                engine.abort(request)
        engine.scheduler.audit()
    return kept


def compare(engine: Engine, plain: Engine, requests: list[Request]) -> None:
    prompts = [request.prompt.tokens.tolist() for request in requests]
    repeats = plain.prepare(prompts, [request.params for request in requests])
    plain.add(repeats)
    while plain.busy:
        plain.step()
    for request, repeat in zip(requests, repeats, strict=True):
        pairs = zip(engine.output(request).outputs, plain.output(repeat).outputs, strict=True)
        for sample, expected in pairs:
            assert sample.token_ids == expected.token_ids, "drafts changed a token"
            if expected.logprobs:
                assert np.allclose(sample.logprobs.values, expected.logprobs.values, atol=1e-4)


def soak(engine: Engine, args: argparse.Namespace, endings: Counter[str]) -> Iterator[Reading]:
    """Sends the requests in ten rounds. After each, every page must be free."""
    rng = random.Random(args.seed)
    variant = VARIANTS[args.model]
    plain = build_engine(variant) if args.drafts else None
    for part in range(1, 11):
        count = args.requests * part // 10 - endings.total()
        finished = send(engine, variant.stems, count, rng, endings)
        if plain:
            compare(engine, plain, finished)
        del finished
        stats = engine.stats()
        assert stats.requests == stats.pages_in_use == 0, stats
        gc.collect()
        assert not any(type(thing) is Request for thing in gc.get_objects()), "a request lives on"
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        device = sum(array.nbytes for array in jax.live_arrays())
        yield Reading(endings.total(), resident, sys.getallocatedblocks(), device)


def check_flat(readings: list[Reading]) -> None:
    """The first rounds fill caches. From then on, less than one object may stay for a request."""
    start, end = readings[2], readings[-1]
    assert end.device_bytes == start.device_bytes, "device memory grew"
    kept = end.python_blocks - start.python_blocks
    requests = end.requests - start.requests
    assert kept < requests / 2, f"{kept} objects stayed; caches fill only in thousands of requests"
    assert end.resident_bytes - start.resident_bytes < 32 * 2**20, "host memory grew"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--model", choices=VARIANTS, default="dense")
    parser.add_argument("--drafts", action="store_true")
    args = parser.parse_args()
    engine = build_engine(VARIANTS[args.model], speculative_config=DRAFTS if args.drafts else None)
    assert bool(engine.runner.geometry.frames) == (args.model == "window")
    started, readings, endings = time.perf_counter(), [], Counter[str]()
    for reading in soak(engine, args, endings):
        print(reading, flush=True)
        readings.append(reading)
    print(dict(sorted(endings.items())), engine.stats(), sep="\n")
    check_flat(readings)
    print(f"Nothing was left behind ({time.perf_counter() - started:.0f} s).")


if __name__ == "__main__":
    main()
