"""Drawing several tokens in one step changes nothing but the number of steps."""

import numpy as np
import pytest

from jaxserve import SamplingParams
from tests.engines import ROOMY, TIGHT, id_prompt, preempting

FEW = {**ROOMY, "max_num_seqs": 4}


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


@pytest.mark.parametrize(
    "options, bursts",
    [
        (dict(temperature=0), True),
        (dict(top_k=5, top_p=0.9), True),
        (dict(top_p=0.7, min_p=0.05), True),
        (dict(logit_bias={9: 4.0}, min_tokens=6, stop_token_ids=[9]), True),
        (dict(stop=["e", "t"], min_tokens=12), True),
        (dict(repetition_penalty=1.3, logprobs=5), True),
        (dict(presence_penalty=-2.0, frequency_penalty=0.7, logit_bias={9: 4.0}), True),
        (dict(top_k=100), False),
        (dict(allowed_token_ids=list(range(10, 200))), False),
    ],
)
def test_bursts_give_the_tokens_of_single_steps(borrow, tiny_checkpoint, options, bursts):
    prompts = [id_prompt(15, 1), id_prompt(37, 2)]
    params = SamplingParams(
        n=2, seed=1, max_tokens=30, ignore_eos=True, **{"logprobs": 0} | options
    )
    want, single = run(borrow(tiny_checkpoint, **ROOMY), prompts, params)
    got, steps = run(borrow(tiny_checkpoint, **FEW, decode_steps=4), prompts, params)
    assert_same(got, want)
    assert (steps < single) == bursts


@pytest.mark.parametrize("length", [2, 3])
def test_a_phrase_stays_banned_inside_a_burst(borrow, tiny_checkpoint, monkeypatch, length):
    single, bursting = (
        borrow(tiny_checkpoint, **ROOMY),
        borrow(tiny_checkpoint, **FEW, decode_steps=4),
    )
    params = SamplingParams(temperature=0, max_tokens=16, logprobs=0, ignore_eos=True)
    (free,), _ = run(single, [id_prompt(9)], params)
    phrase = tuple(free.token_ids[5 : 5 + length])
    for llm in (single, bursting):
        monkeypatch.setattr(llm._engine.codec, "spellings", lambda word: [phrase])
    params.bad_words = ["the phrase"]
    got, _ = run(bursting, [id_prompt(9)], params)
    assert got[0].token_ids != free.token_ids
    assert_same(got, run(single, [id_prompt(9)], params)[0])


def test_penalties_see_the_tokens_that_a_burst_wrote(borrow, tiny_checkpoint):
    single, bursting = (
        borrow(tiny_checkpoint, **ROOMY),
        borrow(tiny_checkpoint, **FEW, decode_steps=4),
    )
    (first,), _ = run(
        bursting, [id_prompt(9)], SamplingParams(seed=1, max_tokens=40, ignore_eos=True)
    )
    longer = [{"prompt_token_ids": id_prompt(9)["prompt_token_ids"] + first.token_ids}]
    params = SamplingParams(seed=2, logprobs=0, repetition_penalty=5.0)
    (output,) = bursting.generate(longer, params)
    assert output.num_cached_tokens >= 32
    assert_same(output.outputs, run(single, longer, params)[0])


def test_bursts_run_to_the_longest_length_under_preemption(borrow, tiny_checkpoint):
    llm = borrow(tiny_checkpoint, **TIGHT, max_num_seqs=4, decode_steps=4)
    prompts = [id_prompt(30 + seed, seed) for seed in range(4)]
    params = [
        SamplingParams(seed=seed, max_tokens=98 - seed, logprobs=0, ignore_eos=True)
        for seed in range(4)
    ]
    with preempting(llm):
        got, _ = run(llm, prompts, params)
    assert_same(got, run(borrow(tiny_checkpoint, **ROOMY), prompts, params)[0])
