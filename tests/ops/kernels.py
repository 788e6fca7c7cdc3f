"""The three ways to test a Mosaic GPU kernel: lowered, interpreted, and on the card."""

import contextlib
import functools
from unittest import mock

import jax
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxserve.ops.backend import has_triton

needs_triton = pytest.mark.skipif(not has_triton(), reason="this jax has no Triton backend")
needs_interpreter = pytest.mark.skipif(
    jax.__version_info__ < (0, 12), reason="the interpreter needs jax 0.12"
)


def lowers_for_cuda(function, *arguments):
    lowered = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",))
    return "mosaic_gpu" in lowered.as_text()


def interpreted(detect_races=True):
    return plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=detect_races))


class _Steps:
    """A product that is added as the tensor cores do it: 16 inputs at a time, every row alike."""

    __array_ufunc__ = None  # so that `array + self` comes here

    def __init__(self, a, b, dtype):
        self.a, self.b = a.astype(np.float64), b.astype(np.float64)

    def __radd__(self, sums):
        for k in range(0, len(self.b), 16):
            sums = (sums + self.a[:, k : k + 16] @ self.b[k : k + 16]).astype(sums.dtype)
        return sums


@contextlib.contextmanager
def interpreted_in_order(detect_races=True):
    """The interpreter's own products are NumPy's, which round a row by its place in the matrix."""
    with interpreted(detect_races), mock.patch.object(np, "matmul", _Steps):
        yield
        jax.effects_barrier()


def on_hopper(test):
    @functools.wraps(test)
    def skipping(*arguments, **named):
        if jax.devices()[0].compute_capability != "9.0":
            pytest.skip("needs a Hopper GPU")
        test(*arguments, **named)

    return pytest.mark.gpu(skipping)
