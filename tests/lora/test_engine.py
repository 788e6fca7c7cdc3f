"""Unmerged adapters through the whole engine, against PEFT."""

import asyncio
import dataclasses
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxserve import (
    LLM,
    AsyncLLM,
    BeamSearchParams,
    EngineArgs,
    LLMEngine,
    RequestOutputKind,
    SamplingParams,
)
from jaxserve.lora.request import LoRARequest
from tests.engines import id_prompt, preempting
from tests.lora.conftest import OPTIONS
from tests.lora.reference import SCORED, Adapted, assert_matches, found_logprobs, token_logprobs
from tests.tiny import make_checkpoint, reference_model

PROMPT = id_prompt(40)  # two and a half pages, so that another's pages and scores could be reused


def run(llm, lora_request, params=SCORED):
    return llm.generate(PROMPT, params, use_tqdm=False, lora_request=lora_request)[0]


@pytest.mark.parametrize("devices", [1, 4])  # Four must repeat the two KV heads.
def test_more_adapters_than_places_on_one_prompt_under_preemption(borrow, base, adapters, devices):
    llm = borrow(base, **OPTIONS, **dict(tensor_parallel_size=4) if devices > 1 else {})
    requests = [None, *(each.request for each in adapters)] * 2
    models = [reference_model(base), *(each.model for each in adapters)] * 2
    params = dataclasses.replace(SCORED, n=2, max_tokens=28)
    with preempting(llm):
        outputs = llm.generate([PROMPT] * 8, params, use_tqdm=False, lora_request=requests)
    for model, request, output in zip(models, requests, outputs, strict=True):
        assert output.lora_request == request
        assert_matches(model, output)
    assert len({output.prompt_logprobs.values[-1].round(2) for output in outputs}) == 4


def test_a_vllm_program_with_several_adapters(base, adapters):
    engine = LLMEngine.from_engine_args(EngineArgs(model=str(base), device="cpu", **OPTIONS))
    queue = list(enumerate(adapters * 2))
    finished = []
    while queue or engine.has_unfinished_requests():
        if queue:
            number, each = queue.pop()
            engine.add_request(str(number), PROMPT, SCORED, lora_request=each.request)
        finished += [output for output in engine.step() if output.finished]
    engine.shutdown()
    assert len(finished) == 6
    for output in finished:
        assert_matches(adapters[int(output.request_id) % 3].model, output)


def test_swapping_compiles_nothing_and_the_plan_counts_the_adapters(llm, adapters):
    run(llm, adapters[0].request)
    compilations = llm.stats().compilations
    for each in adapters:
        assert_matches(each.model, run(llm, each.request))
    assert llm.stats().compilations == compilations
    held = sum(array.nbytes for array in llm._engine.runner.executor.buffers["factors"])
    assert llm._engine.memory_plan.claims["adapters (2 of rank 6)"] == held


def test_the_caches_go_by_an_adapter_s_content(llm, adapters, tmp_path):
    first, second, _ = adapters
    shutil.copytree(first.request.path, tmp_path, dirs_exist_ok=True)
    assert run(llm, first.request).num_cached_tokens == 0
    copy = LoRARequest("copy", 9, tmp_path)
    assert run(llm, copy).num_cached_tokens > 0
    assert run(llm, None).num_cached_tokens == 0

    shutil.copytree(second.request.path, tmp_path, dirs_exist_ok=True)
    assert_matches(first.model, run(llm, copy))  # It is read once.
    assert_matches(second.model, run(llm, dataclasses.replace(copy, load_inplace=True)))
    assert_matches(second.model, run(llm, copy))
    assert_matches(first.model, run(llm, dataclasses.replace(copy, lora_path=first.request.path)))


def test_beams_scores_and_chat(llm, base, adapters):
    models = [adapters[0].model, reference_model(base), adapters[1].model]
    requests = [adapters[0].request, None, adapters[1].request]
    params = BeamSearchParams(beam_width=2, max_tokens=6, ignore_eos=True)
    searches = llm.beam_search([PROMPT] * 3, params, lora_request=requests)
    context = PROMPT["prompt_token_ids"]
    scores = llm.score_continuations([context] * 3, [[9, 10]] * 3, False, lora_request=requests)
    for model, search, score in zip(models, searches, scores, strict=True):
        for beam in search.sequences:
            expected = token_logprobs(model, beam.tokens)[-6:].sum()
            assert beam.cum_logprob == pytest.approx(expected, abs=1e-3)
        expected = token_logprobs(model, [*context, 9, 10])[-2:]
        np.testing.assert_allclose(score.logprobs, expected, atol=1e-3)
    messages = [{"role": "user", "content": "The capital"}]
    assert_matches(models[0], llm.chat(messages, SCORED, False, lora_request=requests[0])[0])


@pytest.mark.parametrize("level", [1, 2])
def test_an_adapter_outlasts_sleep_and_sits_on_new_weights(llm, base, adapters, tmp_path, level):
    request = adapters[0].request
    run(llm, request)
    new = make_checkpoint(tmp_path / "new", seed=1, attention_bias=True, mlp_bias=True)
    llm.sleep(level)
    llm.wake_up()
    llm.load_weights(new)
    try:
        assert_matches(Adapted(new, tmp_path / "same", seed=1).model, run(llm, request))
    finally:
        llm.load_weights(base)


def test_a_running_request_keeps_its_adapter_through_removal_and_an_update(llm, base, adapters):
    first, second, _ = adapters
    engine = llm.llm_engine
    params = dataclasses.replace(SCORED, output_kind=RequestOutputKind.FINAL_ONLY)
    engine.add_request("old", PROMPT, params, lora_request=first.request)
    for _ in range(5):
        engine.step()
    assert engine.remove_lora(1) and not engine.remove_lora(1)
    llm.load_weights(base)
    engine.add_request("new", PROMPT, params, lora_request=LoRARequest("x", 1, second.request.path))
    outputs = {}
    while engine.has_unfinished_requests():
        outputs |= {output.request_id: output for output in engine.step()}
    assert_matches(first.model, outputs["old"])
    assert_matches(second.model, outputs["new"])


def test_the_host_keeps_the_adapters_used_last(llm, adapters):
    engine = llm.llm_engine
    for lora_id in (1, 2, 3, 1, 4):
        assert engine.add_lora(LoRARequest("x", lora_id, adapters[0].request.path))
    assert engine.list_loras() == {1, 3, 4}


def test_async_requests_share_steps(base, adapters):
    async def last(llm, request):
        return [each async for each in llm.generate(PROMPT, SCORED, lora_request=request)][-1]

    async def main(llm):
        assert await llm.add_lora(adapters[0].request)
        assert await llm.list_loras() == {1}
        outputs = await asyncio.gather(*(last(llm, each.request) for each in adapters))
        assert await llm.remove_lora(2)
        params = BeamSearchParams(beam_width=2, max_tokens=2, ignore_eos=True)
        return outputs, await llm.beam_search(PROMPT, params, lora_request=adapters[1].request)

    with AsyncLLM(base, devices="cpu", **OPTIONS) as llm:
        outputs, search = asyncio.run(main(llm))
    for each, output in zip(adapters, outputs, strict=True):
        assert_matches(each.model, output)
    expected = token_logprobs(adapters[1].model, search.sequences[0].tokens)[-2:].sum()
    assert search.sequences[0].cum_logprob == pytest.approx(expected, abs=1e-3)


def test_images(tmp_path):
    import torch

    from tests.vision.reference import IMAGE, noise, prompt_with, qwen_inputs

    base = make_checkpoint(tmp_path / "base", "qwen2_5_vl")
    language = Adapted(base, tmp_path / "language", 1, target_modules=r".*language.*_proj")
    tower = Adapted(base, tmp_path / "tower", 2, target_modules=["qkv", "q_proj"])
    image = noise(56, 140)
    prompt = dict(prompt_token_ids=prompt_with(IMAGE), multi_modal_data={"image": image})
    with LLM(base, devices="cpu", **OPTIONS | dict(logprobs_mode="raw_logprobs")) as llm:
        outputs = llm.generate([prompt] * 2, SCORED, False, lora_request=[None, language.request])
        with pytest.raises(ValueError, match=r"changes visual\..*merge_lora"):
            llm.generate(prompt, SCORED, False, lora_request=tower.request)
    expanded, inputs = qwen_inputs(base, prompt_with(IMAGE), image=[image])
    for model, output in zip([reference_model(base), language.model], outputs, strict=True):
        tokens = expanded + output.outputs[0].token_ids
        kinds = (torch.tensor([tokens]) == IMAGE).int()
        expected = token_logprobs(model, tokens, mm_token_type_ids=kinds, **inputs)
        np.testing.assert_allclose(found_logprobs(output, output.outputs[0]), expected, atol=1e-3)


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize(
    "settings, message",
    [
        (dict(r=7), "'adapter-1': its rank is 7, above max_lora_rank=6"),
        (dict(modules_to_save=["lm_head"]), "changes lm_head.weight.*merge_lora"),
        (dict(target_modules=["lm_head"]), "changes lm_head.weight.*merge_lora"),
        (dict(use_dora=True), "use_dora"),
    ],
)
def test_a_refused_adapter_replaces_nothing(llm, base, adapters, tmp_path, settings, message):
    llm.llm_engine.add_lora(adapters[0].request)
    with pytest.raises(ValueError, match=message):
        run(llm, Adapted(base, tmp_path, seed=1, **settings).request)
    assert llm.llm_engine.list_loras() == {1}
    assert_matches(adapters[0].model, run(llm, adapters[0].request))


def test_an_adapter_that_would_spoil_other_rows_is_refused(llm, adapters, tmp_path):
    shutil.copytree(adapters[0].request.path, tmp_path, dirs_exist_ok=True)
    tensors = load_file(tmp_path / "adapter_model.safetensors")
    tensors[max(tensors)][0, 0] = np.inf
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    with pytest.raises(ValueError, match=r"v_proj\.weight are not finite"):
        run(llm, LoRARequest("x", 1, tmp_path))


def test_bad_requests_are_explained(llm, tiny_llm, adapters, tmp_path):
    request = adapters[0].request
    with pytest.raises(ValueError, match="enable_lora=True"):
        run(tiny_llm, request, SamplingParams())
    with pytest.raises(ValueError, match="1 prompts but 2 entries"):
        run(llm, [request, request])
    with pytest.raises(ValueError, match="must be a LoRARequest"):
        run(llm, request.path)
    with pytest.raises(ValueError, match=r"has no adapter_config\.json"):
        run(llm, LoRARequest("x", 1, tmp_path / "absent"))
    with pytest.raises(ValueError, match="lora_int_id"):
        LoRARequest("x", 0, tmp_path)
    with pytest.raises(ValueError, match="lora_path"):
        LoRARequest("x", 1)
