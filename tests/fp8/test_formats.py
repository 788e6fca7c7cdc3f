"""Published FP8 checkpoints against their dequantized weights in transformers, and orbax."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from jaxserve import LLM, cli
from jaxserve.models.families.quantized import read_quantization
from tests.fp8.reference import (
    FP8,
    SMALL,
    assert_matches,
    compressed_settings,
    held_bits,
    is_product,
    publish,
    qwen_settings,
    scored,
    stored,
    wide,
)
from tests.tiny import edit_json, reference_logprobs
from tests.trainer.test_orbax import FORMAT_1

BLOCK = (24, 40)  # It divides no weight, so there are smaller blocks at the edges.
QWENS = qwen_settings(list(BLOCK), modules_to_not_convert=["lm_head"])
UP = "model.layers.0.mlp.up_proj.weight"


def is_weight(name):
    return is_product(name) and name.endswith("weight")


def is_mlp(name):
    return is_weight(name) and ".mlp." in name


@pytest.fixture(scope="module")
def qwens(tiny, tmp_path_factory):
    """A checkpoint in Qwen's format, and its dequantized weights."""
    return publish(tiny(), tmp_path_factory.mktemp("qwens"), QWENS, BLOCK, is_weight)


def assert_holds(llm, plain):
    weights = llm.get_weights()
    for name, tensor in stored(plain).items():
        np.testing.assert_array_equal(weights[name], tensor)


def test_qwens_format(borrow, qwens):
    llm = borrow(qwens[0], **SMALL)
    assert_holds(llm, qwens[1])
    assert_matches(scored(llm), qwens[1], round_weights=False)


@pytest.mark.parametrize(
    ("settings", "block", "is_quantized"),
    [
        (compressed_settings("channel", ignore=["lm_head"]), (1, None), is_weight),
        (compressed_settings("tensor", dynamic=False), (None, None), is_weight),
        wide(compressed_settings("block", list(BLOCK)), BLOCK, is_weight),
        wide(compressed_settings("channel", ignore=["re:.*self_attn"]), (1, None), is_mlp),
    ],
    ids=["channel", "tensor", "block", "without attention"],
)
def test_compressed_tensors(tiny, tmp_path, settings, block, is_quantized):
    folder, plain = publish(tiny(), tmp_path, settings, block, is_quantized)
    with LLM(folder, devices="cpu", **SMALL) as llm:
        assert_holds(llm, plain)
        assert_matches(scored(llm), plain, is_quantized=is_quantized, round_weights=False)


@pytest.mark.wide
def test_published_experts(tiny, tmp_path):
    block = (16, 16)  # With two devices, each has 12 of an expert's inner 24: parts of blocks.
    settings = qwen_settings(list(block))
    folder, plain = publish(tiny("qwen3_moe"), tmp_path, settings, block, is_weight)
    with LLM(folder, devices="cpu", tensor_parallel_size=2, **SMALL) as llm:
        assert_matches(scored(llm), plain, round_weights=False)


@pytest.mark.wide
def test_a_checkpoint_without_rounded_activations_is_dequantized(tiny, tmp_path):
    settings = compressed_settings("channel")
    settings["config_groups"]["group_0"]["input_activations"] = None
    folder, plain = publish(tiny(), tmp_path, settings, (1, None), is_weight)
    with LLM(folder, devices="cpu", **SMALL) as llm:
        for tokens, found in scored(llm):
            table = reference_logprobs(plain, tokens)
            np.testing.assert_allclose(found, table[range(len(found)), tokens[1:]], atol=1e-3)


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_an_update_from_a_published_folder_keeps_its_bits(tiny, qwens, as_on_a_gpu):
    with LLM(qwens[0], devices="cpu", **SMALL) as llm:
        llm._engine.store.in_host_memory = not as_on_a_gpu
        published = held_bits(llm)
        llm.load_weights(stored(tiny(seed=1)))
        found = llm.get_weights()[UP]
        np.testing.assert_allclose(found, stored(tiny(seed=1))[UP], rtol=2**-4, atol=1e-5)
        llm.load_weights(qwens[0])
        assert held_bits(llm) == published


def test_a_save_opens_with_the_same_bits_and_no_option(borrow, tiny, qwens, tmp_path):
    for name, llm in dict(own=borrow(tiny(), **FP8), qwens=borrow(qwens[0], **SMALL)).items():
        llm.save_checkpoint(tmp_path / name)
        assert json.loads((tmp_path / name / "jaxserve.json").read_text())["format"] == 2
        with LLM(tmp_path / name, devices="cpu", **SMALL) as opened:
            assert held_bits(opened) == held_bits(llm)
            assert scored(opened) == scored(llm)


def test_a_published_checkpoint_is_converted_as_it_is(borrow, qwens, tmp_path):
    cli.main(["convert", str(qwens[0]), str(tmp_path / "out")])
    with LLM(tmp_path / "out", devices="cpu", **SMALL) as llm:
        assert held_bits(llm) == held_bits(borrow(qwens[0], **SMALL))


def test_format_1_can_be_quantized():
    with LLM(FORMAT_1, devices="cpu", **SMALL) as plain, LLM(FORMAT_1, devices="cpu", **FP8) as llm:
        before = plain.get_weights()[UP]
        after = llm.get_weights()[UP]
    assert (before != after).any()
    np.testing.assert_allclose(after, before, rtol=2**-4, atol=1e-5)


def scheme(**changes):
    settings = compressed_settings("channel")
    group = settings["config_groups"]["group_0"]
    for key, change in changes.items():
        group[key] = (group[key] or {}) | change
    return settings


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (dict(quant_method="gptq"), "quant_method='gptq'"),
        (qwen_settings([128]), "weight_block_size must be two sizes"),
        (qwen_settings(None) | dict(fmt="e5m2"), "fmt='e5m2'"),
        (qwen_settings(None, modules_to_not_convert=["("]), "bad regex"),
        (scheme(weights=dict(type="int")), "weights.type='int8'"),
        (scheme(weights=dict(num_bits=4)), "weights.type='float4'"),
        (scheme(weights=dict(strategy="group")), "strategy='group'"),
        (scheme(input_activations=dict(symmetric=False)), "symmetric=False"),
        (scheme(output_activations=dict(num_bits=8)), "output_activations"),
        (scheme() | dict(sparsity_config=dict(format="sparse-24-bitmask")), "sparsity_config"),
    ],
)
def test_other_quantizations_are_refused_by_name(settings, words):
    with pytest.raises(ValueError, match=words):
        read_quantization({"quantization_config": settings})


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({UP + "_scale_inv": None}, "lacks its scales"),
        ({UP: torch.zeros(96, 64)}, "no such FP8 tensor"),
        ({UP + "_scale_inv": torch.ones(3, 3)}, r"scales of shape \(3, 3\)"),
        ({UP: torch.zeros(96, 64).to(torch.float8_e5m2)}, "F8_E5M2"),
    ],
)
def test_a_damaged_checkpoint_names_the_tensor(qwens, tmp_path, changes, words):
    folder = shutil.copytree(qwens[0], tmp_path / "damaged")
    tensors = load_file(folder / "model.safetensors") | changes
    save_file({k: x for k, x in tensors.items() if x is not None}, folder / "model.safetensors")
    with pytest.raises(ValueError, match=rf"(?=.*up_proj).*{words}"):
        LLM(folder, devices="cpu", **SMALL)


def test_fp8_values_without_their_scales_are_never_taken_for_weights(borrow, tiny, qwens, tmp_path):
    llm = borrow(tiny(), **FP8)
    values = load_file(qwens[0] / "model.safetensors")[UP]
    with pytest.raises(ValueError, match=r"up_proj.*(FP8|float8)"):
        llm.load_weights({UP: values})
    folder = shutil.copytree(qwens[0], tmp_path / "unmarked")
    edit_json(folder / "config.json", quantization_config=...)
    with pytest.raises(ValueError, match=r"_proj.*(FP8|float8|not a weight)"):
        LLM(folder, devices="cpu", **SMALL)
