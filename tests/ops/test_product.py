"""The fused product against float64, with the blocks that the backend chooses for it."""

import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxserve.ops.backend import Backend
from jaxserve.ops.linear.blocks import SLAB, Shape, choose_blocks
from jaxserve.ops.linear.low_rank import Factors
from jaxserve.ops.norm import Norm
from tests.ops.kernels import interpreted, lowers_for_cuda, needs_interpreter, on_hopper

EPS = 0.5  # large enough to matter
ADAPTERS = 4


class Case(NamedTuple):
    use: str  # "qkv" has a norm and a bias, "gate" a norm, "out" a residual, "all" has all three
    rows: int
    inputs: int
    outputs: int
    dtype: Any = jnp.bfloat16
    lora: int = 0  # columns of all adapters
    offset: int = 0  # of the norm

    def __str__(self):
        sizes = f"{self.rows}x{self.inputs}x{self.outputs}" + f"+{self.lora}" * bool(self.lora)
        return f"{self.use}-{sizes}-{self.dtype.__name__}"

    def shapes(self):
        halves = (2,) if self.use == "gate" else ()
        shapes = {"x": (self.rows, self.inputs), "weight": (*halves, self.outputs, self.inputs)}
        if self.use != "out":
            shapes["scale"] = (self.inputs,)
        if self.use in ("qkv", "all"):
            shapes["bias"] = (self.outputs,)
        if self.use in ("out", "all"):
            shapes["residual"] = (self.rows, self.outputs)
        if self.lora:
            shapes["a"] = (self.lora, self.inputs)
            shapes["b"] = (*halves, self.outputs, self.lora)
        return shapes


CASES = [
    Case("qkv", 8, 3584, 4608),
    Case("qkv", 64, 1536, 2048),
    Case("qkv", 512, 1536, 2048),
    Case("all", 2, 576, 960),
    Case("gate", 16, 4096, 12288, offset=1),
    Case("all", 20, 128, 20000),
    Case("all", 96, 576, 576, jnp.float16),
    Case("gate", 16, 576, 1536, jnp.float16),
    Case("gate", 64, 1536, 18944),
    Case("gate", 160, 1536, 8960),
    Case("gate", 256, 1536, 8960),
    Case("gate", 1001, 576, 1600),
    Case("gate", 3072, 64, 4096, jnp.float16),
    Case("out", 32, 8960, 1536),
    Case("out", 224, 1536, 576),
    Case("out", 384, 8960, 1536),
    Case("qkv", 16, 1536, 2048, lora=192),
    Case("qkv", 64, 3584, 4608, lora=192),
    Case("gate", 1, 1536, 8960, lora=128),
    Case("gate", 16, 1536, 8960, lora=32),
    Case("gate", 256, 1536, 8960, lora=128),
    Case("gate", 1001, 576, 1600, lora=192),
    Case("out", 256, 8960, 1536, lora=64),
]


def uses(rows):
    """The rows take the adapters in turn, and then none."""
    return np.arange(rows)[:, None] % (ADAPTERS + 1) == np.arange(ADAPTERS)


def linear(multiprocessors, offset=0):
    def call(arrays):
        backend = Backend("hopper", multiprocessors)
        product = backend.linear
        if "a" in arrays:
            factors = Factors(arrays["a"], arrays["b"])
            product = functools.partial(backend.adapted_linear, factors, uses(len(arrays["x"])))
        return product(
            arrays["x"],
            arrays["weight"],
            arrays.get("bias"),
            norm=Norm(arrays["scale"], EPS, offset) if "scale" in arrays else None,
            gated=arrays["weight"].ndim == 3,
            residual=arrays.get("residual"),
        )

    return call


def in_float64(x, weight, scale=None, bias=0, residual=0, a=None, b=None):
    if scale is not None:
        x = x * scale / np.sqrt(np.mean(x * x, axis=1, keepdims=True) + EPS)
    y = x @ weight.swapaxes(-1, -2)
    if a is not None:
        y += (x @ a.T * uses(len(x)).repeat(len(a) // ADAPTERS, axis=1)) @ b.swapaxes(-1, -2)
    if weight.ndim == 3:
        y = y[0] / (1 + np.exp(-y[0])) * y[1]
    return y + bias + residual


def assert_is_right(case, multiprocessors):
    rng = np.random.default_rng(case.rows)
    arrays = {name: rng.standard_normal(shape, np.float32) for name, shape in case.shapes().items()}
    arrays["weight"] *= 2 / case.inputs**0.5
    if case.lora:
        arrays["a"] /= case.inputs**0.5
        arrays["b"] /= case.lora**0.5
    arrays["x"] *= rng.uniform(0.5, 2, (case.rows, 1))  # Each row has a norm of its own.
    arrays = {name: array.astype(case.dtype) for name, array in arrays.items()}
    wide = {name: array.astype(float) for name, array in arrays.items()}
    if case.offset:
        wide["scale"] += case.offset
    want = in_float64(**wide)

    call = jax.jit(linear(multiprocessors, case.offset))
    got = np.asarray(call(arrays), float)
    errors = np.linalg.norm(got - want, axis=1) / np.linalg.norm(want, axis=1)
    assert errors.max() < jnp.finfo(case.dtype).eps * 1.2
    return call, arrays, got


@pytest.mark.parametrize("case", CASES, ids=str)
def test_lowers_for_cuda(case):
    shapes = {name: jax.ShapeDtypeStruct(size, case.dtype) for name, size in case.shapes().items()}
    assert lowers_for_cuda(linear(132, case.offset), shapes)


@needs_interpreter
@pytest.mark.parametrize(
    "case",
    [
        Case("all", 8, 576, 96),
        Case("all", 64, 1408, 320),
        Case("gate", 64, 256, 256),
        Case("gate", 64, 256, 256, offset=1),
        Case("gate", 96, 640, 64),
        Case("gate", 256, 192, 256),
        Case("out", 128, 576, 64),
        Case("all", 8, 576, 96, lora=64),
        Case("all", 64, 576, 320, lora=192),
        Case("gate", 1, 256, 64, lora=128),
        Case("gate", 12, 576, 128, lora=192),
        Case("gate", 64, 256, 256, lora=32),
        Case("gate", 96, 640, 64, lora=128),
        Case("gate", 256, 192, 256, lora=128),
        Case("out", 128, 576, 64, lora=64),
    ],
    ids=str,
)
def test_is_right_in_the_interpreter(case):
    # With less than a slab of rows, the tensor cores also read other stages, to no effect.
    with interpreted(detect_races=case.rows >= SLAB):
        assert_is_right(case, multiprocessors=2)


@needs_interpreter
def test_an_adapter_s_split_sum_in_the_interpreter():
    with interpreted(detect_races=False):
        assert_is_right(Case("out", 12, 1600, 64, lora=64), multiprocessors=3)


@on_hopper
@pytest.mark.parametrize("case", CASES, ids=str)
def test_is_right_and_repeats_on_the_card(case):
    call, arrays, first = assert_is_right(case, jax.devices()[0].core_count)
    arrays = jax.device_put(arrays)
    for _ in range(5):
        np.testing.assert_array_equal(np.asarray(call(arrays), float), first)


@pytest.mark.parametrize("multiprocessors", [78, 114, 132])
def test_blocks_fit_the_card(multiprocessors):
    rows = [2, 8, 40, 64, 96, 160, 192, 256, 384, 512, 1000, 1024, 8192]
    widths = [64, 192, 576, 1536, 3584, 8960, 18944, 57344]
    for sizes in itertools.product(rows, widths, widths, (1, 2)):
        shape = Shape(*sizes)
        blocks = choose_blocks(shape, multiprocessors, may_fuse_norm=True)
        if blocks is None:
            continue
        multiplied = shape.halves * blocks.columns
        x_rows = (blocks.stages - 1) * blocks.pitch + blocks.rows
        stages = (x_rows + blocks.stages * (multiplied + 1)) * blocks.depth
        assert 2 * (stages + blocks.workers * SLAB * blocks.columns) <= 225 * 1024
        assert blocks.stages >= 3
        assert multiplied <= 192
        assert blocks.teams * (2 if blocks.shared else 1) <= multiprocessors


def test_an_update_below_the_result_s_rounding_still_counts_on_average():
    rng = np.random.default_rng(0)
    x, weight = rng.standard_normal((2, 256, 64)).astype(jnp.bfloat16)
    small = 2.0**-11  # The update is this much of the product, and bfloat16 has eight bits.
    factors = Factors(np.eye(64, dtype=jnp.bfloat16), (weight * small).astype(jnp.bfloat16))
    call = jax.jit(Backend().adapted_linear)
    off, on = (
        np.asarray(call(factors, np.full((256, 1), use), x, weight), float) for use in (False, True)
    )
    assert ((on - off) * off).sum() / (off * off).sum() == pytest.approx(small, rel=0.1)


def test_a_float16_norm_is_not_fused():
    case = Case("qkv", 8, 1536, 2048, jnp.float16)
    shapes = {name: jax.ShapeDtypeStruct(size, case.dtype) for name, size in case.shapes().items()}
    traced = jax.jit(linear(132)).trace(shapes)
    assert "stablehlo.rsqrt" in traced.lower(lowering_platforms=("cuda",)).as_text()
