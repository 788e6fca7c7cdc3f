"""Time Gated DeltaNet against its floor, on a GPU: python benchmarks/delta.py

A time is for all of one layer's kernels between its products, by the GPU's own clock. The floor is
that of reading each run's matrices and each token's inputs once.
"""

import argparse
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic.gpu import profiler

from jaxserve.ops.backend import Backend
from jaxserve.ops.delta.inputs import DeltaInputs
from jaxserve.ops.delta.runs import Runs
from jaxserve.ops.delta.state import States, state_shapes
from jaxserve.ops.delta.stateful import StatefulDelta
from jaxserve.ops.norm import Norm

BYTES_PER_SECOND = 3.05e12  # What an H100 reaches in a copy.
KEY_HEADS, GROUP, DIM, CONV_WIDTH = 16, 2, 128, 4  # as in Qwen3.5-9B
HEADS = KEY_HEADS * GROUP
STATES = 256


class Case(NamedTuple):
    """The runs stand at different places in their pages, unless `offset` gives one for all."""

    name: str
    runs: int
    count: int = 1
    offset: int | None = None
    drafts: int = 0

    @property
    def sizes(self) -> tuple[int, int]:
        """The tokens and rows of the program."""
        tokens = self.runs * self.count
        return tokens, min(tokens, STATES)


CASES = [
    Case("decode 1", 1, offset=15),
    Case("decode 16", 16),
    Case("decode 256", 256),
    Case("decode 256, each starts a page", 256, offset=0),
    Case("decode 256, each ends a page", 256, offset=-1),
    Case("decode 64, with 3 drafts each", 64, count=4, drafts=3),
    Case("prefill 1 x 8,192", 1, count=8192, offset=0),
    Case("prefill 8 x 1,024", 8, count=1024, offset=0),
]


def arguments_for(case: Case, page_size: int) -> tuple[Any, ...]:
    rng = np.random.default_rng(0)
    tokens, rows = case.sizes

    def normal(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape, np.float32).astype(jnp.bfloat16)

    each = np.arange(case.runs)
    offsets = each if case.offset is None else np.full(case.runs, case.offset)
    table = np.zeros((len(Runs._fields), rows), np.int32)
    table[:, : case.runs] = np.broadcast_arrays(
        each,
        each * case.count,
        case.count,
        page_size + offsets % page_size,
        case.count - case.drafts,
    )
    arrays = (
        normal(tokens, KEY_HEADS, (2 + 2 * GROUP) * DIM),
        normal(tokens, KEY_HEADS, 2, GROUP),
        normal(KEY_HEADS, CONV_WIDTH, (2 + GROUP) * DIM),
        normal(HEADS),
        normal(HEADS),
    )
    return arrays, normal(DIM), Runs(*table)


def compile_layer(backend: Backend, page_size: int, case: Case, buffers: States) -> Any:
    def layer(arrays: Any, scale: jax.Array, runs: Runs, buffers: States) -> jax.Array:
        inputs = DeltaInputs(*arrays, Norm(scale, 1e-6))
        states = States(*(buffer[...] for buffer in buffers))
        # At every call, each matrix has one page.
        states = states._replace(folded=jnp.full_like(states.folded, page_size))
        mixed, cache = StatefulDelta(backend, page_size, runs)(inputs, states)
        for buffer, new in zip(buffers, cache, strict=True):
            buffer[...] = new
        return mixed

    return jax.jit(layer).lower(*arguments_for(case, page_size), buffers).compile()


def blank_buffers(page_size: int) -> States:
    """References, since the profiler calls twice with its arguments, and so cannot donate them."""
    rows = state_shapes(KEY_HEADS, HEADS, DIM, DIM, CONV_WIDTH, page_size, jnp.bfloat16)
    return States(*(jax.new_ref(jnp.zeros((STATES, *row.shape), row.dtype)) for row in rows))


def microseconds_by_kernel(layer: Any, *arguments: Any) -> Counter[str]:
    mixed, launches = profiler.Cupti(finalize=False).measure(layer, aggregate=False)(*arguments)
    if not np.isfinite(np.asarray(mixed)[::17].astype(np.float32)).all():
        raise RuntimeError("DeltaNet gave NaN")
    times: Counter[str] = Counter()
    for name, milliseconds in launches:
        times[name.partition("_mosaic")[0] if "_mosaic" in name else "XLA"] += 1e3 * milliseconds
    return times


def describe(case: Case, times: Counter[str]) -> str:
    matrices = case.runs * HEADS * DIM * DIM * 4
    tokens = case.runs * case.count * (2 * KEY_HEADS + 3 * HEADS) * DIM * 2
    floor = (matrices + tokens) / BYTES_PER_SECOND * 1e6
    parts = ", ".join(f"{name} {time:.1f}" for name, time in times.most_common())
    return f"{case.name:32}{times.total():8.1f} us   floor {floor:6.1f} us   {parts}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kernel", default="auto", choices=["auto", "xla"])
    parser.add_argument("--page-size", type=int, default=32, choices=[16, 32, 64])
    parser.add_argument("--exact", action="store_true", help="as under batch_invariant=True")
    options = parser.parse_args()
    page_size = options.page_size
    device = jax.devices()[0]
    backend = Backend.choose(options.kernel, device, jnp.bfloat16, DIM, 1, options.exact)
    print(f"{backend.kernel} kernels, pages of {page_size}, {device.device_kind}")
    buffers = blank_buffers(page_size)
    with ThreadPoolExecutor() as threads:
        layers = {
            sizes: threads.submit(compile_layer, backend, page_size, case, buffers)
            for sizes, case in {case.sizes: case for case in CASES}.items()
        }
    for case in CASES:
        arguments = jax.device_put(arguments_for(case, page_size))
        times = microseconds_by_kernel(layers[case.sizes].result(), *arguments, buffers)
        print(describe(case, times), flush=True)


if __name__ == "__main__":
    main()
