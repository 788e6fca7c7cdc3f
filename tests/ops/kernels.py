"""The three ways to test a Mosaic GPU kernel: lowered, interpreted, and on the card."""

import functools

import jax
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


def on_hopper(test):
    @functools.wraps(test)
    def skipping(*arguments, **named):
        if jax.devices()[0].compute_capability != "9.0":
            pytest.skip("needs a Hopper GPU")
        test(*arguments, **named)

    return pytest.mark.gpu(skipping)
