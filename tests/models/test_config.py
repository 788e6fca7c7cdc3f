import subprocess
import sys

import pytest
import transformers

from jaxserve.models.families import read_config


def resolve(family="llama", generation=None, **fields):
    return read_config(dict(model_type=family, **fields), generation)


@pytest.mark.parametrize(
    "family",
    [
        "llama",
        "mistral",
        "qwen2",
        "qwen3",
        "qwen2_vl",
        "qwen2_5_vl",
        "qwen3_vl",
        "qwen3_moe",
        "qwen3_vl_moe",
        "gemma3_text",
        "gemma3",
        "qwen3_5_text",
        "qwen3_5",
        "qwen3_5_moe_text",
        "qwen3_5_moe",
    ],
)
def test_missing_fields_take_the_defaults_of_transformers(family):
    spelled_out = transformers.AutoConfig.for_model(family).to_dict()
    spelled_out.get("text_config", spelled_out)["eos_token_id"] = None
    assert len({resolve(family), read_config(spelled_out)}) == 1


def test_every_named_end_token_counts():
    config = resolve(eos_token_id=7, generation=dict(eos_token_id=[9, 7, 0]))
    assert config.eos_token_ids == (9, 7, 0)


SLIDING = dict(use_sliding_window=True)
MIXED = dict(layer_types=["sliding_attention", "full_attention", "sliding_attention"])


@pytest.mark.parametrize(
    "family, fields, windows",
    [
        ("mistral", {}, [128, 128, 128]),
        ("mistral", dict(sliding_window=None), [None] * 3),
        ("qwen2", dict(max_window_layers=0), [None] * 3),
        ("qwen2", SLIDING | dict(max_window_layers=1), [None, 128, 128]),
        ("qwen3", SLIDING | MIXED, [128, None, 128]),
        ("gemma3_text", dict(sliding_window_pattern=3), [128, 128, None]),
    ],
)
def test_a_window_belongs_to_a_layer_and_does_not_limit_the_length(family, fields, windows):
    config = resolve(family, **dict(num_hidden_layers=3, sliding_window=128) | fields)
    assert [layer.mixer.window for layer in config.layers] == windows
    config.check_length(config.max_positions)
    with pytest.raises(ValueError, match="positions"):
        config.check_length(config.max_positions + 1)


@pytest.mark.parametrize(
    "scaling, positions",
    [
        (dict(type="linear", factor=2), 4096),
        (dict(type="yarn", factor=4, original_max_position_embeddings=2048), 8192),
        (dict(type="yarn", factor=4, original_max_position_embeddings=512), 2048),
        (dict(type="llama3", factor=8, low_freq_factor=1, high_freq_factor=4), 2048),
    ],
)
def test_rope_scaling_sets_the_reach(scaling, positions):
    assert resolve(rope_scaling=scaling).max_positions == positions


@pytest.mark.parametrize(
    "fields, named",
    [
        (dict(architectures=["GPT2LMHeadModel"]), "GPT2LMHeadModel"),
        (dict(architectures=["LlamaForSequenceClassification"]), "LlamaForSequenceClassification"),
        (dict(quantization_config=dict(quant_method="awq")), "quantization_config"),
        (dict(hidden_act="gelu"), "hidden_act='gelu'"),
        (dict(num_key_value_heads=5), "num_key_value_heads=5"),
        (dict(partial_rotary_factor=0.5), "partial_rotary_factor"),
        (dict(rope_scaling=dict(type="dynamic", factor=2)), "'dynamic'"),
        (dict(rope_parameters=dict(rope_type="longrope")), "'longrope'"),
        (dict(rope_parameters=dict(rope_type="linear")), "'factor'"),
        (dict(rope_parameters=dict(full_attention=dict(rope_theta=1.0))), "layer type"),
        (dict(rope_scaling=dict(type="mrope", mrope_section=[1, 2, 3])), "mrope_section"),
        (dict(family="mistral", sliding_window=0), "sliding_window"),
        (dict(family="mistral", **MIXED), "layer_types has 3 entries"),
        (dict(family="gemma3_text", final_logit_softcapping=30.0), "final_logit_softcapping"),
        (dict(family="gemma3_text", use_bidirectional_attention=True), "bidirectional"),
        (dict(family="gemma3_text", hidden_activation="gelu"), "hidden_activation='gelu'"),
        (dict(family="qwen3_vl", vision_config=dict(depth=20)), "deepstack_visual_indexes"),
        (dict(family="qwen3_vl", text_config=dict(num_hidden_layers=3)), "deepstack"),
    ],
)
def test_maths_that_we_lack_is_refused_by_name(fields, named):
    with pytest.raises(ValueError, match=named):
        resolve(**fields)


def test_opening_a_checkpoint_imports_no_large_library():
    code = (
        "import sys, jaxserve.models.weights.checkpoint\n"
        "print({'transformers', 'torch'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
