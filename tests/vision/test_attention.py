import jax
import numpy as np
import pytest

from jaxserve.models.families import read_config
from jaxserve.models.towers.patches import blank_patches
from jaxserve.models.weights import blueprint as weights
from jaxserve.ops.attention import vision as vision_attention


def dense(q, k, v, visible):
    scores = np.where(visible, np.einsum("qhd,khd->hqk", q, k) * q.shape[-1] ** -0.5, -1e30)
    shares = np.exp(scores - scores.max(-1, keepdims=True))
    return np.einsum("hqk,khd->qhd", shares / shares.sum(-1, keepdims=True), v)


@pytest.fixture
def inputs():
    rng = np.random.default_rng(0)
    windows = np.repeat(np.arange(30), rng.integers(1, 13, 30))[:150]
    return *rng.normal(size=(3, 160, 2, 8)).astype(np.float32), np.pad(
        windows, (0, 160 - len(windows)), constant_values=-1
    )


def test_ragged_windows_match_a_dense_mask(inputs):
    q, k, v, windows = inputs
    ours = jax.jit(vision_attention.window_attention, static_argnums=4)(*inputs, 12)
    assert np.isfinite(ours).all()
    expected = dense(q, k, v, windows[:, None] == windows)
    np.testing.assert_allclose(ours[windows >= 0], expected[windows >= 0], atol=1e-5)


def test_full_attention_in_blocks_ignores_padding(inputs, monkeypatch):
    monkeypatch.setattr(vision_attention, "MAX_SCORES", 2 * 160 * 20)
    q, k, v, windows = inputs
    ours = jax.jit(vision_attention.full_attention)(*inputs)
    np.testing.assert_allclose(ours, dense(q, k, v, windows >= 0), atol=1e-5)


def traced_tower(tokens, dtype):
    """Two blocks at Qwen2.5-VL-7B's width: one with windows and one without."""
    tower = dict(depth=2, hidden_size=1280, fullatt_block_indexes=[1])
    config = read_config(dict(model_type="qwen2_5_vl", num_hidden_layers=1, vision_config=tower))
    blueprint = weights.build(config, dtype)
    run = jax.jit(lambda leaves, patches: blueprint.bind(leaves).vision(patches, 1.0, 0.0))
    return run.trace(blueprint.shapes, blank_patches(config.vision, tokens))


def test_the_towers_memory_is_not_quadratic():
    small, large = (
        traced_tower(tokens, "float32").lower().compile().memory_analysis().temp_size_in_bytes
        for tokens in (2048, 8192)
    )
    assert large < 4.5 * small


def test_the_tower_lowers_for_cuda():
    assert "bf16" in traced_tower(768, "bfloat16").lower(lowering_platforms=("cuda",)).as_text()
