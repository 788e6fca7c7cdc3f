"""The families with more than plain layers, through the whole engine, against transformers."""

import shutil
from typing import NamedTuple

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from jaxserve import LLM, BeamSearchParams, SamplingParams
from jaxserve.models.weights.checkpoint import Checkpoint
from jaxserve.training import token_logprobs
from tests.engines import assert_clean, id_prompt, preempting
from tests.tiny import make_checkpoint, reference_logprobs, reference_model
from tests.vision.reference import noise, qwen3_inputs

# Steps of 16 tokens put chunk edges inside every picture, and three prompts do not fit the pages.
TIGHT = dict(
    block_size=16,
    num_gpu_blocks_override=16,
    max_model_len=192,
    max_num_batched_tokens=16,
    max_num_seqs=4,
)
IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
VIDEO = "<|vision_start|><|video_pad|><|vision_end|>"
# The family, and how the published checkpoints name its embedding.
FAMILIES = {
    "qwen3_vl": "model.language_model.embed_tokens.weight",
    "gemma3": "language_model.model.embed_tokens.weight",  # with a tower, and a window of 40
    "qwen3_5": "model.language_model.embed_tokens.weight",
}


class Case(NamedTuple):
    prompt: dict
    tokens: list
    inputs: dict  # transformers' others


def make_case(folder, seed=0):
    """A prompt of about 100 tokens, with two images and a video if the model takes them."""
    if not Checkpoint.open(folder).config.vision:
        prompt = id_prompt(100, seed)
        return Case(prompt, prompt["prompt_token_ids"], {})
    text = f"one {IMAGE} two{VIDEO}{IMAGE} three"
    frames = [noise(96, 64, seed + index) for index in range(3)]
    data = dict(image=[noise(290, 140, seed), noise(64, 140)], video=[frames])
    return Case(dict(prompt=text, multi_modal_data=data), *qwen3_inputs(folder, text, **data))


def expected_logprobs(folder, case, continuation):
    """Of every token after the first."""
    inputs = dict(case.inputs)
    if inputs:
        kinds = inputs["mm_token_type_ids"]
        inputs["mm_token_type_ids"] = torch.nn.functional.pad(kinds, (0, len(continuation)))
    tokens = [*case.tokens, *continuation]
    return reference_logprobs(folder, tokens, **inputs)[np.arange(len(tokens) - 1), tokens[1:]]


def assert_serves(llm, folder, cases, n=1, max_tokens=6):
    params = SamplingParams(
        n=n, max_tokens=max_tokens, ignore_eos=True, seed=0, logprobs=0, prompt_logprobs=0
    )
    outputs = llm.generate([case.prompt for case in cases], params, use_tqdm=False)
    for case, output in zip(cases, outputs, strict=True):
        assert output.prompt_token_ids == case.tokens
        for sample in output.outputs:
            entries = [*output.prompt_logprobs[1:], *sample.logprobs]
            found = [next(iter(entry.values())).logprob for entry in entries]
            expected = expected_logprobs(folder, case, sample.token_ids)
            np.testing.assert_allclose(found, expected, atol=1e-3)
    return outputs


@pytest.fixture(scope="module", params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def folder(family, tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp(family), family)


@pytest.fixture(scope="module")
def case(folder):
    return make_case(folder)


@pytest.fixture(scope="module")
def shared_llm(folder):
    with LLM(folder, devices="cpu", **TIGHT) as llm:
        yield llm


@pytest.fixture
def llm(shared_llm):
    shared_llm.reset_prefix_cache()
    yield shared_llm
    assert_clean(shared_llm)


def test_in_chunks_and_then_forked_from_the_cache(llm, folder, case):
    (cold,) = assert_serves(llm, folder, [case], max_tokens=50)
    recomputed = 17
    if llm.model_config.is_recurrent:  # Scoring resumes a page earlier, where this leaves a state.
        assert_serves(llm, folder, [case])
        recomputed += 16
    (warm,) = assert_serves(llm, folder, [case], n=4, max_tokens=24)
    assert len(set(cold.outputs[0].token_ids)) > 10  # A sure token's logprob would hide errors.
    assert cold.num_cached_tokens == 0
    assert warm.num_cached_tokens >= len(case.tokens) - recomputed


def test_under_preemption(llm, folder):
    cases = [make_case(folder, seed) for seed in range(3)]
    with preempting(llm):
        assert_serves(llm, folder, cases, n=2, max_tokens=40)


def test_in_beams(llm, folder, case):
    search = BeamSearchParams(beam_width=3, max_tokens=20, ignore_eos=True)
    (output,) = llm.beam_search(case.prompt, search)
    assert len(output.sequences) == 3
    for beam in output.sequences:
        expected = expected_logprobs(folder, case, beam.tokens[-20:])[-20:].sum()
        assert beam.cum_logprob == pytest.approx(expected, abs=1e-3)


def test_after_an_update_under_each_form_of_the_names(llm, family, folder, case, tmp_path):
    new = make_checkpoint(tmp_path, family, seed=1)
    published = llm.get_weights()
    assert FAMILIES[family] in published
    assert_serves(llm, folder, [case])
    llm.load_weights(reference_model(new).state_dict())
    assert_serves(llm, new, [case])
    llm.load_weights(published)
    assert_serves(llm, folder, [case])


def test_with_a_merged_adapter_and_from_orbax(llm, folder, case, tmp_path):
    import peft

    merged = shutil.copytree(folder, tmp_path / "merged")
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    adapted = peft.get_peft_model(type(reference_model(folder)).from_pretrained(folder), config)
    adapted.save_pretrained(tmp_path / "adapter")
    adapted.merge_and_unload().save_pretrained(merged)
    llm.merge_lora(tmp_path / "adapter")
    llm.save_checkpoint(tmp_path / "orbax")
    llm.merge_lora(None)
    with LLM(tmp_path / "orbax", devices="cpu", **TIGHT) as restored:
        assert_serves(restored, merged, [case])


@pytest.mark.wide
def test_on_two_devices(folder, case):
    with LLM(folder, devices="cpu", tensor_parallel_size=2, **TIGHT) as llm:
        assert_serves(llm, folder, [case], n=2)


def test_the_memory_plan_counts_every_buffer(llm):
    import jax

    held = sum(x.nbytes for x in jax.tree.leaves(llm._engine.runner.executor.buffers))
    claims = llm.memory_plan.claims
    assert held == sum(claims[name] for name in claims if not name.startswith(("logits", "work")))


@pytest.mark.parametrize("family", ["gemma3"], indirect=True)
def test_gemma_s_tower_is_left_out_and_images_are_refused(llm, folder):
    assert any("vision_tower" in name for name in load_file(folder / "model.safetensors"))
    with pytest.raises(ValueError, match=r"multi_modal_data.*only text"):
        llm.generate(dict(prompt="one", multi_modal_data=dict(image=noise(32, 32))))


def test_a_model_with_a_window_in_every_layer(tmp_path):
    folder = make_checkpoint(tmp_path, "mistral", sliding_window=7)
    with LLM(folder, devices="cpu", **TIGHT) as llm:
        assert_serves(llm, folder, [make_case(folder)], n=2, max_tokens=40)


def test_token_logprobs_on_text(folder):
    tokens = id_prompt(70)["prompt_token_ids"]
    config = Checkpoint.open(folder).config
    weights = load_file(folder / "model.safetensors")
    found = token_logprobs(config, weights, np.array([tokens]), chunk_size=16)
    expected = expected_logprobs(folder, Case({}, tokens, {}), [])
    np.testing.assert_allclose(found[0, 1:], expected, atol=1e-3)
