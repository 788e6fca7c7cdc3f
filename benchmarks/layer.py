"""Times a stack of layers on a Hopper GPU, with XLA's products, the fused ones and the exact ones.

python benchmarks/layer.py [--shape 7b] [--rows 8 64] [--kernels]

Times are for one layer, by the GPU's own clock. Up to 256 rows are decoding sequences of 505 keys
each, and more are one prompt. The error is that of one layer's output, against float32.
"""

from __future__ import annotations

import argparse
import dataclasses
import functools
import itertools
import os
import tempfile
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from shapes import SHAPES, floor_seconds

from jaxserve.ops.attention import Attention, kv
from jaxserve.ops.attention.qkv import QKV
from jaxserve.ops.backend import XLA, Backend
from jaxserve.ops.norm import Norm
from jaxserve.ops.rope import Rotation, rotation_at
from jaxserve.runtime.executor import GPU_COMPILER_OPTIONS

HEAD_DIM = 128
PAGE_SIZE = 32
MAX_SEQS = 256
CONTEXT = 505
EPS = 1e-6
CALLS = 5


class Weights(NamedTuple):
    qkv: jax.Array
    qkv_bias: jax.Array
    out: jax.Array
    gate_up: jax.Array
    down: jax.Array
    scale: jax.Array


class Step(NamedTuple):
    rotation: Rotation
    cache_indices: jax.Array
    table: jax.Array
    work: jax.Array


@functools.partial(jax.jit, static_argnums=0)
def random_weights(shape: str, seed: int) -> Weights:
    width, inner, _, heads, kv_heads, *_ = SHAPES[shape].values()
    fused = (heads + 2 * kv_heads) * HEAD_DIM
    sizes = [(fused, width), (fused,), (width, width), (2, inner, width), (width, inner), (width,)]
    keys = jax.random.split(jax.random.key(seed), len(sizes))

    def draw(key: jax.Array, size: tuple[int, ...]) -> jax.Array:
        bound = size[-1] ** -0.5 if len(size) > 1 else 2.0
        return jax.random.uniform(key, size, jnp.bfloat16, -bound, bound)

    return Weights(*map(draw, keys, sizes))


def plan_step(attention: Attention) -> Step:
    is_decode = attention.tokens <= MAX_SEQS
    sequences = attention.tokens if is_decode else 1
    stop = CONTEXT if is_decode else attention.tokens
    start = stop - 1 if is_decode else 0
    table = np.arange(sequences * -(-stop // PAGE_SIZE), dtype=np.int32).reshape(sequences, -1)
    owners = np.arange(sequences).repeat(stop - start)
    positions = np.tile(np.arange(start, stop, dtype=np.int32), sequences)
    frequencies = 1e6 ** -np.linspace(0, 1, HEAD_DIM // 2, endpoint=False)
    step = Step(
        rotation_at(positions[None], frequencies, [HEAD_DIM // 2]),
        table[owners, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE,
        table,
        attention.plan(np.full(sequences, start), np.full(sequences, stop), table, share=False),
    )
    return jax.device_put(step)


@functools.partial(jax.jit, static_argnums=(0, 1))
def layer(
    backend: Backend,
    attention: Attention,
    x: jax.Array,
    weights: Weights,
    pages: jax.Array,
    step: Step,
) -> tuple[jax.Array, jax.Array]:
    norm = Norm(weights.scale, EPS)
    fused = backend.linear(x, weights.qkv, weights.qkv_bias, norm=norm)
    qkv = QKV(fused.reshape(len(x), attention.kv_heads, -1, HEAD_DIM), step.rotation)
    if backend == XLA:
        q, k, v = qkv.split()
        pages = kv.write(pages, k, v, step.cache_indices)
    else:
        q, pages = attention.write(qkv, pages, step.cache_indices, step.work)
    mixed = attention(q, pages, step.table, step.work)
    x = backend.linear(mixed.reshape(len(x), -1), weights.out, residual=x)
    inner = backend.linear(x, weights.gate_up, norm=norm, gated=True)
    return backend.linear(inner, weights.down, residual=x), pages


def trace_kernels(call) -> list[tuple[float, str]]:
    """The microsecond at which each kernel started, and its name."""
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            call()
        data = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    planes = (plane for plane in data.planes if plane.name.startswith("/device:GPU"))
    streams = (line for plane in planes for line in plane.lines if line.name.startswith("Stream"))
    return sorted((event.start_ns / 1e3, event.name) for line in streams for event in line.events)


def time_layer(
    backend: Backend,
    attention: Attention,
    x: jax.Array,
    weights: list[Weights],
    pages: jax.Array,
    step: Step,
) -> list[tuple[str, float]]:
    """Each kernel of a layer, from attention on, with its median microseconds."""

    @functools.partial(jax.jit, donate_argnums=2, compiler_options=GPU_COMPILER_OPTIONS)
    def stack(x, weights, caches, step):
        for i, own in enumerate(weights):
            x, caches[i] = layer(backend, attention, x, own, caches[i], step)
        return x, caches

    def run(calls: int) -> None:
        for _ in range(calls):
            _, caches[:] = stack(x, weights, caches, step)
        jax.block_until_ready(caches)

    caches = [pages.copy() for _ in weights]
    run(2)
    starts, names = zip(*trace_kernels(lambda: run(CALLS)), strict=True)
    marks = [i for i, name in enumerate(names) if "paged_attention" in name]
    # A call's last layer runs into the next call, so it is left out.
    spans = [span for i, span in enumerate(itertools.pairwise(marks), 1) if i % len(weights)]
    first, last = spans[0]
    times = [np.diff(starts[a : b + 1]) for a, b in spans if b - a == last - first]
    return list(zip(names[first:last], np.median(times, axis=0), strict=True))


def report(shape: str, rows: int, weights: list[Weights], lists_kernels: bool) -> None:
    width, _, _, heads, kv_heads, *_ = SHAPES[shape].values()
    group = heads // kv_heads
    sizes = (kv_heads, group, HEAD_DIM, PAGE_SIZE, rows, min(rows, MAX_SEQS))
    plain = Attention("xla", *sizes)
    step = plan_step(plain)
    key = jax.random.key(rows)
    x = jax.random.normal(key, (rows, width), jnp.bfloat16)
    pages_shape = kv.pages_shape(step.table.size, kv_heads, PAGE_SIZE, HEAD_DIM)
    pages = jax.random.normal(key, pages_shape, jnp.bfloat16)

    wide = jax.tree.map(lambda array: array.astype(jnp.float32), (x, weights[0], pages))
    want, _ = layer(XLA, plain, *wide, step)
    parameters = sum(array.size for array in weights[0])
    floor = floor_seconds(2 * parameters, 2 * parameters * rows) + floor_seconds(pages.nbytes)

    fused = Backend("hopper", jax.devices()[0].core_count)
    exact = dataclasses.replace(fused, exact=True)
    for name, backend in (("xla", XLA), ("fused", fused), ("exact", exact)):
        attention = Attention("hopper", *sizes, exact=backend.exact)
        step = plan_step(attention)
        got, _ = layer(backend, attention, x, weights[0], pages, step)
        error = jnp.linalg.norm(got - want) / jnp.linalg.norm(want)
        kernels = time_layer(backend, attention, x, weights, pages, step)
        total = sum(micros for _, micros in kernels)
        print(f"{rows:5} {name:>8} {len(kernels):7} {total:8.1f} {floor * 1e6:8.1f} {error:8.1e}")
        if lists_kernels:
            for kernel, micros in kernels:
                print(f"{micros:31.1f}  {kernel[:60]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=("7b", "1.5b"), default="7b")
    parser.add_argument("--rows", type=int, nargs="+", default=[1, 8, 32, 64, 128, 256, 512, 2048])
    parser.add_argument("--layers", type=int, default=28)
    parser.add_argument("--kernels", action="store_true", help="also print each kernel's time")
    args = parser.parse_args()
    # Otherwise XLA runs without CUDA graphs while it is profiled.
    flag = "--xla_enable_command_buffers_during_profiling=true"
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} {flag}"

    weights = [random_weights(args.shape, seed) for seed in range(args.layers)]
    print(" rows products kernels layer us floor us    error")
    for rows in args.rows:
        report(args.shape, rows, weights, args.kernels)


if __name__ == "__main__":
    main()
