from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxserve.ops.linear.gated import gated_product


def relative_error(rows, width, inner, dtype, **options):
    rng = np.random.default_rng(rows)
    x = rng.standard_normal((rows, width), np.float32).astype(dtype)
    weight = (rng.standard_normal((2, inner, width), np.float32) * 2 / width**0.5).astype(dtype)
    gate, up = x.astype(np.float32) @ weight.astype(np.float32).swapaxes(1, 2)
    want = gate / (1 + np.exp(-gate)) * up
    got = np.asarray(jax.jit(partial(gated_product, **options))(x, weight), np.float32)
    return np.linalg.norm(got - want) / np.linalg.norm(want)


@pytest.mark.parametrize("rows", [256, 8192])
def test_lowers_for_cuda(rows):
    shapes = (jax.ShapeDtypeStruct(s, jnp.bfloat16) for s in [(rows, 3584), (2, 18944, 3584)])
    traced = jax.jit(partial(gated_product, multiprocessors=132)).trace(*shapes)
    assert "mosaic_gpu" in traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="the interpreter needs jax 0.12")
def test_is_right_in_the_interpreter():
    interpret = plgpu.InterpretGPUParams(detect_races=True)
    assert (
        relative_error(256, 192, 256, jnp.bfloat16, multiprocessors=2, interpret=interpret) < 4e-3
    )


@pytest.mark.gpu
@pytest.mark.parametrize(
    "rows, width, inner, dtype",
    [
        (1, 1536, 8960, jnp.bfloat16),
        (192, 1536, 8960, jnp.bfloat16),
        (256, 1536, 8960, jnp.bfloat16),
        (1000, 576, 1600, jnp.bfloat16),
        (3072, 64, 4096, jnp.float16),
    ],
)
def test_is_right_on_the_card(rows, width, inner, dtype):
    card = jax.devices()[0]
    if card.compute_capability != "9.0":
        pytest.skip("needs a Hopper GPU")
    assert relative_error(rows, width, inner, dtype, multiprocessors=card.core_count) < 4e-3
