"""The rule that makes FP8 values and scales."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxserve.ops.fp8.quantized import FP8, dequantize, quantize
from jaxserve.ops.fp8.xla import quantize_rows
from jaxserve.ops.norm import Norm, rms_norm


def values():
    """Rows of very different sizes, with ties, zeros and values that underflow."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((12, 300)) * 2.0 ** rng.integers(-18, 1, (12, 300))
    x *= 2.0 ** rng.integers(-30, 30, (12, 1))
    x[0] = 0
    x[1] = np.linspace(-448, 448, 300).round()
    x[2] = np.arange(300) + 150
    return x.astype(np.float32)


@pytest.mark.parametrize("group", [128, 300])
def test_numpy_and_xla_give_the_nearest_value_under_the_least_scale(group):
    x = values()
    ours = quantize(x, group)
    for index, start in enumerate(range(0, 300, group)):
        run = x[1:, start : start + group]
        scales = 2 ** np.ceil(np.log2(np.abs(run).max(axis=1).astype(float) / 448))
        np.testing.assert_array_equal(ours.scales[index, 1:], scales)
        expected = (run / scales[:, None]).astype(np.float32).astype(FP8)
        assert ours.values[1:, start : start + group].tobytes() == expected.tobytes()
    assert not dequantize(ours, np.float32)[0].any()
    compiled = jax.jit(quantize, static_argnums=1)(x, group)
    assert np.asarray(compiled.values).tobytes() == ours.values.tobytes()
    np.testing.assert_array_equal(compiled.scales, ours.scales)


def test_a_rounded_value_fits_bfloat16_and_stays_as_it_is():
    once = dequantize(quantize(values(), 128), np.float32)
    twice = dequantize(quantize(once.astype(jnp.bfloat16), 128), np.float32)
    np.testing.assert_array_equal(twice, once)


def test_a_normed_row_is_close_and_does_not_depend_on_the_others():
    rng = np.random.default_rng(1)
    x = rng.standard_normal((3, 256), np.float32)
    norm = Norm(rng.uniform(0.5, 2, 256).astype(np.float32), 0.5)
    rounded = jax.jit(lambda x: dequantize(quantize_rows(x, 128, norm), jnp.float32))
    np.testing.assert_allclose(rounded(x), rms_norm(x, norm), rtol=2**-4, atol=1e-4)
    beside_others = x * np.float32([[1], [1e9], [np.nan]])
    np.testing.assert_array_equal(rounded(beside_others)[0], rounded(x)[0])
