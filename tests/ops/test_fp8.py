"""The FP8 kernels against float64 products of the dequantized operands."""

import functools
import importlib.util
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxserve.ops.backend import Backend
from jaxserve.ops.experts.routing import Routing
from jaxserve.ops.fp8 import hopper, quantizer, xla
from jaxserve.ops.fp8.blocks import Problem, choose_blocks, fit
from jaxserve.ops.fp8.quantized import FP8, GROUP, Quantized, dequantize, quantize
from jaxserve.ops.linear.low_rank import Factors
from jaxserve.ops.norm import Norm
from jaxserve.ops.quantized_linear import Rounded, quantized_linear
from tests.ops.kernels import (
    interpreted,
    interpreted_in_order,
    lowers_for_cuda,
    needs_interpreter,
    on_hopper,
)
from tests.ops.test_attention_compiles import CARDS, compile_on
from tests.ops.test_experts import QWEN3_30B, choose

BF16 = np.dtype(jnp.bfloat16)
EPS = 0.5  # large enough to matter
HOPPER = Backend("hopper", 132)
needs_compiler = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ["jax_plugins", "nvidia"])),
    reason="needs jax-cuda13-plugin and nvidia-cuda-nvcc",
)


class Case(NamedTuple):
    use: str  # "qkv" has a norm and a bias, "gate" a norm, "out" a residual, "all" has all three
    rows: int
    inputs: int
    outputs: int
    in_blocks: bool = False  # whether the weight has a scale for each group of inputs
    lora: int = 0  # columns of the adapter
    dtype: Any = jnp.bfloat16

    def __str__(self):
        extras = "-blocks" * self.in_blocks + f"+{self.lora}" * bool(self.lora)
        return f"{self.use}-{self.rows}x{self.inputs}x{self.outputs}{extras}-{self.dtype.__name__}"

    def shapes(self):
        outputs = (2, self.outputs) if self.use == "gate" else (self.outputs,)
        shapes = {"x": (self.rows, self.inputs)}
        if self.use != "out":
            shapes["scale"] = (self.inputs,)
        if self.use in ("qkv", "all"):
            shapes["bias"] = (self.outputs,)
        if self.use in ("out", "all"):
            shapes["residual"] = (self.rows, self.outputs)
        if self.lora:
            shapes |= {"a": (self.lora, self.inputs), "b": (*outputs, self.lora)}
        arrays = {name: jax.ShapeDtypeStruct(shape, self.dtype) for name, shape in shapes.items()}
        return arrays | {"weight": weight_shape((*outputs, self.inputs), self.in_blocks)}

    def arrays(self):
        rng = np.random.default_rng(self.rows)
        shapes = self.shapes()
        weight = random_weight(rng, shapes.pop("weight"))
        arrays = {name: rng.standard_normal(x.shape, np.float32) for name, x in shapes.items()}
        # Each row and each group has a scale of its own.
        sizes = 2.0 ** rng.integers(-2, 3, (self.rows, -(-self.inputs // GROUP)))
        arrays["x"] *= sizes.repeat(GROUP, axis=1)[:, : self.inputs] / 2
        if self.lora:
            arrays["a"] /= self.inputs**0.5
            arrays["b"] /= self.lora**0.5
        return {name: x.astype(self.dtype) for name, x in arrays.items()} | {"weight": weight}


def weight_shape(shape, in_blocks):
    group = GROUP if in_blocks else shape[-1]
    scales = jax.ShapeDtypeStruct((shape[-1] // group, *shape[:-1]), jnp.float32)
    return Quantized(jax.ShapeDtypeStruct(shape, FP8), scales, group)


def random_weight(rng, like):
    """With scales that are no powers of two, as published ones are not."""
    values = (
        rng.integers(0, 0x7E, like.shape, np.uint8) | rng.integers(0, 2, like.shape, np.uint8) << 7
    )
    scales = rng.uniform(0.5, 2, like.scales.shape) / (100 * like.shape[-1] ** 0.5)
    return Quantized(values.view(FP8), scales.astype(np.float32), like.group)


def linear(backend):
    def call(arrays):
        adapters = None
        if "a" in arrays:
            adapters = Factors(arrays["a"], arrays["b"]), np.ones((len(arrays["x"]), 1), bool)
        return quantized_linear(
            backend,
            arrays["x"],
            arrays["weight"],
            arrays.get("bias"),
            norm=Norm(arrays["scale"], EPS) if "scale" in arrays else None,
            gated=len(arrays["weight"].shape) == 3,
            residual=arrays.get("residual"),
            adapters=adapters,
        )

    return call


def rounded(x, group):
    return dequantize(quantize(x, group), float)


def in_float64(x, weight, scale=None, bias=0, residual=0, a=None, b=None):
    x = x.astype(float)
    group = xla.input_group(weight, scale is not None)
    if scale is None:
        x = rounded(x, group)
    else:
        factors = (np.mean(x * x, axis=1, keepdims=True) + EPS) ** -0.5
        x = rounded(x * scale.astype(float), group) * factors
    y = x @ dequantize(weight, float).mT
    if a is not None:
        y += x @ a.astype(float).T @ b.astype(float).mT
    if y.ndim == 3:
        y = y[0] / (1 + np.exp(-y[0])) * y[1]
    return y + np.asarray(bias, float) + np.asarray(residual, float)


def assert_close(got, want, tolerance=0.01):
    """Leaving x unrounded would be an error of 0.026."""
    got = np.asarray(got, float)
    errors = np.linalg.norm(got - want, axis=1) / np.linalg.norm(want, axis=1)
    assert errors.max() < tolerance


def assert_is_right(case, backend):
    arrays = case.arrays()
    assert_close(jax.jit(linear(backend))(arrays), in_float64(**arrays))


QWEN_7B = [("qkv", 3584, 4608), ("out", 3584, 3584), ("gate", 3584, 18944), ("out", 18944, 3584)]
CASES = [
    *(Case(use, rows, *sizes) for rows in (1, 16, 256, 2048) for use, *sizes in QWEN_7B),
    *(Case(use, rows, *sizes, True) for rows in (1, 16, 640) for use, *sizes in QWEN_7B[::2]),
    Case("out", 192, 18944, 3584, True),
    Case("all", 1, 576, 960),
    Case("all", 3, 576, 960, dtype=jnp.float16),
    Case("out", 100, 576, 576),
    Case("gate", 1, 1536, 8960, lora=64),
    Case("out", 256, 8960, 1536, lora=32),
]


@pytest.mark.parametrize("case", [CASES[2], Case("all", 3, 576, 960, lora=8)], ids=str)
def test_lowers_for_cuda(case):
    assert lowers_for_cuda(linear(HOPPER), case.shapes())


@needs_compiler
@pytest.mark.parametrize("case", CASES, ids=str)
def test_compiles_with_no_copy_of_the_weight(case):
    shapes = case.shapes()
    compiled = compile_on(linear(HOPPER), [shapes], *CARDS["sm_90"])
    assert "mosaic_gpu" in compiled.as_text()
    activations = (case.rows + 8) * (case.inputs + 10 * case.outputs)
    assert compiled.memory_analysis().temp_size_in_bytes < 2 * activations


@pytest.mark.parametrize(
    "case", [Case("all", 5, 320, 24), Case("gate", 5, 256, 8, True, 4)], ids=str
)
def test_plain_xla(case):
    assert_is_right(case, Backend())


@needs_interpreter
@pytest.mark.parametrize(
    "case",
    [
        Case("gate", 1, 1152, 64, True),
        Case("all", 1, 576, 64),
        Case("all", 3, 576, 96, dtype=jnp.float16),
        Case("out", 8, 576, 64),
        Case("gate", 8, 256, 64, lora=8),
    ],
    ids=str,
)
def test_is_right_in_the_interpreter(case):
    with interpreted():
        assert_is_right(case, Backend("hopper", 2))


@on_hopper
@pytest.mark.parametrize("case", CASES, ids=str)
def test_is_right_and_repeats_on_the_card(case):
    arrays = case.arrays()
    call = jax.jit(linear(Backend("hopper", jax.devices()[0].core_count)))
    first = np.asarray(call(arrays), float)
    checked = slice(None, None, 1 + case.rows // 128 * 2)  # Some rows of every slab.
    some = {name: arrays[name][checked] for name in arrays.keys() & {"x", "residual"}}
    assert_close(first[checked], in_float64(**arrays | some))
    arrays = jax.device_put(arrays)
    for _ in range(5):
        np.testing.assert_array_equal(np.asarray(call(arrays), float), first)


@on_hopper
@pytest.mark.parametrize("in_blocks", [False, True])
def test_an_exact_row_has_the_same_bits_in_any_batch_on_the_card(in_blocks):
    arrays = Case("all", 2048, 3584, 4608, in_blocks).arrays()
    call = jax.jit(linear(Backend("hopper", jax.devices()[0].core_count, exact=True)))
    whole = np.asarray(call(arrays), float)
    for rows in (1, 16, 64, 192, 256, 640):
        some = {name: arrays[name][-rows:] for name in arrays.keys() & {"x", "residual"}}
        np.testing.assert_array_equal(np.asarray(call(arrays | some), float), whole[-rows:])


def mlp(backend, x, scale, gate_up, down):
    """An MLP with its residual, and whether the gate's kernel rounded its own result."""
    inner = quantized_linear(backend, x, gate_up, norm=Norm(scale, EPS), gated=True, wants_fp8=True)
    return quantized_linear(backend, inner, down, residual=x), isinstance(inner, Rounded)


def assert_an_exact_mlp_has_the_same_bits(multiprocessors, hidden, inner, counts):
    """The last rows of the first count's batch, in batches of the other counts."""
    arrays = Case("gate", counts[0], hidden, inner).arrays()
    down = Case("out", 1, inner, hidden).arrays()["weight"]
    x, *weights = arrays["x"], *jax.device_put((arrays["scale"], arrays["weight"], down))
    call = jax.jit(functools.partial(mlp, Backend("hopper", multiprocessors, exact=True)))
    whole, was_rounded = call(x, *weights)
    assert was_rounded
    gated = in_float64(x[-8:], arrays["weight"], arrays["scale"]).astype(BF16)
    assert_close(whole[-8:], in_float64(gated, down, residual=x[-8:]), 0.025)
    for rows in counts[1:]:
        found, _ = call(x[-rows:], *weights)
        np.testing.assert_array_equal(np.asarray(found, float), np.asarray(whole, float)[-rows:])


@needs_interpreter
def test_an_exact_mlp_has_the_same_bits_in_any_batch_in_the_interpreter():
    with interpreted_in_order():
        assert_an_exact_mlp_has_the_same_bits(2, 256, 256, (128, 1))


@on_hopper
def test_an_exact_mlp_has_the_same_bits_in_any_batch_on_the_card():
    counts = 2048, 1, 16, 64, 192, 256, 640
    assert_an_exact_mlp_has_the_same_bits(jax.devices()[0].core_count, 3584, 18944, counts)


# A case, and the rows, columns, shared operand and splits of its blocks.
BLOCKS = [
    (Case("all", 264, 320, 136), (256, 72, "", 1)),
    (Case("out", 264, 320, 136), (256, 128, "", 1)),
    (Case("out", 64, 1152, 64), (64, 32, "", 2)),
    (Case("gate", 200, 256, 96, True), (192, 48, "", 1)),
    (Case("gate", 24, 256, 256), (64, 128, "", 1)),
    (Case("gate", 72, 256, 256), (128, 128, "", 1)),
    (Case("gate", 192, 256, 256), (128, 128, "", 1)),
    (Case("all", 520, 1152, 328), (256, 128, "x", 1)),
    (Case("out", 520, 1152, 328, True), (128, 128, "weight", 2)),
    (Case("gate", 448, 1152, 384), (128, 128, "weight", 1)),
]


def with_blocks(case, sizes):
    """On two multiprocessors, so that each has several turns. A gate's result may be in FP8."""

    def call(arrays):
        weight = hopper.in_halves(arrays["weight"], 2 if case.use == "gate" else 1)
        norm = Norm(arrays["scale"], EPS) if "scale" in arrays else None
        x = xla.quantize_rows(arrays["x"], xla.input_group(weight, bool(norm)), norm)
        problem = hopper.problem_of(x, weight, case.rows, wants_fp8=case.use == "gate")
        blocks = fit(problem, 2, *sizes)
        addends = arrays.get("bias"), arrays.get("residual")
        y = hopper.linear(x, weight, blocks, case.rows, case.dtype, *addends)
        plain = fit(problem._replace(wants_fp8=False), 2, *sizes)
        return y, hopper.linear(x, weight, plain, case.rows, case.dtype) if blocks.quantizes else y

    return call


def assert_blocks_are_right(case, sizes):
    arrays = case.arrays()
    y, plain = jax.device_get(jax.jit(with_blocks(case, sizes))(arrays))
    assert_close(plain, in_float64(**arrays))
    ends_in_a_slab = case.rows > 64 and case.rows % 64  # Its scales would run into the next group.
    quantizes = case.use == "gate" and sizes[1] == GROUP and not ends_in_a_slab
    assert isinstance(y, Quantized) == quantizes
    if isinstance(y, Quantized):
        expected = quantize(plain, GROUP)
        assert y.values.tobytes() == expected.values.tobytes()
        np.testing.assert_array_equal(y.scales, expected.scales)


@needs_interpreter
@pytest.mark.parametrize(("case", "sizes"), BLOCKS, ids=str)
def test_each_kind_of_block_in_the_interpreter(case, sizes):
    with interpreted():
        assert_blocks_are_right(case, sizes)


@needs_compiler
@pytest.mark.parametrize(("case", "sizes"), BLOCKS, ids=str)
def test_each_kind_of_block_compiles(case, sizes):
    compiled = compile_on(with_blocks(case, sizes), [case.shapes()], *CARDS["sm_90"])
    assert "mosaic_gpu" in compiled.as_text()


@on_hopper
@pytest.mark.parametrize(("case", "sizes"), BLOCKS, ids=str)
def test_each_kind_of_block_on_the_card(case, sizes):
    assert_blocks_are_right(case, sizes)


def test_blocks_fit_the_card_and_exact_ones_never_split():
    sizes = [(128, 64), (576, 960), (3584, 18944), (18944, 3584)]
    kinds = [(False, False), (True, False), (True, True)]
    for rows, size, halves, kind in itertools.product([1, 100, 256, 8192], sizes, (1, 2), kinds):
        blocks = choose_blocks(Problem(rows, *size, halves, *kind), 114, exact=True)
        stage = (blocks.rows + halves * blocks.columns) * blocks.depth
        assert blocks.stages * stage + 128 * blocks.workers * blocks.columns <= 222 * 1024
        assert 0 < blocks.teams * (2 if blocks.shared else 1) <= 114
        assert blocks.splits == 1


QUANTIZED = [(576, 576, True), (576, GROUP, False), (2304, GROUP, True), (2304, 2304, False)]


def assert_quantizes_as_xla_does(inputs, group, has_norm, rows):
    arrays = Case("qkv", rows, inputs, 8).arrays()
    x = arrays["x"]
    x[1] = 0
    norm = Norm(arrays["scale"], EPS) if has_norm else None
    got = jax.jit(lambda x: quantizer.quantize_rows(x, group, norm))(x)
    want = jax.jit(lambda x: xla.quantize_rows(x, group, norm))(x)
    assert np.asarray(got.values)[:, :inputs].tobytes() == np.asarray(want.values).tobytes()
    np.testing.assert_allclose(got.scales, want.scales, rtol=1e-5 if has_norm else 0)


@needs_interpreter
@pytest.mark.parametrize("form", QUANTIZED, ids=str)
def test_the_quantizer_in_the_interpreter(form):
    with interpreted():
        assert_quantizes_as_xla_does(*form, rows=8)


@on_hopper
@pytest.mark.parametrize("form", QUANTIZED, ids=str)
def test_the_quantizer_on_the_card(form):
    assert_quantizes_as_xla_does(*form, rows=1024)


def expert_shapes(tokens, count, top_k, hidden, inner, in_blocks=False):
    array = jax.ShapeDtypeStruct
    return (
        array((tokens, hidden), BF16),
        weight_shape((count, 2, inner, hidden), in_blocks),
        weight_shape((count, 1, hidden, inner), in_blocks),
        Routing(array((tokens, top_k), jnp.int32), array((tokens, top_k), jnp.float32)),
    )


def assert_experts_are_right(backend, skew, tokens, in_blocks, **sizes):
    rng = np.random.default_rng(1)
    x, *weights, _ = expert_shapes(tokens, **sizes, in_blocks=in_blocks)
    x = rng.standard_normal(x.shape).astype(BF16)
    gate_up, down = (random_weight(rng, weight) for weight in weights)
    experts = choose(skew, tokens, sizes["count"], sizes["top_k"])
    shares = rng.random(experts.shape, np.float32)
    rounded_x = rounded(x, gate_up.group)
    expected = np.zeros(x.shape)
    for expert in range(sizes["count"]):
        rows, places = np.nonzero(experts == expert)
        if not len(rows):
            gate_up.scales[:, expert] = down.scales[:, expert] = np.nan  # It must reach no result.
            continue
        first, second = (
            dequantize(
                Quantized(weight.values[expert], weight.scales[:, expert], weight.group), float
            )
            for weight in (gate_up, down)
        )
        gate, up = rounded_x[rows] @ first.mT
        inner = rounded((gate / (1 + np.exp(-gate)) * up).astype(BF16), GROUP)
        expected[rows] += shares[rows, places, None] * (inner @ second[0].T)
    found = np.asarray(jax.jit(backend.experts)(x, gate_up, down, Routing(experts, shares)), float)
    # A small error in an inner value may tip it to the next one in FP8.
    assert_close(found, expected, 0.06)
    assert_close(found.reshape(1, -1), expected.reshape(1, -1), 0.025)


def test_experts_in_plain_xla():
    assert_experts_are_right(Backend(), "lone", 37, True, count=5, top_k=2, hidden=256, inner=128)


@needs_interpreter
@pytest.mark.parametrize(
    ("skew", "tokens", "in_blocks", "inner"),
    [("random", 1, True, 256), ("same", 70, False, 192), ("lone", 150, False, 256)],
)
def test_experts_in_the_interpreter(skew, tokens, in_blocks, inner):
    with interpreted():
        sizes = dict(count=4, top_k=2, hidden=256, inner=inner)
        assert_experts_are_right(Backend("hopper", 3), skew, tokens, in_blocks, **sizes)


@needs_compiler
@pytest.mark.parametrize(("tokens", "in_blocks"), [(1, False), (256, True), (8192, False)])
def test_experts_compile_within_the_estimate_of_their_memory(tokens, in_blocks):
    shapes = expert_shapes(tokens, **QWEN3_30B, in_blocks=in_blocks)
    compiled = compile_on(HOPPER.experts, shapes, *CARDS["sm_90"])
    assert "mosaic_gpu" in compiled.as_text()
    estimate = HOPPER.experts_workspace(8 * tokens, 128, 768, 2048, BF16)
    assert 0 < compiled.memory_analysis().temp_size_in_bytes <= estimate


@on_hopper
@pytest.mark.parametrize(
    ("skew", "tokens", "in_blocks"),
    [("random", 1, False), ("lone", 128, True), ("same", 128, False), ("random", 1024, False)],
)
def test_experts_on_the_card(skew, tokens, in_blocks):
    backend = Backend("hopper", jax.devices()[0].core_count)
    assert_experts_are_right(backend, skew, tokens, in_blocks, **QWEN3_30B | dict(count=32))
