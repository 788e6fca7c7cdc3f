import jax
import numpy as np
import pytest

from jaxserve.models.context import Context
from jaxserve.models.families import read_config
from jaxserve.models.weights import blueprint as weights
from jaxserve.models.weights.dummy import dummy_weights
from tests.models import dense
from tests.tiny import VOCAB_SIZE, edit_json, make_checkpoint, reference_logprobs

TOKENS = np.random.default_rng(0).integers(8, VOCAB_SIZE, 96).tolist()
ORIGINAL = dict(original_max_position_embeddings=64)


def assert_matches_transformers(model, tokens=TOKENS):
    np.testing.assert_allclose(
        dense.logprobs(model, tokens), reference_logprobs(model, tokens), atol=1e-3
    )


@pytest.mark.parametrize(
    "family, overrides",
    [
        ("llama", {}),
        ("llama", dict(attention_bias=True, mlp_bias=True, head_dim=8, num_key_value_heads=4)),
        ("mistral", dict(num_key_value_heads=1, sliding_window=20)),
        ("qwen2", dict(use_sliding_window=True, sliding_window=20, max_window_layers=1)),
        ("gemma3_text", dict(attention_bias=True, tie_word_embeddings=False)),
        ("qwen2", dict(tie_word_embeddings=True)),
        ("qwen3", {}),
    ],
)
def test_each_family_matches_transformers(tmp_path, family, overrides):
    assert_matches_transformers(make_checkpoint(tmp_path, family, **overrides))


@pytest.mark.parametrize(
    "scaling",
    [
        dict(type="linear", factor=4.0),
        dict(rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL),
        dict(type="yarn", factor=4.0),
        dict(rope_type="yarn", factor=32.0, truncate=False, beta_fast=8, **ORIGINAL),
        dict(rope_type="yarn", factor=32.0, mscale=1.0, mscale_all_dim=0.5, **ORIGINAL),
        dict(rope_type="yarn", factor=32.0, attention_factor=0.8, **ORIGINAL),
    ],
)
def test_rope_scaling_matches_transformers_in_both_layouts(tmp_path, scaling):
    config = make_checkpoint(tmp_path) / "config.json"
    edit_json(config, rope_parameters=..., rope_theta=500.0, rope_scaling=scaling)
    assert_matches_transformers(tmp_path)
    old = dense.load(tmp_path)[0].config

    new = dict(rope_theta=500.0, **scaling)
    edit_json(config, rope_parameters=new, rope_theta=..., rope_scaling=...)
    assert dense.load(tmp_path)[0].config == old


def test_gemma_s_published_settings_mean_what_transformers_5_saves(tmp_path):
    config = make_checkpoint(tmp_path, "gemma3_text") / "config.json"
    saved = dense.load(tmp_path)[0].config
    edit_json(config, rope_parameters=..., layer_types=..., tie_word_embeddings=...)
    edit_json(config, rope_theta=1000.0, rope_local_base_freq=50.0, sliding_window_pattern=2)
    edit_json(config, rope_scaling=dict(rope_type="linear", factor=8.0))
    assert dense.load(tmp_path)[0].config == saved
    assert_matches_transformers(tmp_path)


def test_real_weights_match_transformers():
    assert_matches_transformers("HuggingFaceTB/SmolLM2-135M-Instruct", [504, 3575, 282, 4649, 314])


def test_bfloat16_is_close_and_gives_float32_logits(tmp_path):
    ours = dense.logprobs(make_checkpoint(tmp_path, "qwen2"), TOKENS, "bfloat16")
    assert ours.dtype == np.float32
    assert 1e-3 < np.abs(ours - reference_logprobs(tmp_path, TOKENS)).mean() < 0.1


def test_gradients_reach_every_weight(tmp_path):
    blueprint, leaves = dense.load(make_checkpoint(tmp_path, "qwen3"))

    def loss(leaves):
        return dense.forward(blueprint.bind(leaves), np.array(TOKENS))[:, 9].sum()

    for gradient in jax.jit(jax.grad(loss))(leaves):
        assert np.isfinite(gradient).all() and np.abs(gradient).max() > 0


def test_attention_is_traced_once_and_each_layer_keeps_its_own_cache():
    shape = dict(hidden_size=8, intermediate_size=8, num_attention_heads=2, vocab_size=8)
    config = read_config(dict(model_type="llama", num_hidden_layers=5, **shape))
    blueprint = weights.build(config, "float32")
    traces = []

    def attend(step, qkv, cache, window):
        q, _, _ = qkv.split()
        traces.append(q.shape)
        return q, cache + step

    @jax.jit
    def run(leaves, caches, step):
        decoder = blueprint.bind(leaves)
        rotations = decoder.rotations(np.zeros((1, 3)))
        context = Context(rotations=rotations, attend=jax.tree_util.Partial(attend, step))
        return decoder.trunk(np.ones((3, 8)), caches, context)[1]

    assert run(dummy_weights(blueprint), list(np.arange(5)), 10) == [10, 11, 12, 13, 14]
    assert traces == [(3, 2, 1, 4)]
