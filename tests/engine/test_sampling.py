"""Sampled tokens and their logprobs follow the distribution that the options describe."""

import numpy as np
import pytest

from jaxserve import LLM, SamplingParams
from jaxserve.config import EngineConfig
from jaxserve.models.weights.checkpoint import Checkpoint
from jaxserve.runtime.runner import Runner
from tests.distributions import assert_drawn_from, filtered
from tests.engines import ROOMY, TIGHT, id_prompt
from tests.tiny import reference_logprobs

PROMPT = id_prompt(5, seed=3)
FILTERS = [
    dict(),
    dict(temperature=0.6),
    dict(temperature=2, top_k=5),
    dict(temperature=4, top_k=64),
    dict(temperature=4, top_k=65),
    dict(temperature=2, top_p=0.6),
    dict(temperature=2, min_p=0.2),
    dict(temperature=2, top_k=20, top_p=0.7),
    dict(temperature=4, top_k=150, top_p=0.7),
    dict(temperature=2, top_k=30, min_p=0.3),
    dict(temperature=3, top_p=0.5, min_p=0.3),
    dict(temperature=3, top_k=100, top_p=0.8, min_p=0.2),
]


@pytest.fixture(scope="module")
def logits(tiny_checkpoint):
    return reference_logprobs(tiny_checkpoint, PROMPT["prompt_token_ids"])[-1]


@pytest.mark.parametrize("device", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_the_compiler_leaves_each_sort_in_the_stage_that_can_skip_it(tiny_checkpoint, device):
    config = EngineConfig(tiny_checkpoint, devices=device, **ROOMY)
    executor = Runner(config, Checkpoint.open(tiny_checkpoint)).executor
    stages, _, always = executor.compiled(("sample", 16)).as_text().partition("\nENTRY")
    assert "/top_k" in stages and "/top_k" not in always


def samples(llm, **options):
    (output,) = llm.generate(PROMPT, SamplingParams(ignore_eos=True, **options))
    return [tuple(sample.token_ids) for sample in output.outputs]


@pytest.mark.parametrize("options", FILTERS, ids=str)
def test_frequencies_match_the_exact_distribution(tiny_llm, logits, options):
    tokens = samples(tiny_llm, n=2048, max_tokens=1, seed=0, **options)
    assert_drawn_from(np.ravel(tokens), filtered(logits, **options))


@pytest.mark.parametrize("mode", ["raw_logprobs", "temperature_logprobs", "processed_logprobs"])
def test_each_logprobs_mode_in_a_batch_of_mixed_filters(tiny_checkpoint, logits, mode):
    banned, common = int(logits.argmax()), dict(max_tokens=1, logprobs=20, prompt_logprobs=0)
    params = [SamplingParams(logit_bias={banned: -50}, **common, **options) for options in FILTERS]
    with LLM(tiny_checkpoint, devices="cpu", logprobs_mode=mode, seed=0, **ROOMY) as llm:
        outputs = llm.generate([PROMPT] * len(params), params)
    ids = PROMPT["prompt_token_ids"]
    raw_prompt = reference_logprobs(tiny_checkpoint, ids)[range(len(ids) - 1), ids[1:]]
    for options, output in zip(FILTERS, outputs, strict=True):
        expected = {
            "raw_logprobs": filtered(logits),
            "temperature_logprobs": filtered(logits, options.get("temperature", 1)),
            "processed_logprobs": filtered(logits - 50 * (np.arange(384) == banned), **options),
        }[mode]
        (entry,) = output.outputs[0].logprobs
        assert len(entry) >= min(20, np.count_nonzero(expected)) and output.logprobs_mode == mode
        for token, found in entry.items():
            assert found.logprob == pytest.approx(np.log(expected[token]), abs=1e-3)
            assert found.rank == 1 + (expected > expected[token]).sum()
        np.testing.assert_allclose(output.prompt_logprobs.values[1:], raw_prompt, atol=1e-3)


def test_top_k_is_off_at_zero_minus_one_and_beyond_the_vocabulary(tiny_llm):
    runs = [samples(tiny_llm, n=4, seed=1, top_k=k) for k in (0, -1, 2**31, 2)]
    assert runs[0] == runs[1] == runs[2] != runs[3]


def test_a_seed_repeats_and_shares_no_sample_with_its_neighbours(tiny_llm):
    five, again, six, far = (samples(tiny_llm, n=8, seed=seed) for seed in (5, 5, 6, 5 + 2**32))
    assert five == again and len({*five, *six, *far}) == 24
    assert samples(tiny_llm, n=3, seed=5) == five[:3]


def test_unseeded_requests_differ_within_a_call_and_between_calls(tiny_llm):
    params = SamplingParams(temperature=2, ignore_eos=True)
    outputs = tiny_llm.generate([PROMPT] * 4, params) + tiny_llm.generate([PROMPT] * 4, params)
    assert len({tuple(output.outputs[0].token_ids) for output in outputs}) == 8


def test_the_engines_seed_decides_unseeded_requests(tiny_checkpoint):
    def first_sample(seed):
        with LLM(tiny_checkpoint, devices="cpu", seed=seed, **TIGHT) as llm:
            return samples(llm, temperature=2)[0]

    zero, again, fresh, also_fresh = map(first_sample, (0, 0, None, None))
    assert zero == again and len({zero, fresh, also_fresh}) == 3


def test_logprobs_add_up_and_carry_their_text(tiny_llm):
    params = SamplingParams(max_tokens=6, seed=0, logprobs=0)
    (sample,) = tiny_llm.generate(PROMPT, params)[0].outputs
    assert [list(entry) for entry in sample.logprobs] == [[token] for token in sample.token_ids]
    found = [entry[token] for entry, token in zip(sample.logprobs, sample.token_ids, strict=True)]
    assert sample.cumulative_logprob == pytest.approx(sum(each.logprob for each in found))
    decode = tiny_llm.get_tokenizer().decode
    assert [each.decoded_token for each in found] == [decode([t]) for t in sample.token_ids]
