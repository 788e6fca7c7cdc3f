"""Times a layer's FP8 products on a Hopper GPU: the likeliest blocks for each, beside cuBLAS.

python benchmarks/fp8.py [--shape 7b] [--rows 1 8 256] [--products gate down] [--in-blocks]

Times are by the GPU's own clock. The first line of a product has the blocks that the engine takes,
and the estimate is that of `ops/fp8/blocks.py`. The difference is from the first line's result.
cuBLAS's lines are bare products, with no scale, gate, bias or residual. The kernels' times leave
out the rounding of x, which has a line of its own, except for a single row.
"""

from __future__ import annotations

import argparse
import functools
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from shapes import FLOPS, SHAPES, floor_seconds

from jaxserve.ops.fp8 import hopper, matvec, quantizer
from jaxserve.ops.fp8.blocks import Blocks, Problem, estimated_cycles, ranked_blocks
from jaxserve.ops.fp8.quantized import GROUP, Quantized, dequantize, quantize
from jaxserve.ops.fp8.xla import input_group, quantize_rows
from jaxserve.ops.norm import Norm
from jaxserve.runtime.executor import GPU_COMPILER_OPTIONS

PRODUCTS = ("qkv", "out", "gate", "down")
COPIES = 8  # of each weight, so that the L2 cache cannot hold them
CYCLES_A_MICROSECOND = 1750
CUBLAS_FP8 = "cuBLAS in FP8"
PAUSE = 0.04  # seconds between two programs, by which their kernels are told apart


class Operands(NamedTuple):
    x: jax.Array
    rounded: Quantized  # norm(x)
    scale: jax.Array | None  # of the norm
    bias: jax.Array | None
    residual: jax.Array | None
    weights: list[Quantized]  # each [halves, outputs, inputs]
    wide_weights: list[jax.Array]

    @property
    def norm(self) -> Norm | None:
        return None if self.scale is None else Norm(self.scale, 1e-6)


class Trial(NamedTuple):
    label: str
    call: Callable[[Operands], Any]  # with the first of the weights
    estimate: float | None = None  # in microseconds
    is_whole: bool = False  # whether it gives the product's real result


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def random_operands(shape: str, product: str, rows: int, in_blocks: bool) -> Operands:
    width, inner, _, heads, kv_heads, *_ = SHAPES[shape].values()
    halves, outputs, inputs = size = {
        "qkv": (1, width + 2 * kv_heads * width // heads, width),
        "out": (1, width, width),
        "gate": (2, inner, width),
        "down": (1, width, inner),
    }[product]

    def draw(*size: int) -> jax.Array:
        return jax.random.uniform(jax.random.key(len(size)), size, jnp.bfloat16, -1, 1)

    x = draw(rows, inputs)
    wide = [draw(*size) * (inputs**-0.5 * 2**copy) for copy in range(COPIES)]
    weights = [quantize(weight, GROUP if in_blocks else inputs) for weight in wide]
    is_normed = halves == 2 or product == "qkv"
    norm = Norm(draw(inputs), 1e-6) if is_normed else None
    return Operands(
        x,
        quantize_rows(x, input_group(weights[0], is_normed), norm),
        norm.scale if norm else None,
        draw(outputs) if product == "qkv" else None,
        None if is_normed else draw(rows, outputs),
        weights,
        wide,
    )


def with_blocks(blocks: Blocks, given: Operands) -> Any:
    """A gate's time includes rounding its result, in whichever kernel does that."""
    weight = given.weights[0]
    addends = given.bias, given.residual
    y = hopper.linear(given.rounded, weight, blocks, len(given.x), given.x.dtype, *addends)
    needs_rounding = weight.shape[0] == 2 and not blocks.quantizes
    return quantizer.quantize_rows(y, GROUP) if needs_rounding else y


def with_sizes(sizes: matvec.Sizes, given: Operands) -> jax.Array:
    addend = given.bias if given.residual is None else given.residual
    return matvec.matvec(given.x, given.weights[0], sizes, given.norm, addend)


def with_cublas(x: jax.Array, weight: jax.Array) -> jax.Array:
    weight = weight.reshape(-1, x.shape[1])
    return jax.lax.dot_general(x, weight, (((1,), (1,)), ((), ())), None, jnp.bfloat16)


def rounding(given: Operands) -> Quantized:
    return hopper.quantize_input(given.x, given.weights[0], given.norm, given.norm is not None)


def likeliest(problem: Problem, multiprocessors: int, count: int) -> list[Blocks]:
    """The best of each kind, since blocks a few columns apart say little about the estimate."""
    kinds: dict[tuple[object, ...], Blocks] = {}
    for blocks in ranked_blocks(problem, multiprocessors, exact=False):
        kinds.setdefault((blocks.rows, blocks.shared, blocks.splits, blocks.quantizes), blocks)
    return list(kinds.values())[:count]


def trials(given: Operands, multiprocessors: int, count: int) -> Iterator[Trial]:
    weight = given.weights[0]
    rows = len(given.x)
    if rows == 1:
        chosen = matvec.choose_sizes(weight)
        others = [
            chosen._replace(outputs=2 * chosen.outputs, together=chosen.together // 2),
            chosen._replace(together=chosen.together // 2),
            chosen._replace(outputs=2 * chosen.outputs),
        ]
        for sizes in [chosen, *others][:count]:
            yield Trial(str(sizes), functools.partial(with_sizes, sizes), is_whole=True)
        return
    problem = hopper.problem_of(given.rounded, weight, rows, wants_fp8=weight.shape[0] == 2)
    for blocks in likeliest(problem, multiprocessors, count):
        label = f"{blocks.rows}x{blocks.columns}x{blocks.depth}, {blocks.stages} stages"
        label += f", shared {blocks.shared}" * bool(blocks.shared)
        label += f", {blocks.splits} splits" * (blocks.splits > 1) + ", rounds" * blocks.quantizes
        estimate = estimated_cycles(problem, blocks) / CYCLES_A_MICROSECOND
        yield Trial(label, functools.partial(with_blocks, blocks), estimate, is_whole=True)
    yield Trial("rounding x", rounding)
    yield Trial(CUBLAS_FP8, lambda o: with_cublas(o.rounded.values, o.weights[0].values))
    yield Trial("cuBLAS in bfloat16", lambda o: with_cublas(o.x, o.wide_weights[0]))


def repeated(trial: Trial) -> Callable[[Operands], list[Any]]:
    """The trial once for each copy of the weight."""
    once = jax.jit(trial.call)

    def run(given: Operands) -> list[Any]:
        results: list[Any] = []
        for weight, wide in zip(given.weights, given.wide_weights, strict=True):
            # The barrier keeps XLA from joining one repeat to the next.
            x, rounded, results = jax.lax.optimization_barrier((given.x, given.rounded, results))
            own = given._replace(x=x, rounded=rounded, weights=[weight], wide_weights=[wide])
            results.append(once(own))
        return results

    return run


def microseconds(programs: list[Callable[[Operands], Any]], given: Operands) -> list[float]:
    """For each program, from its first kernel's start to its last one's end, for one copy."""
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            for program in programs:
                jax.block_until_ready(program(given))
                time.sleep(PAUSE)
        data = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    planes = (plane for plane in data.planes if plane.name.startswith("/device:GPU"))
    streams = (line for plane in planes for line in plane.lines if line.name.startswith("Stream"))
    spans = np.array(sorted((e.start_ns, e.end_ns) for line in streams for e in line.events))
    pauses = np.flatnonzero(spans[1:, 0] - spans[:-1, 1] > PAUSE / 2 * 1e9)
    return [np.ptp(own) / 1e3 / COPIES for own in np.split(spans, pauses + 1)]


def first_rows(result: jax.Array | Quantized) -> np.ndarray:
    if isinstance(result, Quantized):
        return dequantize(jax.device_get(result), np.float32)[:256]
    return np.asarray(result)[:256].astype(np.float32)


def report(product: str, given: Operands, count: int) -> None:
    rows = len(given.x)
    chosen = list(trials(given, jax.devices()[0].core_count, count))
    with ThreadPoolExecutor() as pool:
        lowered = (jax.jit(repeated(trial)).lower(given) for trial in chosen)
        programs = list(pool.map(lambda each: each.compile(GPU_COMPILER_OPTIONS), lowered))
    results = [jax.block_until_ready(program(given))[0] for program in programs]
    times = microseconds(programs, given)

    size = given.weights[0].values.size
    floor = max(floor_seconds(size), rows * size / FLOPS)  # FP8 doubles the operations a second.
    print(f"{product}, {rows} rows: the floor is {floor * 1e6:.1f} us")
    expected = first_rows(results[0])
    for trial, program, result, micros in zip(chosen, programs, results, times, strict=True):
        line = f"  {trial.label:54} {micros:8.1f}"
        if trial.label == CUBLAS_FP8 and "matmul$f8" not in program.as_text():
            line += "  but XLA widened the operands"
        if trial.is_whole:
            difference = np.linalg.norm(first_rows(result) - expected) / np.linalg.norm(expected)
            line += f" {difference:10.1e}"
        if trial.estimate is not None:
            line += f" {trial.estimate:8.1f}"
        print(line, flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=("7b", "1.5b"), default="7b")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 16, 256, 8192])
    parser.add_argument("--products", choices=PRODUCTS, nargs="+", default=PRODUCTS)
    parser.add_argument("--choices", type=int, default=4, help="blocks to time for each product")
    parser.add_argument("--in-blocks", action="store_true", help="scale weights as Qwen's files do")
    args = parser.parse_args()
    if any(rows != 1 and rows % 8 for rows in args.rows):
        parser.error("--rows takes 1 and multiples of 8")
    # Otherwise XLA runs without CUDA graphs while it is profiled.
    flag = "--xla_enable_command_buffers_during_profiling=true"
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {flag}"

    print(f"{'us':>65} difference estimate")
    for rows in args.rows:
        for product in args.products:
            given = random_operands(args.shape, product, rows, args.in_blocks)
            report(product, given, args.choices)


if __name__ == "__main__":
    main()
