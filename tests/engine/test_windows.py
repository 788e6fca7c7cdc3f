"""Layers with a sliding window give back what is behind it, and never read that again."""

import numpy as np
import pytest

from jaxserve import BeamSearchParams, SamplingParams
from tests.engine.test_speculation import COMMON, accepting
from tests.engines import DRAFTS, assert_matches_transformers, id_prompt, preempting
from tests.tiny import make_checkpoint, reference_logprobs

POOL = dict(block_size=16, num_gpu_blocks_override=64, max_model_len=800, max_num_batched_tokens=16)


@pytest.fixture(
    scope="module", params=["gemma3_text", pytest.param("mistral", marks=pytest.mark.wide)]
)
def model(tmp_path_factory, request):
    return make_checkpoint(tmp_path_factory.mktemp("windows"), request.param, sliding_window=24)


@pytest.fixture
def llm(borrow, model, monkeypatch):
    """After each step is planned, the frames that no sequence holds or will resume from are NaN."""
    llm = borrow(model, **POOL, **DRAFTS, max_num_seqs=3)
    runner = llm._engine.runner
    forward = runner.launcher.forward

    def poisoned(plan):
        pool = llm._engine.scheduler.pool
        kept = [page for page in range(pool.total) if pool._holders[page] or page in pool.cache]
        in_use = [*plan.frames[kept], *plan.frame_copies.values()]
        is_free = ~np.isin(np.arange(runner.geometry.frames), in_use)
        caches = runner.executor.buffers["kv"]
        for layer in np.flatnonzero(runner.geometry.in_frames):
            (frames,) = caches[layer]
            caches[layer] = (frames + np.where(is_free, np.nan, 0).reshape(-1, 1, 1, 1, 1),)
        return forward(plan)

    monkeypatch.setattr(runner.launcher, "forward", poisoned)
    return llm


def test_samples_longer_than_all_the_frames_match_transformers(llm, model):
    params = SamplingParams(
        n=4, max_tokens=240, ignore_eos=True, seed=0, logprobs=1, prompt_logprobs=1
    )
    assert llm._engine.runner.geometry.frames * 16 < 550
    with preempting(llm):
        (output,) = llm.generate(id_prompt(550), params)
    assert_matches_transformers(model, output)


def test_right_drafts_turn_to_the_next_frame(llm, model, monkeypatch):
    monkeypatch.setattr(llm._engine.scheduler, "prefix_caching", False)
    params = SamplingParams(**COMMON | dict(max_tokens=200), n=2, prompt_logprobs=1)
    with accepting(llm):
        (output,) = llm.generate(id_prompt(50, seed=3), params)
    assert_matches_transformers(model, output)


def test_the_next_turn_resumes_from_the_cache(llm, model):
    params = SamplingParams(max_tokens=20, ignore_eos=True, seed=0, logprobs=0)
    (first,) = llm.generate(id_prompt(600, seed=1), params)
    tokens = [*first.prompt_token_ids, *first.outputs[0].token_ids, 9]
    (second,) = llm.generate({"prompt_token_ids": tokens}, params)
    assert second.num_cached_tokens == 608
    sample = second.outputs[0]
    assert abs(sample.cumulative_logprob - total(model, tokens, sample.token_ids)) < 1e-3


def test_beams_inherit_frames(llm, model):
    prompt = id_prompt(150, seed=2)
    (output,) = llm.beam_search(prompt, BeamSearchParams(3, 170, ignore_eos=True))
    for beam in output.sequences:
        assert abs(beam.cum_logprob - total(model, beam.tokens[:150], beam.tokens[150:])) < 1e-2


def test_the_memory_plan_counts_the_frames(llm):
    buffers = llm._engine.runner.executor.buffers
    held = buffers["history"].nbytes + sum(pages.nbytes for (pages,) in buffers["kv"])
    claims = llm._engine.memory_plan.claims
    assert claims["KV pages (64 of 16 tokens)"] + claims["sliding windows (32 frames)"] == held


def total(model, prompt, answer):
    logprobs = reference_logprobs(model, prompt + answer)[len(prompt) - 1 : -1]
    return logprobs[np.arange(len(answer)), answer].sum()
