import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxserve.ops.backend import Backend
from jaxserve.ops.linear.matvec import matvec
from jaxserve.ops.norm import Norm
from tests.ops.kernels import interpreted, lowers_for_cuda, needs_interpreter, on_hopper

EPS = 4.0  # large enough to matter
# As a layer uses it: (normed, gated, with an addend).
USES = [(True, False, True), (True, False, False), (True, True, False), (False, False, True)]


def case(use, width, outputs, dtype, offset=0):
    """A jitted call, its arguments, and the answer in float64."""
    (normed, gated, adds), rng = use, np.random.default_rng(width)
    x, scale, addend = (rng.standard_normal((1, n)).astype(dtype) for n in (width, width, outputs))
    weight = (rng.standard_normal((1 + gated, outputs, width)) * 4 / width**0.5).astype(dtype)
    wide = x.astype(float)
    if normed:
        wide *= (scale.astype(float) + offset) / np.sqrt(np.mean(wide**2) + EPS)
    y = wide @ weight.astype(float).swapaxes(1, 2)
    want = (y[0] / (1 + np.exp(-y[0])) * y[1] if gated else y[0]) + adds * addend.astype(float)

    def call(x, weight, scale, addend):
        norm = Norm(scale, EPS, offset) if normed else None
        return matvec(x, weight, norm, gated, addend if adds else None)

    return jax.jit(call), (x, weight, scale[0], addend), want


def assert_is_right(call, arguments, want):
    np.testing.assert_allclose(np.asarray(call(*arguments), float), want, rtol=5e-3, atol=1e-4)


@pytest.mark.parametrize("use", USES)
def test_lowers_for_cuda(use):
    call, arguments, _ = case(use, 3584, 64, jnp.bfloat16)
    assert lowers_for_cuda(call, *arguments)


@pytest.mark.parametrize("rows", [1, 8])
@pytest.mark.parametrize("all_reduce", [False, True])
def test_no_kernel_applies_a_gate_before_an_all_reduce(rows, all_reduce):
    def linear(x, weight):
        return Backend("hopper", 132).linear(x, weight, gated=True, all_reduce=all_reduce)

    arguments = np.ones((rows, 256), jnp.bfloat16), np.ones((2, 128, 256), jnp.bfloat16)
    assert lowers_for_cuda(linear, *arguments) != all_reduce


@needs_interpreter
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("offset", [0, 1])
def test_is_right_in_the_interpreter(use, offset):
    with interpreted():
        assert_is_right(*case(use, 576, 8, jnp.bfloat16, offset))


@on_hopper
@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize(
    "width, outputs, dtype",
    [(18944, 3584, jnp.bfloat16), (576, 960, jnp.bfloat16), (128, 64, jnp.float16)],
)
def test_is_right_on_the_card(use, width, outputs, dtype):
    assert_is_right(*case(use, width, outputs, dtype))
