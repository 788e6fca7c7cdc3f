"""Qwen3.5 against transformers, in what `test_families.py` does not ask of every family."""

import copy
import dataclasses
import shutil

import jax
import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

from jaxserve import LLM, SamplingParams
from jaxserve.config import EngineConfig
from jaxserve.models.families import read_config
from jaxserve.models.weights.blueprint import build
from jaxserve.models.weights.checkpoint import Checkpoint
from jaxserve.ops.backend import Backend
from jaxserve.runtime.devices.mesh import choose_mesh
from jaxserve.runtime.geometry import Geometry
from jaxserve.runtime.runner import _executor
from jaxserve.training import token_logprobs
from tests import tiny
from tests.engine.test_speculation import COMMON, accepting
from tests.engines import DRAFTS, id_prompt, preempting
from tests.fp8 import reference as fp8
from tests.lora.reference import SCORED, Adapted, assert_matches
from tests.models import dense
from tests.models.test_experts import assert_routes, expected_experts, stacked
from tests.models.test_families import TIGHT, Case, assert_serves, expected_logprobs, make_case
from tests.parallel.test_programs import collectives

TOKENS = id_prompt(150)["prompt_token_ids"]
SAMPLED = SamplingParams(max_tokens=20, ignore_eos=True, seed=0, logprobs=0)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.make_checkpoint(tmp_path_factory.mktemp("dense"), "qwen3_5")


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return tiny.make_checkpoint(tmp_path_factory.mktemp("text"), "qwen3_5_text")


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    return tiny.make_checkpoint(tmp_path_factory.mktemp("moe"), "qwen3_5_moe")


@pytest.fixture
def llm(borrow, folder):
    return borrow(folder, **TIGHT)


def plain_case(tokens):
    return Case({"prompt_token_ids": tokens}, tokens, {})


def sample_from(llm, folder, prompts):
    """Without prompt logprobs, which make a sequence resume a page earlier."""
    cases = list(map(plain_case, prompts))
    outputs = llm.generate([case.prompt for case in cases], SAMPLED, use_tqdm=False)
    for case, output in zip(cases, outputs, strict=True):
        (sample,) = output.outputs
        expected = expected_logprobs(folder, case, sample.token_ids)[-SAMPLED.max_tokens :]
        np.testing.assert_allclose(sample.logprobs.values, expected, atol=1e-3)
    return outputs


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_5_moe_text", {}),
        ("qwen3_5", dict(tie_word_embeddings=True, linear_num_value_heads=2)),
        pytest.param(
            "qwen3_5_text",
            dict(linear_num_value_heads=6, linear_conv_kernel_dim=2, attention_bias=True),
            marks=pytest.mark.wide,
        ),
    ],
)
def test_logprobs_match_transformers(tmp_path, family, settings):
    folder = tiny.make_checkpoint(tmp_path, family, **settings)
    wanted = tiny.reference_logprobs(folder, TOKENS)
    np.testing.assert_allclose(dense.logprobs(folder, TOKENS), wanted, atol=1e-3)


def test_the_next_turn_resumes_after_the_answer_or_the_prompt(llm, folder):
    (first,) = sample_from(llm, folder, [TOKENS[:60]])
    after_answer = TOKENS[:60] + first.outputs[0].token_ids + TOKENS[60:70]
    # A template that drops the reasoning also changes the end of the prompt.
    after_prompt = TOKENS[:57] + TOKENS[80:110]
    outputs = sample_from(llm, folder, [after_answer, after_prompt])
    assert outputs[0].num_cached_tokens >= 64
    assert outputs[1].num_cached_tokens == 48


def test_equal_prompts_and_their_samples_compute_the_prompt_once(llm, folder):
    before = llm.stats().prompt_tokens_computed
    assert_serves(llm, folder, [plain_case(TOKENS[:60])] * 2, n=2)
    assert llm.stats().prompt_tokens_computed - before <= 60 + 3  # Each has its own last token.


def test_choices_compute_their_context_once(llm, folder):
    cases = [plain_case(TOKENS[:100] + TOKENS[start:][:5]) for start in (100, 110, 120)]
    outputs = assert_serves(llm, folder, cases, max_tokens=1)
    assert [output.num_cached_tokens >= 80 for output in outputs] == [False, True, True]


@pytest.mark.parametrize("level", [1, 2])
def test_no_snapshot_outlives_a_sleep(llm, folder, level):
    sample_from(llm, folder, [TOKENS[:60]])
    llm.sleep(level)
    llm.wake_up()
    if level == 2:
        llm.load_weights(folder)
    (output,) = sample_from(llm, folder, [TOKENS[:60]])
    assert output.num_cached_tokens == 0


def test_an_update_from_a_trainer_that_holds_only_the_text_model(llm, folder, tmp_path):
    new = tiny.make_checkpoint(tmp_path, "qwen3_5", seed=1)
    tensors = transformers.AutoModelForCausalLM.from_pretrained(new).state_dict()
    assert "model.layers.0.linear_attn.A_log" in tensors
    sample_from(llm, folder, [TOKENS[:60]])
    llm.load_weights(tensors)
    try:
        sample_from(llm, new, [TOKENS[:60]])
    finally:
        llm.load_weights(folder)


@pytest.mark.parametrize("prefix", ["model.", "model.language_model."])
def test_a_text_model_loads_under_either_prefix_beside_a_draft_head(text, tmp_path, prefix):
    held = stacked(text)
    tensors = {name.replace("model.", prefix, 1): tensor for name, tensor in held.items()}
    tensors["mtp.fc.weight"] = np.ones((64, 128), np.float32)
    renamed = shutil.copytree(text, tmp_path / "renamed")
    save_file(tensors, renamed / "model.safetensors")
    jax.tree.map(np.testing.assert_array_equal, dense.load(renamed)[1], dense.load(text)[1])


@pytest.mark.wide
def test_gradients_match_transformers(text):
    model = copy.deepcopy(tiny.reference_model(text))
    ids = torch.tensor(TOKENS).reshape(2, -1)
    expected = model(ids).logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]
    expected.mean().backward()
    config = Checkpoint.open(text).config

    def loss(weights):
        found = token_logprobs(config, weights, ids.numpy())[:, 1:]
        return found.mean(), found

    gradients, found = jax.grad(loss, has_aux=True)(stacked(text))
    np.testing.assert_allclose(found, expected.detach(), atol=1e-3)
    for name, weight in model.named_parameters():
        assert weight.grad.abs().max() > 1e-3
        np.testing.assert_allclose(gradients[name], weight.grad, atol=1e-4, err_msg=name)


@pytest.mark.wide
def test_two_devices_with_adapters_drafts_and_an_update(text, tmp_path):
    adapted = Adapted(text, tmp_path / "adapter", seed=1)
    options = dict(TIGHT, **DRAFTS, tensor_parallel_size=2, enable_lora=True, max_lora_rank=4)
    with LLM(text, devices="cpu", **options) as llm:
        params = dataclasses.replace(SCORED, n=2, max_tokens=40)
        with preempting(llm):
            outputs = llm.generate(
                [id_prompt(100)] * 2, params, lora_request=[adapted.request, None]
            )
        assert_matches(adapted.model, outputs[0])
        assert_matches(tiny.reference_model(text), outputs[1])
        with accepting(llm):
            (output,) = llm.generate(id_prompt(20), SamplingParams(**COMMON, prompt_logprobs=0))
        assert_matches(tiny.reference_model(text), output)

        # One for the embeddings, and two a layer, of which the last is in `sample`.
        executor = llm._engine.runner.executor
        assert collectives(executor, ("forward", 16)) == [("all-reduce", "f32[16,64]")] * 6
        states = jax.tree.leaves(executor.buffers["states"])
        assert {x.addressable_data(0).size / x.size for x in states} == {0.5}

        new = tiny.make_checkpoint(tmp_path / "new", "qwen3_5_text", seed=1)
        llm._engine.store.in_host_memory = False  # as on a GPU
        llm.load_weights(new)
        assert_serves(llm, new, [make_case(new)], n=2)
        np.testing.assert_equal(llm.get_weights(), stacked(new))


@pytest.mark.wide
def test_a_divided_step_of_a_published_width_lowers_with_both_kernels(tmp_path):
    settings = dict(model_type="qwen3_5_moe_text", num_hidden_layers=2, full_attention_interval=2)
    tiny.edit_json(tmp_path / "config.json", **settings)
    sizes = TIGHT | dict(max_num_seqs=32, max_num_batched_tokens=32, dtype="bfloat16")
    config = EngineConfig(tmp_path, load_format="dummy", tensor_parallel_size=2, **sizes)
    checkpoint = Checkpoint.open(tmp_path)
    geometry = Geometry.resolve(config, checkpoint, choose_mesh("cpu", 2))
    geometry = dataclasses.replace(geometry, backend=Backend("hopper", 132), pages=16)
    executor = _executor(build(geometry.model, geometry.dtype, geometry.mesh), geometry)
    lowered = executor.trace(("forward", 32)).lower(lowering_platforms=("cuda",)).as_text()
    assert "delta_pages" in lowered and "delta_tokens" in lowered


@pytest.mark.wide
def test_a_published_fp8_checkpoint_on_two_devices(text, tmp_path):
    # Blocks of 24 rows straddle the heads, and the sections of q, k and v.
    published, plain = fp8.publish(text, tmp_path, fp8.qwen_settings([24, 16]), (24, 16))
    with LLM(published, devices="cpu", tensor_parallel_size=2, **fp8.SMALL) as llm:
        weights = llm.get_weights()
        for name, tensor in fp8.stored(plain).items():
            np.testing.assert_allclose(weights[name], tensor, rtol=1e-6, err_msg=name)
        fp8.assert_matches(fp8.scored(llm), plain, round_weights=False)


@pytest.mark.wide
@pytest.mark.parametrize("devices", [1, 2])
def test_experts_are_routed_as_in_transformers(moe, tmp_path, devices):
    options = dict(TIGHT, enable_return_routed_experts=True, tensor_parallel_size=devices)
    cases = [make_case(moe, seed) for seed in range(3)]
    with LLM(moe, devices="cpu", **options) as llm:
        with preempting(llm):
            assert_routes(llm, moe, cases, n=2, max_tokens=40)

        # The states are computed again for cached pages, whose routing stays.
        llm.reset_prefix_cache()
        outputs = [assert_routes(llm, moe, cases[:1])[0] for _ in range(3)]
        assert outputs[-1].num_cached_tokens >= 64

        # One large coordinate, which all tokens share, decides the routing.
        tensors = load_file(moe / "model.safetensors")
        tensors["model.language_model.embed_tokens.weight"][:, 0] = 30
        for layer in range(3):
            tensors[f"model.language_model.layers.{layer}.mlp.gate.weight"][:, 0] = [
                0,
                1,
                0,
                0,
                2,
                0,
            ]
        skewed = shutil.copytree(moe, tmp_path / "skewed")
        save_file(tensors, skewed / "model.safetensors")
        llm.load_weights(skewed)
        (output,) = assert_routes(llm, skewed, [plain_case(TOKENS[:40])])
        assert (output.outputs[0].routed_experts == [4, 1]).all()

        llm.load_weights(stacked(moe))
        assert_routes(llm, moe, cases[:1])


@pytest.mark.wide
def test_token_logprobs_replays_a_routing_beside_the_shared_expert(moe):
    case = plain_case(TOKENS[:70])
    own = expected_experts(moe, case, [])[None]
    arguments = Checkpoint.open(moe).config, stacked(moe), np.array([case.tokens])
    found, other = (token_logprobs(*arguments, routed_experts=x)[0, 1:] for x in (own, 5 - own))
    np.testing.assert_allclose(found, expected_logprobs(moe, case, []), atol=1e-3)
    assert np.abs(other - found).mean() > 0.05


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        (dict(linear_num_value_heads=24), "linear_num_key_heads=16 must divide"),
        (dict(num_hidden_layers=3), "must give one layer full_attention"),
        (dict(layer_types=["mamba"] * 32), r"layer_types \['mamba'\] are not supported"),
        (dict(layer_types=["full_attention"]), "1 entries for 32 layers"),
        (dict(partial_rotary_factor=0.1), "must leave an even part"),
    ],
)
def test_settings_that_cannot_work_are_refused(fields, message):
    with pytest.raises(ValueError, match=message):
        read_config(dict(model_type="qwen3_5_text", **fields))


def test_devices_must_divide_the_key_heads(text):
    with pytest.raises(ValueError, match=r"2 DeltaNet key heads.*use one of 1, 2$"):
        LLM(text, devices="cpu", tensor_parallel_size=4)
