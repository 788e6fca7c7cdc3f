"""Each GPU kernel against dense attention, with NaN wherever the pages are unused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxserve.ops.attention import Attention, kv
from jaxserve.ops.backend import choose_kernel
from tests.ops.attention_cases import (
    dense_attention,
    fill,
    lay_out,
    prefix,
    random_forest,
    row,
    worst_error,
)
from tests.ops.kernels import on_hopper

pytestmark = pytest.mark.gpu

TOLERANCE = {jnp.bfloat16: 1e-2, jnp.float16: 1.5e-3}
# dtype, kv_heads, group, head_dim, page_size, tokens, rows, and any window
PROGRAMS = {
    "decode": (jnp.bfloat16, 4, 7, 128, 32, 256, 256),
    "mixed": (jnp.float16, 3, 3, 64, 16, 256, 160),
    "prefill": (jnp.bfloat16, 2, 6, 128, 64, 1024, 160),
    "no grouping": (jnp.float16, 2, 1, 128, 16, 1024, 160),
    "wide groups": (jnp.bfloat16, 1, 16, 64, 32, 256, 160),
    "large heads": (jnp.bfloat16, 4, 2, 256, 32, 1024, 160),
    "large heads in a window": (jnp.bfloat16, 1, 4, 256, 32, 256, 256, 290),
    "window in tall tiles": (jnp.float16, 2, 7, 128, 16, 1024, 160, 100),
}


def samples(shared, count):
    return prefix(shared, *[row(1 + 7 * i % 70) for i in range(count)])


beams = prefix(260, row(1), row(40), row(65))
BATCHES = {
    "page edges": [row(n + d) for n in (16, 32, 64, 128, 192, 512) for d in (-1, 0, 1)] + [row(1)],
    "groups of 1 to 64": [samples(300 + n, n) for n in (1, 2, 3, 8, 9, 10, 22, 64)],
    "nested": [prefix(520, prefix(300, beams, beams), prefix(333, beams, row(9)), row(30, 30))],
    "chunks": [row(1500, 3), row(200, 130), row(64, 64), row(2, 2), row(700), samples(256, 4)],
}


@pytest.fixture(params=["hopper", "ampere"])
def kernel(request):
    try:
        return choose_kernel(request.param, jax.devices()[0], jnp.bfloat16, 128, 7)
    except ValueError as refusal:
        pytest.skip(str(refusal))


def check(attention, dtype, forest, share=True, fp8=False):
    batch = lay_out(forest, attention.page_size)
    pool, width = 2**15 // attention.page_size, 2**14 // attention.page_size
    assert worst_error(attention, batch, dtype, share, pool, width, fp8=fp8) < TOLERANCE[dtype]


@pytest.mark.parametrize("batch", BATCHES)
@pytest.mark.parametrize("program", PROGRAMS)
def test_matches_dense_attention(kernel, program, batch):
    dtype, *sizes = PROGRAMS[program]
    check(Attention(kernel, *sizes), dtype, BATCHES[batch])


@on_hopper
@pytest.mark.parametrize("program", ["decode", "mixed", "prefill", "large heads in a window"])
def test_fp8_pages_match_dense_attention(program):
    dtype, *sizes = PROGRAMS[program]
    for forest in BATCHES.values():
        check(Attention("hopper", *sizes), dtype, forest, fp8=True)


@pytest.mark.parametrize("share", [True, False])
def test_a_full_program_of_ragged_rows(kernel, share):
    dtype, *sizes = PROGRAMS["prefill"]
    forest = random_forest(np.random.default_rng(0), 40, 100)
    rest = 1024 - lay_out(forest, 64).tokens
    check(Attention(kernel, *sizes), dtype, [*forest, row(rest + 50, rest)], share)


@pytest.mark.parametrize("length", [1, 130, 9001])
def test_one_row_is_split_and_merged(kernel, length):
    check(Attention(kernel, 2, 6, 128, 32, tokens=1, rows=1), jnp.bfloat16, [row(length)])


def test_pages_beyond_32_bit_offsets(kernel):
    attention, count = Attention(kernel, 4, 7, 128, 32, tokens=2, rows=2), 140_000
    batch = lay_out([row(100), row(33)], 32)
    q, pages = fill(attention, batch, jnp.bfloat16)
    first = count - len(pages)
    page, offset = np.divmod(np.arange(len(pages) * 32, dtype=np.int32), 32)
    keys, values = pages[page, :, :, offset].transpose(2, 0, 1, 3)
    pool = jnp.zeros(kv.pages_shape(count, 4, 32, 128), jnp.bfloat16)
    pool = jax.jit(kv.write, donate_argnums=0)(pool, keys, values, (first + page) * 32 + offset)
    work = attention.plan(batch.starts, batch.stops, batch.table, share=True)
    got = jax.jit(attention)(q, pool, batch.table + first, work)
    np.testing.assert_allclose(np.float32(got), dense_attention(q, pages, batch), atol=0.03)
