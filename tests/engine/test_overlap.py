"""The host works while the device runs. No option changes that, and it changes no token."""

import collections
import dataclasses

import numpy as np
import pytest

from jaxserve import SamplingParams, StructuredOutputsParams
from tests.engines import id_prompt, preempting

PROMPTS = [id_prompt(15, 1), id_prompt(37, 2)]
OPTIONS = [
    dict(temperature=0),
    dict(top_k=5, top_p=0.9),
    dict(top_p=0.7, min_p=0.05),
    dict(logit_bias={9: 4.0}, min_tokens=6, stop_token_ids=[9]),
    dict(stop=["e", "t"], min_tokens=12),
    dict(repetition_penalty=1.3, logprobs=5),
    dict(presence_penalty=-2.0, frequency_penalty=0.7, logit_bias={9: 4.0}),
    dict(top_k=200, logprobs=20),
    dict(allowed_token_ids=list(range(10, 200))),
    dict(bad_words=["XYZ", "XX"], logit_bias={63: 9, 64: 9, 65: 9}),
    dict(structured_outputs=StructuredOutputsParams(regex="[a-z]{99}"), ignore_eos=False),
]


def sampling(options):
    usual = dict(n=2, seed=1, max_tokens=30, ignore_eos=True, logprobs=0)
    return SamplingParams(**usual | options)


@pytest.fixture
def without_overlap(tiny_llm, monkeypatch):
    """Like `run`, but the host waits for every step, and nothing comes from the prefix cache."""

    def run_in_turn(prompts, params):
        tiny_llm.reset_prefix_cache()
        config = dataclasses.replace(tiny_llm._engine.config, async_scheduling=False)
        with monkeypatch.context() as patch:
            patch.setattr(tiny_llm._engine, "config", config)
            samples, _ = run(tiny_llm, prompts, params)
        tiny_llm.reset_prefix_cache()
        return samples

    return run_in_turn


def run(llm, prompts, params):
    before = llm.stats()
    outputs = llm.generate(prompts, params, use_tqdm=False)
    samples = [sample for output in outputs for sample in output.outputs]
    assert llm.stats().generated_tokens - before.generated_tokens == sum(
        len(sample.token_ids) for sample in samples
    )
    return samples, llm.stats().steps - before.steps


def assert_same(got, want):
    for a, b in zip(got, want, strict=True):
        assert (a.token_ids, a.text, a.finish_reason) == (b.token_ids, b.text, b.finish_reason)
        np.testing.assert_allclose(a.logprobs.values, b.logprobs.values, atol=1e-4)
        assert [list(entry) for entry in a.logprobs] == [list(entry) for entry in b.logprobs]


@pytest.mark.parametrize("options", OPTIONS)
def test_overlap_changes_no_token(tiny_llm, without_overlap, options):
    got, _ = run(tiny_llm, PROMPTS, sampling(options))
    assert_same(got, without_overlap(PROMPTS, sampling(options)))


def test_no_option_costs_the_batch_a_step(tiny_llm):
    prompts = [id_prompt(1, seed) for seed in range(len(OPTIONS))]
    _, steps = run(tiny_llm, prompts, [sampling(options) for options in OPTIONS])
    assert steps == 31  # The second sample of each prompt starts a step after the first.


def test_constant_options_are_sent_once(tiny_llm, monkeypatch):
    executor, calls = tiny_llm._engine.runner.executor, collections.Counter()

    def counted(name, *arguments, run=executor.run):
        calls[name] += 1
        return run(name, *arguments)

    monkeypatch.setattr(executor, "run", counted)
    options = dict(allowed_token_ids=[7, 9, 11], logit_bias={9: 1}, repetition_penalty=1.2, n=1)
    run(tiny_llm, id_prompt(9), sampling(options | dict(top_k=2, bad_words=["never said"])))
    assert calls == dict(forward=30, sample=30, write_options=1, write_banned=1, write_biases=1)


def test_a_slot_keeps_nothing_of_its_last_owner(tiny_llm):
    plain = sampling({})
    before, _ = run(tiny_llm, PROMPTS, plain)
    run(tiny_llm, PROMPTS, sampling(dict(allowed_token_ids=[7], logit_bias={9: 50}, n=4)))
    assert_same(run(tiny_llm, PROMPTS, plain)[0], before)


@pytest.mark.parametrize("length", [2, 3, 6])
def test_a_phrase_stays_banned_though_its_start_was_in_flight(
    tiny_llm, without_overlap, monkeypatch, length
):
    params = SamplingParams(temperature=0, max_tokens=16, logprobs=0, ignore_eos=True)
    (free,), _ = run(tiny_llm, [id_prompt(9)], params)
    phrase = tuple(free.token_ids[5 : 5 + length])
    monkeypatch.setattr(tiny_llm._engine.codec, "spellings", lambda word: [phrase])
    params.bad_words = ["the phrase"]
    got, _ = run(tiny_llm, [id_prompt(9)], params)
    assert all(tuple(got[0].token_ids[i : i + length]) != phrase for i in range(16))
    assert_same(got, without_overlap([id_prompt(9)], params))


def test_penalties_see_cached_tokens_that_the_host_never_sent(tiny_llm, without_overlap):
    params = SamplingParams(seed=1, max_tokens=40, ignore_eos=True)
    (first,), _ = run(tiny_llm, [id_prompt(9)], params)
    longer = [{"prompt_token_ids": id_prompt(9)["prompt_token_ids"] + first.token_ids}]
    params = SamplingParams(seed=2, logprobs=0, repetition_penalty=5.0)
    (output,) = tiny_llm.generate(longer, params)
    assert output.num_cached_tokens >= 32
    assert_same(output.outputs, without_overlap(longer, params))


def test_sequences_run_to_the_longest_length_under_preemption(tight_llm, tiny_llm):
    prompts = [id_prompt(30 + seed, seed) for seed in range(4)]
    params = [
        SamplingParams(seed=seed, max_tokens=98 - seed, logprobs=0, ignore_eos=True)
        for seed in range(4)
    ]
    with preempting(tight_llm):
        got, _ = run(tight_llm, prompts, params)
    assert_same(got, run(tiny_llm, prompts, params)[0])
