"""The kernel between the QKV product and attention, against XLA's steps in float32."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxserve.ops.attention import kv
from jaxserve.ops.attention.hopper_write import rotate_and_write
from jaxserve.ops.attention.qkv import QKV
from jaxserve.ops.norm import Norm
from jaxserve.ops.rope import Rotation
from tests.ops.kernels import interpreted, lowers_for_cuda, needs_interpreter, on_hopper

EPS = 0.5  # large enough to matter
WORK = np.zeros(401, np.int32)
# dtype, tokens, kv_heads, group, head_dim, page_size, whether q and k have norms
CASES = {
    "one token": (jnp.bfloat16, 1, 2, 6, 128, 32, False),
    "odd count": (jnp.float16, 6, 3, 3, 64, 16, True),
    "no grouping": (jnp.bfloat16, 256, 2, 1, 128, 64, True),
    "one token with no grouping": (jnp.bfloat16, 1, 32, 1, 64, 32, False),
    "prefill": (jnp.bfloat16, 1024, 4, 7, 128, 32, False),
    "large heads": (jnp.bfloat16, 16, 4, 2, 256, 32, True),
}


def write(fused, rotation, scales, pages, cache_indices, exact=False):
    norms = (Norm(scale, EPS) for scale in scales)
    return rotate_and_write(QKV(fused, rotation, *norms), pages, cache_indices, WORK, exact)


def arguments(dtype, tokens, kv_heads, group, head_dim, page_size, has_norms):
    rng = np.random.default_rng(tokens)
    page_count = tokens // page_size + 2
    fused = rng.standard_normal((tokens, kv_heads, group + 2, head_dim)).astype(dtype)
    angles = rng.uniform(0, 7, (tokens, head_dim // 2)).astype(np.float32)
    scale_dtype = np.float32 if head_dim == 256 else dtype  # as in Gemma, which adds one to them
    scales = list(rng.uniform(0.5, 2, (2 * has_norms, head_dim)).astype(scale_dtype))
    shape = kv.pages_shape(page_count, kv_heads, page_size, head_dim)
    pages = rng.standard_normal(shape).astype(dtype)
    cache_indices = rng.permutation(page_count * page_size)[:tokens].astype(np.int32)
    # Padding tokens lie past the last page.
    cache_indices[2::5] = page_count * page_size
    cache_indices[3::7] = 2**31 - 1
    return fused, Rotation(np.cos(angles), np.sin(angles)), scales, pages, cache_indices


def assert_is_right(fused, rotation, scales, pages, cache_indices):
    got = jax.jit(write)(fused, rotation, scales, pages, cache_indices)
    norms = (Norm(scale, EPS) for scale in scales)
    q, k, v = QKV(fused.astype(np.float32), rotation, *norms).split()
    want = q, kv.write(jnp.asarray(pages, jnp.float32), k, v, cache_indices)
    for ours, theirs in zip(got, want, strict=True):
        np.testing.assert_allclose(np.float32(ours), theirs, rtol=jnp.finfo(ours).eps, atol=1e-5)


def assert_fp8_pages_get_the_same_rounded(fused, rotation, scales, pages, cache_indices):
    fused[0, 0, -1, :2] = 1000, -1000  # beyond the range of FP8
    narrow = pages.astype(kv.FP8)
    q, wide = jax.jit(write)(fused, rotation, scales, narrow.astype(pages.dtype), cache_indices)
    got = jax.jit(write)(fused, rotation, scales, narrow, cache_indices)
    want = q, np.clip(np.float32(wide), -448, 448).astype(kv.FP8)
    for ours, theirs in zip(got, want, strict=True):
        np.testing.assert_array_equal(np.float32(ours), np.float32(theirs))


def assert_exact_writes_agree(fused, rotation, scales, pages, cache_indices, few):
    """The first tokens get the same queries alone, within a rounding or two of the usual ones."""

    def queries(count, exact):
        turns = Rotation(*(part[:count] for part in rotation))
        call = jax.jit(write, static_argnums=5)
        q, _ = call(fused[:count], turns, scales, pages, cache_indices[:count], exact)
        return np.float32(q[:few])

    crowd = queries(len(fused), exact=True)
    np.testing.assert_array_equal(queries(few, exact=True), crowd)
    np.testing.assert_allclose(crowd, queries(few, exact=False), rtol=2e-2, atol=2e-2)


@pytest.mark.parametrize("case", CASES)
def test_lowers_for_cuda(case):
    assert lowers_for_cuda(write, *arguments(*CASES[case]))


@needs_interpreter
@pytest.mark.parametrize(
    "tokens, head_dim, has_norms", [(1, 64, False), (6, 64, True), (2, 256, True)]
)
def test_is_right_in_the_interpreter(tokens, head_dim, has_norms):
    with interpreted():
        assert_is_right(*arguments(jnp.bfloat16, tokens, 2, 2, head_dim, 16, has_norms))


@needs_interpreter
@pytest.mark.parametrize("head_dim", [64, 128])
def test_fp8_pages_in_the_interpreter(head_dim):
    with interpreted():
        assert_fp8_pages_get_the_same_rounded(*arguments(jnp.bfloat16, 6, 2, 1, head_dim, 16, True))


@needs_interpreter
def test_exact_writes_in_the_interpreter():
    with interpreted():
        assert_exact_writes_agree(*arguments(jnp.bfloat16, 8, 1, 1, 64, 16, True), few=3)


@on_hopper
@pytest.mark.parametrize("case", CASES)
def test_is_right_on_the_card(case):
    assert_is_right(*arguments(*CASES[case]))


@on_hopper
@pytest.mark.parametrize("case", ["odd count", "prefill", "large heads"])
def test_fp8_pages_on_the_card(case):
    assert_fp8_pages_get_the_same_rounded(*arguments(*CASES[case]))


@on_hopper
def test_exact_writes_on_the_card():
    assert_exact_writes_agree(*arguments(jnp.bfloat16, 1024, 8, 4, 128, 32, True), few=8)


@on_hopper
def test_writes_in_place_beyond_32_bit_offsets():
    *inputs, few_pages, _ = arguments(jnp.bfloat16, 8, 4, 7, 128, 32, False)
    cache_indices = np.arange(8, dtype=np.int32) * 7
    _, want = jax.jit(write)(*inputs, np.zeros_like(few_pages), cache_indices)

    pages = jnp.zeros(kv.pages_shape(140_000, 4, 32, 128), jnp.bfloat16)
    first = len(pages) - len(few_pages)
    inputs += [pages, cache_indices + first * 32]
    compiled = jax.jit(write, donate_argnums=3).lower(*inputs).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**20
    np.testing.assert_array_equal(compiled(*inputs)[1][first:], want)
