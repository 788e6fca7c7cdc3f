"""Exact products, norms and sums give a row the same bits, however many rows are beside it."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxserve.ops.backend import Backend
from jaxserve.ops.exact.arithmetic import sum_of_fractions
from jaxserve.ops.linear.blocks import SLAB, Shape, choose_exact_blocks
from jaxserve.ops.norm import Norm
from tests.ops import test_experts
from tests.ops.kernels import interpreted_in_order, lowers_for_cuda, needs_interpreter, on_hopper
from tests.ops.test_product import EPS, Case, in_float64

# The products of a layer of Qwen2.5-7B, and a head of its width.
QWEN_7B = [("qkv", 3584, 4608), ("gate", 3584, 18944), ("out", 18944, 3584), ("head", 3584, 16384)]


def linear(backend, use):
    def call(arrays):
        return backend.linear(
            arrays["x"],
            arrays["weight"],
            arrays.get("bias"),
            norm=Norm(arrays["scale"], EPS) if "scale" in arrays else None,
            gated=use == "gate",
            residual=arrays.get("residual"),
            dtype=jnp.float32 if use == "head" else None,
        )

    return jax.jit(call)


def last_rows(arrays, count):
    return {name: x[-count:] if name in ("x", "residual") else x for name, x in arrays.items()}


def same_bits(backend, use, inputs, outputs, counts, dtype=jnp.bfloat16):
    """Whether the last rows come out alike among each count of rows. They must be right too."""
    rng = np.random.default_rng(0)
    shapes = Case(use, max(counts), inputs, outputs).shapes()
    arrays = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    arrays["weight"] *= 2 / inputs**0.5
    arrays = {name: array.astype(dtype) for name, array in arrays.items()}
    few = min(counts)
    want = in_float64(**{name: x.astype(float) for name, x in last_rows(arrays, few).items()})

    results = [np.asarray(linear(backend, use)(last_rows(arrays, n)))[-few:] for n in counts]
    errors = np.linalg.norm(results[0].astype(float) - want, axis=1) / np.linalg.norm(want, axis=1)
    assert errors.max() < max(1.2 * jnp.finfo(dtype).eps, 1e-5)
    return len({result.tobytes() for result in results}) == 1


@pytest.mark.parametrize("use", ["all", "gate"])
def test_xla(use):
    assert same_bits(Backend(exact=True), use, 576, 72, (1, 37), jnp.float32)


def test_plain_xla_rounds_by_the_count_of_rows():
    assert not same_bits(Backend(), "all", 576, 72, (1, 37), jnp.float32)


@needs_interpreter
@pytest.mark.parametrize(
    "use, inputs, outputs, exact",
    [
        ("all", 320, 96, True),
        ("gate", 192, 64, True),
        ("head", 128, 72, True),
        ("out", 576, 64, False),
    ],
)
def test_hopper_in_the_interpreter(use, inputs, outputs, exact):
    # With less than a slab of rows, the tensor cores also read other stages, to no effect.
    with interpreted_in_order(detect_races=False):
        assert same_bits(Backend("hopper", 2, exact), use, inputs, outputs, (8, 256)) == exact


@needs_interpreter
def test_tall_blocks_take_their_addends_without_a_race(capsys):
    assert choose_exact_blocks(Shape(256, 128, 288), 2).height > SLAB
    with interpreted_in_order():
        assert same_bits(Backend("hopper", 2, exact=True), "all", 128, 288, (64, 256))
    assert "RACE DETECTED" not in capsys.readouterr().out


@needs_interpreter
@pytest.mark.parametrize("outputs, shared, workers", [(96, "weight", 1), (144, "", 2)])
def test_a_pair_gives_the_same_bits_however_it_divides_a_block(outputs, shared, workers):
    blocks = choose_exact_blocks(Shape(128, 128, outputs), 2)
    assert (blocks.shared, blocks.workers) == (shared, workers)
    with interpreted_in_order():
        assert same_bits(Backend("hopper", 2, exact=True), "all", 128, outputs, (64, 128))


@on_hopper
@pytest.mark.parametrize("use, inputs, outputs", QWEN_7B)
def test_hopper_on_the_card(use, inputs, outputs):
    backend = Backend("hopper", jax.devices()[0].core_count, exact=True)
    assert same_bits(backend, use, inputs, outputs, (8, 64, 96, 256, 1001, 8192))


@on_hopper
def test_the_usual_products_round_by_the_count_of_rows():
    assert not same_bits(Backend("hopper", jax.devices()[0].core_count), *QWEN_7B[2], (8, 256))


def experts_give_the_same_bits(counts, count, top_k, hidden, inner):
    rng = np.random.default_rng(0)
    x, *weights, _ = test_experts.shapes(max(counts), count, top_k, hidden, inner)
    x = rng.standard_normal(x.shape, np.float32).astype(x.dtype)
    weights = [(rng.standard_normal(w.shape, np.float32) / 16).astype(w.dtype) for w in weights]
    logits = rng.standard_normal((len(x), count), np.float32)
    backend = Backend("hopper", 132, exact=True)

    @jax.jit
    def mix(x, logits, *weights):
        return backend.experts(x, *weights, backend.route(logits, top_k, normalize=True))

    results = [np.asarray(mix(x[-n:], logits[-n:], *weights))[-min(counts) :] for n in counts]
    assert np.isfinite(results[0]).all() and results[0].any()
    return len({result.tobytes() for result in results}) == 1


@needs_interpreter
def test_experts_in_the_interpreter():
    with interpreted_in_order():
        assert experts_give_the_same_bits((8, 150), count=3, top_k=2, hidden=128, inner=64)


@on_hopper
def test_experts_on_the_card():
    assert experts_give_the_same_bits((8, 256, 2048), **test_experts.QWEN3_30B | dict(count=32))


def test_hopper_lowers():
    shapes = Case("all", 1001, 576, 960).shapes()
    shapes = {name: jax.ShapeDtypeStruct(size, jnp.bfloat16) for name, size in shapes.items()}
    assert lowers_for_cuda(linear(Backend("hopper", 132, exact=True), "all"), shapes)


@pytest.mark.parametrize("multiprocessors", [78, 132])
def test_blocks_fit_the_card_and_never_split_a_sum(multiprocessors):
    rows = [8, 40, 96, 192, 256, 1000, 8192]
    widths = [64, 576, 3584, 18944, 152064]
    for *sizes, kind in itertools.product(rows, widths, widths, [(1, 2), (2, 2), (1, 4)]):
        shape = Shape(*sizes, *kind)
        blocks = choose_exact_blocks(shape, multiprocessors)
        x_rows = (blocks.stages - 1) * blocks.pitch + blocks.rows
        stages = (x_rows + blocks.stages * shape.halves * blocks.columns) * blocks.depth
        staging = blocks.workers * SLAB * blocks.columns * shape.result_bytes
        assert 2 * stages + staging <= 225 * 1024 and blocks.stages >= 3
        assert blocks.splits == 1 and blocks.fuses_addends and not blocks.fuses_norm
        assert blocks.teams * (2 if blocks.shared else 1) <= multiprocessors


def test_a_sum_of_fractions_is_right_in_any_order():
    rng = np.random.default_rng(0)
    peaked = np.exp(-rng.uniform(5, 30, 152064))
    peaked[0] = 1
    rows = np.float32([peaked, rng.permutation(peaked), np.ones_like(peaked)])
    first, second, full = np.asarray(jax.jit(sum_of_fractions, static_argnums=1)(rows, 1))
    assert first == second == pytest.approx(math.fsum(rows[0]), rel=1e-6)
    assert full == len(peaked)
