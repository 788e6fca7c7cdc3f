"""Measures the engine beside PyTorch on one card: sleep, wake, and new weights.

    python benchmarks/colocate.py MODEL [--load-format dummy] [engine flags]

Every figure is one JSON line. Memory is the whole card's by the driver's count, so run it alone.
"""

import argparse
import contextlib
import json
import statistics
import time
import traceback

import jax
import numpy as np
import torch

from jaxserve import LLM, SamplingParams
from jaxserve.cli import options

GIB = 2**30
compilations = []


def report(name, **figures):
    print(json.dumps({"name": name, **figures}), flush=True)


def timed(function, *arguments):
    start = time.perf_counter()
    function(*arguments)
    return round(time.perf_counter() - start, 3)


def used_gib():
    free, total = torch.cuda.mem_get_info()
    return round((total - free) / GIB, 3)


def logprobs(llm):
    llm.reset_prefix_cache()
    params = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, prompt_logprobs=0)
    [output] = llm.generate({"prompt_token_ids": list(range(10, 110))}, params, use_tqdm=False)
    return [next(iter(entry.values())).logprob for entry in output.prompt_logprobs[1:]]


def sleep_cycles(llm, cycles):
    """PyTorch takes all but half a GiB of the card whenever the engine sleeps."""
    expected, rows, same = logprobs(llm), [], []
    for _ in range(cycles):
        awake, sleep_s, asleep = used_gib(), timed(llm.sleep), used_gib()
        taken = torch.empty(torch.cuda.mem_get_info()[0] - GIB // 2, dtype=torch.uint8, device=0)
        taken_gib = round(len(taken.fill_(255)) / GIB, 2)
        del taken
        torch.cuda.empty_cache()
        rows.append((awake, asleep, taken_gib, sleep_s, timed(llm.wake_up)))
        same.append(logprobs(llm) == expected)
    awake, asleep, taken_gib, sleep_s, wake_s = zip(*rows, strict=True)
    report("memory", awake_gib=awake, asleep_gib=asleep, torch_took_gib=taken_gib)
    report("answers after waking", unchanged=sum(same), of=cycles)
    report("first sleep and wake", sleep_s=sleep_s[0], wake_s=wake_s[0])
    report(
        "later sleep and wake, median",
        sleep_s=statistics.median(sleep_s[1:]),
        wake_s=statistics.median(wake_s[1:]),
        slowest_cycle_s=max(np.add(sleep_s, wake_s)[1:]).round(3),
    )


def random_tensors(shapes):
    """The same ones each time."""
    torch.manual_seed(0)
    for name, shape in shapes.items():
        tensor = torch.empty(shape, dtype=torch.bfloat16, device=0)
        yield name, tensor.normal_(len(shape) == 1, 0.02)


def updates(llm, shapes):
    """As a colocated trainer makes them, with the pages asleep to leave it room."""

    def resume():
        weights.clear()
        torch.cuda.empty_cache()
        llm.wake_up()
        return logprobs(llm)

    before = logprobs(llm)
    llm.sleep()
    weights = dict(random_tensors(shapes))
    llm.wake_up(["weights"])
    seconds = [timed(llm.load_weights, weights) for _ in range(3)]
    report("update from torch", gib=sum(x.nbytes for x in weights.values()) / GIB, seconds=seconds)
    as_float32 = ((name, tensor.float()) for name, tensor in weights.items())
    report("update from torch, float32", seconds=timed(llm.load_weights, as_float32))
    as_jax = ((name, jax.numpy.from_dlpack(tensor.float())) for name, tensor in weights.items())
    report("update from JAX, float32", seconds=timed(llm.load_weights, as_jax))
    expected = resume()
    assert expected != before and np.isfinite(expected).all()
    report("sleep and wake after an update", sleep_s=timed(llm.sleep), wake_s=timed(llm.wake_up))
    assert logprobs(llm) == expected

    sleep_s, asleep = timed(llm.sleep, 2), used_gib()
    weights = dict(random_tensors(shapes))
    wake_s = timed(llm.wake_up, ["weights"])
    load_s = timed(lambda: [llm.load_weights([pair]) for pair in weights.items()])
    report("level 2", asleep_gib=asleep, sleep_s=sleep_s, wake_weights_s=wake_s, load_s=load_s)
    assert resume() == expected


def streamed(llm, shapes):
    """For a model that fits the card only once: each tensor is drawn just before it is sent."""

    for _ in range(2):
        sleep_s, asleep = timed(llm.sleep, 2), used_gib()
        wake_s = timed(llm.wake_up, ["weights"])
        load_s = timed(llm.load_weights, random_tensors(shapes))
        torch.cuda.empty_cache()
        wake_s = round(wake_s + timed(llm.wake_up), 3)
        report("streamed", asleep_gib=asleep, sleep_s=sleep_s, wake_s=wake_s, load_s=load_s)
        assert np.isfinite(logprobs(llm)).all()


def lora(llm, shapes, rank=16):
    """An adapter on every linear layer of the decoder."""
    expected, adapter = logprobs(llm), {}
    for name, shape in shapes.items():
        if name.endswith("proj.weight"):
            module = name.removesuffix(".weight")
            adapter[f"{module}.lora_A.weight"] = 0.02 * torch.randn(rank, shape[1])
            adapter[f"{module}.lora_B.weight"] = 0.02 * torch.randn(shape[0], rank)
    seconds = [timed(llm.merge_lora, adapter, {"lora_alpha": rank}) for _ in range(2)]
    report("merge LoRA", rank=rank, seconds=seconds)
    assert logprobs(llm) != expected
    llm.merge_lora(None)
    assert logprobs(llm) == expected


@contextlib.contextmanager
def part(name):
    """One failure should not cost the other figures."""
    before = len(compilations)
    try:
        yield
    except Exception:
        traceback.print_exc()
        report(name, failed=True)
    report(name, compilations=len(compilations) - before)


def note_compilation(event, seconds, **_):
    if event.endswith("backend_compile_duration"):
        compilations.append(seconds)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--cycles", type=int, default=20)
    parts = ["cycles", "updates", "streamed"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts[:2])
    parser.add_argument("--lora", action="store_true", help="also time merging an adapter")
    options.add_engine_options(parser)
    args = parser.parse_args(argv)

    jax.monitoring.register_event_duration_secs_listener(note_compilation)
    torch.ones(1, device=0)
    report("PyTorch alone", card=torch.cuda.get_device_name(), used_gib=used_gib())
    start = time.perf_counter()
    llm = LLM(args.model, **options.engine_options(args) | {"enable_sleep_mode": True})
    report("start", seconds=round(time.perf_counter() - start, 1))
    shapes = llm.get_weight_shapes()
    measures = {
        "cycles": lambda: sleep_cycles(llm, args.cycles),
        "updates": lambda: updates(llm, shapes),
        "streamed": lambda: streamed(llm, shapes),
        "LoRA": lambda: lora(llm, shapes),
    }
    for name in args.parts + ["LoRA"] * args.lora:
        with part(name):
            torch.cuda.empty_cache()
            llm.wake_up()
            measures[name]()


if __name__ == "__main__":
    main()
