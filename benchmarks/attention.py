"""Time paged attention against its floor, on a GPU: python benchmarks/attention.py

A time is for one layer's kernels, merge included, by the GPU's own clock. It leaves out the
re-layout of the queries, which in a model is part of the rope.
"""

import argparse
import functools
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic.gpu import profiler

from jaxserve.ops.attention import Attention, kv
from jaxserve.ops.backend import choose_kernel

BYTES_PER_SECOND, FLOPS = 3.05e12, 800e12  # What an H100 reaches in a copy and a large product.
HEADS = {"7b": (4, 7), "1.5b": (2, 6)}  # KV heads and query heads for each, as in Qwen2.5.
HEAD_DIM, MAX_ROWS, MAX_LENGTH = 128, 256, 32768
LAYERS, POOL_BYTES = 14, 3 << 29


class Case(NamedTuple):
    """`groups` of `size` rows. A row has its group's `shared` keys, then its `own`."""

    name: str
    groups: int
    size: int
    shared: int
    own: int
    queries: int = 1


CASES = [
    Case("rollout 32 x 8, 1,024 + 32", 32, 8, 1024, 32),
    Case("rollout 32 x 8, 1,024 + 256", 32, 8, 1024, 256),
    Case("rollout 32 x 8, 1,024 + 500", 32, 8, 1024, 500),
    Case("rollout 32 x 8, 4,096 + 256", 32, 8, 4096, 256),
    Case("decode 256 x 1,280", 256, 1, 0, 1280),
    Case("decode 32 x 4,096", 32, 1, 0, 4096),
    Case("decode 1 x 128", 1, 1, 0, 128),
    Case("decode 1 x 640", 1, 1, 0, 640),
    Case("decode 1 x 32,768", 1, 1, 0, 32768),
    Case("prefill 4 x 2,048", 4, 1, 0, 2048, 2048),
]


def attention_for(
    case: Case, kernel: str, heads: tuple[int, int], page_size: int, exact: bool
) -> Attention:
    tokens = case.groups * case.size * case.queries
    return Attention(
        kernel, *heads, HEAD_DIM, page_size, tokens, min(tokens, MAX_ROWS), None, exact
    )


def compile_layers(attention: Attention, pages: jax.Array) -> Any:
    layer = jax.jit(attention)

    def layers(q: jax.Array, pages: jax.Array, tables: list, work: jax.Array) -> jax.Array:
        for table in tables:
            output = jax.lax.optimization_barrier(layer(q, pages, table, work))
            work += jnp.isnan(output[0, 0, 0, 0])  # Keeps the layers in order.
        return output

    table = np.zeros((attention.rows, MAX_LENGTH // attention.page_size), np.int32)
    work = np.zeros(attention.work_size, np.int32)
    return jax.jit(layers).lower(random_queries(attention), pages, [table] * LAYERS, work).compile()


@functools.cache
def random_queries(attention: Attention) -> jax.Array:
    shape = attention.tokens, attention.kv_heads, attention.group, HEAD_DIM
    return random_array(shape)


def random_array(shape: tuple[int, ...]) -> jax.Array:
    return jax.random.normal(jax.random.key(0, impl="rbg"), shape, jnp.bfloat16)


def random_pages(kv_heads: int, page_size: int, dtype: Any) -> jax.Array:
    count = POOL_BYTES // (kv_heads * page_size * HEAD_DIM * 4)
    some = random_array(kv.pages_shape(64, kv_heads, page_size, HEAD_DIM)).astype(dtype)
    return jax.jit(jnp.tile, static_argnums=1)(some, (count // 64, 1, 1, 1, 1))


def page_table(case: Case, page_size: int) -> np.ndarray:
    rows = case.groups * case.size
    shared = np.arange(case.groups * case.shared // page_size).reshape(case.groups, -1)
    own = shared.size + np.arange(rows * -(-case.own // page_size)).reshape(rows, -1)
    return np.concatenate([shared.repeat(case.size, axis=0), own], axis=1).astype(np.int32)


def prepare(case: Case, attention: Attention, pages: jax.Array) -> tuple[list, np.ndarray]:
    """The layers' page tables, and the plan."""
    table = page_table(case, attention.page_size)
    stops = np.full(len(table), case.shared + case.own, np.int32)
    # Each layer reads other pages than those before it, so that none is in the L2 cache.
    scattered, needed = np.random.default_rng(0).permutation(len(pages)), table.max() + 1
    count = min(len(pages) // needed, LAYERS)
    tables = np.zeros((count, attention.rows, MAX_LENGTH // attention.page_size), np.int32)
    for i in range(count):
        tables[i, : len(table), : table.shape[1]] = scattered[table + i * needed]
    in_turn = (jax.device_put(list(tables)) * LAYERS)[:LAYERS]
    return in_turn, attention.plan(stops - case.queries, stops, table, share=True)


def seconds_per_layer(layers: Any, *arguments: Any) -> float:
    timed = profiler.Cupti(finalize=False).measure(layers, aggregate=False)
    output, launches = timed(*jax.device_put(arguments))
    if not np.isfinite(np.asarray(output)[::17].astype(np.float32)).all():
        raise RuntimeError("attention gave NaN")
    milliseconds = defaultdict(list)
    for name, duration in launches:
        milliseconds[name].append(duration)
    return sum(
        float(np.median(durations)) * (len(durations) // LAYERS) / 1e3
        for name, durations in milliseconds.items()
        if not name.startswith("loop_add")  # The addition that orders the layers.
    )


def describe(case: Case, attention: Attention, itemsize: int, seconds: float) -> str:
    distinct_keys = case.groups * (case.shared + case.size * case.own)
    read = distinct_keys * attention.kv_heads * HEAD_DIM * 2 * itemsize
    seen = case.shared + case.own - (case.queries - 1) / 2
    flop = attention.tokens * seen * attention.kv_heads * attention.group * HEAD_DIM * 4
    floor = max(read / BYTES_PER_SECOND, flop / FLOPS)
    if case.queries == 1:
        rate = f"{read / seconds / 1e12:.2f} TB/s"
    else:
        rate = f"{flop / seconds / 1e12:.0f} TFLOP/s"
    return f"{case.name:30}{seconds * 1e6:8.1f} us   floor {floor * 1e6:6.1f} us   {rate}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernel", default="auto", choices=["auto", "hopper", "ampere"])
    parser.add_argument("--shape", nargs="+", default=list(HEADS), choices=list(HEADS))
    parser.add_argument("--page-size", type=int, default=32, choices=[16, 32, 64])
    parser.add_argument("--kv-cache-dtype", default="auto", choices=["auto", "fp8"])
    parser.add_argument("--batch-invariant", action="store_true")
    options, device = parser.parse_args(), jax.devices()[0]
    page_dtype = kv.page_dtype(options.kv_cache_dtype, jnp.bfloat16)
    for shape in options.shape:
        heads = HEADS[shape]
        kernel = choose_kernel(options.kernel, device, jnp.bfloat16, HEAD_DIM, heads[1])
        if kernel == "xla":
            parser.error(f"no attention kernel runs on {device.device_kind}")
        if kernel != "hopper" and (options.batch_invariant or page_dtype == kv.FP8):
            parser.error("--batch-invariant and FP8 pages need the hopper kernel")
        print(f"{shape} heads, {kernel} kernel, {device.device_kind}")
        pages = random_pages(heads[0], options.page_size, page_dtype)
        settings = kernel, heads, options.page_size, options.batch_invariant
        attentions = [attention_for(case, *settings) for case in CASES]
        with ThreadPoolExecutor() as threads:
            programs = {a: threads.submit(compile_layers, a, pages) for a in set(attentions)}
        for case, attention in zip(CASES, attentions, strict=True):
            layers, q = programs[attention].result(), random_queries(attention)
            seconds = seconds_per_layer(layers, q, pages, *prepare(case, attention, pages))
            print(describe(case, attention, page_dtype.itemsize, seconds), flush=True)


if __name__ == "__main__":
    main()
