"""An answer does not depend on what ran beside it, or on how its work was cut up."""

import numpy as np
import pytest

from jaxserve import BeamSearchParams, SamplingParams, StructuredOutputsParams
from tests.engines import DRAFTS, ROOMY, TIGHT, id_prompt, preempting

STEM = id_prompt(37)["prompt_token_ids"]
FEATURES = [
    dict(temperature=0),
    dict(n=8, max_tokens=40),
    dict(top_k=5, logprobs=4, prompt_logprobs=1),
    dict(top_k=100, top_p=0.8, min_p=0.01, temperature=2),
    dict(n=2, repetition_penalty=1.5, presence_penalty=1, frequency_penalty=-0.5),
    dict(bad_words=["XX", "ZXZ"], allowed_token_ids=[63, 65], temperature=9),  # X and Z
    dict(logit_bias={2: 7}, min_tokens=6, n=3),
    dict(stop=["e", "he"], n=4, prompt_logprobs=5),
    dict(logits_processors=[lambda output, logits: np.roll(logits, sum(output))]),
    dict(structured_outputs=StructuredOutputsParams(regex="[a-z ]{30}"), n=2),
    dict(max_tokens=0, prompt_logprobs=20),
]
PARAMS = [SamplingParams(**dict(seed=1, max_tokens=30, logprobs=0) | f) for f in FEATURES] * 2
# First equal prompts, then ones that part from them at every kind of place in a page.
PROMPTS = [{"prompt_token_ids": STEM}] * len(FEATURES) + [
    {"prompt_token_ids": STEM[:common] + [9] * extra}
    for common, extra in zip(
        (0, 15, 16, 17, 31, 32, 33, 16, 32, 37, 32), [1, 0, 0] * 4, strict=False
    )
]


def flatten(output):
    """What must be equal, and what must be close."""
    tables = [output.prompt_logprobs or [], *(sample.logprobs for sample in output.outputs)]
    entries = [entry for table in tables for entry in table if entry]
    exact = [(s.index, s.token_ids, s.text, s.finish_reason, s.stop_reason) for s in output.outputs]
    return exact, [each.logprob for entry in entries for each in entry.values()]


@pytest.fixture(scope="module")
def alone(engines, tiny_checkpoint):
    llm, outputs = engines(tiny_checkpoint, **ROOMY, async_scheduling=False), []
    for prompt, params in zip(PROMPTS, PARAMS, strict=True):
        llm.reset_prefix_cache()
        outputs += llm.generate(prompt, params)
    return [flatten(output) for output in outputs]


def assert_same(outputs, expected):
    for (exact, close), (wanted, near) in zip(map(flatten, outputs), expected, strict=True):
        assert exact == wanted
        np.testing.assert_allclose(close, near, atol=1e-3)


def test_a_crowd_changes_nothing_with_a_cold_cache_or_a_warm_one(tiny_llm, alone):
    assert_same(tiny_llm.generate(PROMPTS, PARAMS), alone)
    assert_same(tiny_llm.generate(PROMPTS[::-1], PARAMS[::-1]), alone[::-1])


@pytest.mark.parametrize(
    "options",
    [
        dict(),
        dict(async_scheduling=False),
        dict(enable_prefix_caching=False),
        dict(shared_prefix_attention=False),
        DRAFTS,
    ],
    ids=str,
)
def test_preemption_changes_nothing(borrow, tiny_checkpoint, alone, options):
    llm = borrow(tiny_checkpoint, **TIGHT, **options)
    with preempting(llm):
        assert_same(llm.generate(PROMPTS, PARAMS), alone)


def test_beams_are_batched_with_samples_that_arrive_at_any_time(tight_llm, alone):
    engine, params = tight_llm._engine, BeamSearchParams(3, 12)
    (expected,) = tight_llm.beam_search(PROMPTS[0], params)
    samples, searches = [], []
    for prompt, own in zip(PROMPTS, PARAMS, strict=True):
        samples += engine.prepare([prompt], [own])
        searches += engine.prepare(PROMPTS[:1], [params])
        engine.add([samples[-1], searches[-1]])
        for _ in range(3):
            engine.step()
    while engine.busy:
        engine.step()
    assert_same(map(engine.output, samples), alone)
    for search in map(engine.beam_output, searches):
        assert [beam.tokens for beam in search.sequences] == [b.tokens for b in expected.sequences]


def test_nan_in_free_pages_harms_nothing(tight_llm, alone):
    buffers = tight_llm._engine.runner.executor.buffers
    buffers["kv"] = [(pages * np.nan,) for (pages,) in buffers["kv"]]
    assert_same(tight_llm.generate(PROMPTS, PARAMS), alone)


def computed(llm, prompts, params):
    before = llm.stats().prompt_tokens_computed
    outputs = llm.generate(prompts, params)
    return llm.stats().prompt_tokens_computed - before, outputs


@pytest.mark.parametrize("copies, n", [(1, 8), (8, 1)])
def test_a_group_computes_its_prompt_once(tiny_llm, copies, n):
    count, _ = computed(tiny_llm, [id_prompt(100) for _ in range(copies)], SamplingParams(n=n))
    assert count == 99 + 8


def test_a_group_larger_than_the_pool_finishes_in_turns(tight_llm, tiny_llm):
    params = SamplingParams(n=100, max_tokens=4, seed=0, logprobs=0)
    assert_same(
        tight_llm.generate(PROMPTS[0], params), map(flatten, tiny_llm.generate(PROMPTS[0], params))
    )


def test_the_prefix_cache_serves_prompts_and_answers_until_it_is_reset(tiny_llm):
    params = SamplingParams(max_tokens=20, ignore_eos=True)
    (first,) = tiny_llm.generate(PROMPTS[0], params)
    longer = {"prompt_token_ids": STEM + first.outputs[0].token_ids}
    count, (second,) = computed(tiny_llm, longer, params)
    assert (first.num_cached_tokens, second.num_cached_tokens, count) == (0, 48, 57 - 48)
    assert tiny_llm.generate(longer | {"cache_salt": "other"}, params)[0].num_cached_tokens == 0
    tiny_llm.reset_prefix_cache()
    assert tiny_llm.generate(longer, params)[0].num_cached_tokens == 0


def test_the_prefix_cache_can_be_turned_off(borrow, tiny_checkpoint):
    llm = borrow(tiny_checkpoint, **TIGHT, enable_prefix_caching=False)
    assert [computed(llm, PROMPTS[0], SamplingParams())[0] for _ in range(2)] == [37, 37]


def test_max_num_seqs_limits_what_runs_at_once(tiny_llm):
    engine, most = tiny_llm._engine, 0
    engine.add(engine.prepare([id_prompt(1)], [SamplingParams(n=100, max_tokens=2)]))
    while engine.busy:
        engine.step()
        most = max(most, tiny_llm.stats().running)
    assert most == ROOMY["max_num_seqs"]
