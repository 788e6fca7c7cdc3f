"""The experts' product against float64, in plain XLA and with the Hopper kernel."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxserve.ops.backend import XLA, Backend
from jaxserve.ops.experts.routing import Routing, lay_out
from tests.ops.kernels import interpreted, lowers_for_cuda, needs_interpreter, on_hopper

HOPPER = Backend("hopper", 132)
QWEN3_30B = dict(count=128, top_k=8, hidden=2048, inner=768)
SKEWS = ["random", "same", "lone"]


def choose(skew, tokens, count, top_k):
    """With "same" a few experts get every token, and with "lone" most get just one."""
    rng = np.random.default_rng(0)
    experts = rng.random((tokens, count)).argsort(axis=1)[:, :top_k]
    if skew != "random":
        experts[:] = np.arange(count - top_k, count)
    if skew == "lone":
        lone = min(tokens, count - top_k)
        experts[:lone, 0] = np.arange(lone)
    return experts.astype(np.int32)


def normal(rng, dtype, *shape, scale=1.0):
    return (rng.standard_normal(shape, np.float32) * scale).astype(dtype)


@functools.lru_cache(maxsize=1)
def random_weights(count, hidden, inner, dtype):
    rng = np.random.default_rng(2)
    gate_up = normal(rng, dtype, count, 2, inner, hidden, scale=hidden**-0.5)
    return gate_up, normal(rng, dtype, count, 1, hidden, inner, scale=inner**-0.5)


def check(backend, skew, tokens, count, top_k, hidden, inner, dtype=jnp.bfloat16):
    rng = np.random.default_rng(1)
    x = normal(rng, dtype, tokens, hidden)
    gate_up, down = map(np.copy, random_weights(count, hidden, inner, dtype))
    experts = choose(skew, tokens, count, top_k)
    shares = rng.random(experts.shape, np.float32) / top_k**0.5
    expected = np.zeros(x.shape)
    for expert in range(count):
        rows, places = np.nonzero(experts == expert)
        if not len(rows):
            gate_up[expert] = down[expert] = np.nan  # It must not reach any result.
            continue
        gate, up = (x[rows].astype(float) @ half.astype(float).T for half in gate_up[expert])
        y = (gate / (1 + np.exp(-gate)) * up) @ down[expert, 0].astype(float).T
        expected[rows] += shares[rows, places, None] * y
    found = jax.jit(backend.experts)(x, gate_up, down, Routing(experts, shares))
    tolerance = 1e-5 if dtype == jnp.float32 else 2e-2
    np.testing.assert_allclose(np.asarray(found, float), expected, atol=tolerance, rtol=tolerance)


def shapes(tokens, count, top_k, hidden, inner):
    array = jax.ShapeDtypeStruct
    return (
        array((tokens, hidden), jnp.bfloat16),
        array((count, 2, inner, hidden), jnp.bfloat16),
        array((count, 1, hidden, inner), jnp.bfloat16),
        Routing(array((tokens, top_k), jnp.int32), array((tokens, top_k), jnp.float32)),
    )


@pytest.mark.parametrize("skew", SKEWS)
@pytest.mark.parametrize(("tokens", "height"), [(1, 64), (37, 4)])
def test_every_choice_has_a_row_in_a_tile_of_its_expert(skew, tokens, height):
    experts = choose(skew, tokens, count=9, top_k=2)
    owners, sources, rows, used = map(
        np.asarray, jax.jit(lay_out, static_argnums=(1, 2))(experts, 9, height)
    )
    assert (owners[rows // height] == experts).all()
    assert (sources[rows] == np.arange(tokens)[:, None]).all()
    assert set(np.flatnonzero(owners < 9)) == set((rows // height).ravel()) == set(range(*used))


@pytest.mark.parametrize("skew", SKEWS)
def test_plain_xla(skew):
    check(XLA, skew, tokens=37, count=9, top_k=2, hidden=16, inner=24, dtype=jnp.float32)


def test_the_kernel_lowers_and_other_widths_get_plain_xla():
    assert lowers_for_cuda(HOPPER.experts, *shapes(256, **QWEN3_30B))
    assert not lowers_for_cuda(HOPPER.experts, *shapes(256, **QWEN3_30B | dict(inner=96)))


@needs_interpreter
@pytest.mark.parametrize(
    ("skew", "tokens", "count", "hidden", "inner"),
    [
        ("random", 1, 4, 896, 64),
        ("lone", 20, 6, 128, 128),
        ("same", 70, 5, 128, 192),
        ("lone", 150, 4, 128, 64),
    ],
)
def test_the_kernel_in_the_interpreter(skew, tokens, count, hidden, inner):
    with interpreted():
        check(HOPPER, skew, tokens, count, 2, hidden, inner)


@on_hopper
@pytest.mark.parametrize("skew", SKEWS)
@pytest.mark.parametrize("tokens", [1, 16, 256, 2048])
def test_the_kernel_on_the_card(skew, tokens):
    check(HOPPER, skew, tokens, **QWEN3_30B)
