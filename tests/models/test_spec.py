import dataclasses

import jax
import pytest

from jaxserve.models.families import read_config
from jaxserve.models.spec import MLPSpec
from jaxserve.models.weights.blueprint import build

SHAPE = dict(
    hidden_size=48,
    intermediate_size=80,
    num_hidden_layers=3,
    num_attention_heads=12,
    num_key_value_heads=2,
    head_dim=8,
    rms_norm_eps=1e-4,
)
QWEN3 = read_config(dict(model_type="qwen3", **SHAPE))


def test_the_config_reports_what_its_layers_have_in_common():
    expected = dict(
        num_layers=3,
        num_heads=12,
        num_kv_heads=2,
        group_size=6,
        head_dim=8,
        intermediate_size=80,
        norm_eps=1e-4,
        qkv_bias=False,
        output_bias=False,
        mlp_bias=False,
        qk_norm=True,
    )
    assert {name: getattr(QWEN3, name) for name in expected} == expected


@pytest.mark.parametrize("shards, heads_each", [(1, 2), (2, 1), (3, 2), (4, 1)])
def test_a_cache_gives_each_device_whole_kv_heads(shards, heads_each):
    caches = QWEN3.caches(16, "bfloat16", shards)
    assert len(caches) == 3
    (pages,) = caches[0].buffers
    assert pages.shape(5, shards) == (5, heads_each * shards, 2, 16, 8)
    assert caches[0].page_bytes == heads_each * 2 * 16 * 8 * 2


def test_each_layer_is_built_from_its_own_spec():
    first, *others = QWEN3.layers
    wider = dataclasses.replace(first, mlp=MLPSpec(96, bias=False))
    blueprint = build(dataclasses.replace(QWEN3, layers=(wider, *others)), "float32")
    decoder = blueprint.bind(blueprint.shapes)
    shapes = [jax.tree.leaves(layer.mlp.down)[0].shape for layer in decoder.layers]
    assert shapes == [(48, 96), (48, 80), (48, 80)]
