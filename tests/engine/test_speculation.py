"""Speculation saves steps, and changes no sample."""

import contextlib

import numpy as np
import pytest

from jaxserve import LLM, BeamSearchParams, SamplingParams
from tests.engine.test_scheduling import FEATURES, assert_same, flatten
from tests.engines import DRAFTS, ROOMY, TIGHT, assert_matches_transformers, id_prompt, preempting
from tests.tiny import make_checkpoint

# A random model repeats itself if it has few tokens to choose from.
FEW = dict(allowed_token_ids=[2, 63, 65, 70], logit_bias={63: 3, 2: -3}, temperature=1.5)
COMMON = dict(FEW, seed=1, max_tokens=50, logprobs=1, ignore_eos=True)


@contextlib.contextmanager
def accepting(llm):
    """Fails unless some drafts were right, and some wrong."""
    before = llm.stats()
    yield
    after = llm.stats()
    accepted = after.accepted_tokens - before.accepted_tokens
    assert 0 < accepted < after.drafted_tokens - before.drafted_tokens


@pytest.fixture
def drafting(borrow, tiny_checkpoint):
    return borrow(tiny_checkpoint, **TIGHT, **DRAFTS)


@pytest.mark.parametrize(
    "feature",
    [
        dict(n=3),
        dict(top_k=3, top_p=0.95, logprobs=4),
        dict(repetition_penalty=1.1, presence_penalty=0.2, frequency_penalty=0.01),
        dict(bad_words=["XXXX", "ZXZ"], n=2),
        dict(logit_bias={63: 3, 2: 3}, min_tokens=21, n=3, ignore_eos=False),
        dict(stop=["XXXXXZ"], n=3),
        dict(max_tokens=None),  # up to max_model_len
    ],
    ids=str,
)
def test_right_drafts_change_nothing(drafting, tight_llm, feature):
    params = SamplingParams(**COMMON | feature)
    with accepting(drafting):
        outputs = drafting.generate(id_prompt(9), params)
    assert_same(outputs, map(flatten, tight_llm.generate(id_prompt(9), params)))


def test_rows_that_cannot_draft_run_beside_those_that_do(drafting, tight_llm):
    params = [SamplingParams(**COMMON | feature) for feature in (FEATURES[8], {})]
    params.append(SamplingParams(**FEATURES[9], seed=1, logprobs=0, max_tokens=30))
    prompts = [id_prompt(5)] * 3
    beams = BeamSearchParams(2, 12)
    engine = drafting._engine
    (search,) = engine.prepare(prompts[:1], [beams])
    engine.add([search])
    with accepting(drafting):
        outputs = drafting.generate(prompts, params)
    assert_same(outputs, map(flatten, tight_llm.generate(prompts, params)))
    (expected,) = tight_llm.beam_search(prompts[0], beams)
    found = engine.beam_output(search)
    assert [beam.tokens for beam in found.sequences] == [b.tokens for b in expected.sequences]


def test_logprobs_match_transformers_under_preemption(drafting, tiny_checkpoint):
    params = SamplingParams(**COMMON, n=5, prompt_logprobs=1)
    with accepting(drafting), preempting(drafting):
        (output,) = drafting.generate(id_prompt(20), params)
    assert_matches_transformers(tiny_checkpoint, output)


def test_a_loop_takes_a_step_for_four_tokens(drafting):
    before = drafting.stats().steps
    drafting.generate(id_prompt(3), SamplingParams(allowed_token_ids=[63], max_tokens=100))
    assert drafting.stats().steps - before < 35


@pytest.mark.wide
@pytest.mark.parametrize(
    "family, config, options",
    [
        ("mistral", dict(sliding_window=24), dict(return_sampling_mask=True)),
        ("qwen3_moe", {}, dict(enable_return_routed_experts=True)),
        ("llama", {}, dict(async_scheduling=False, shared_prefix_attention=False)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_families_and_options(tmp_path, family, config, options):
    model = make_checkpoint(tmp_path, family, **config)
    params = SamplingParams(**COMMON, n=3, prompt_logprobs=0, top_k=3)
    with LLM(model, **TIGHT, **options, **DRAFTS) as llm, accepting(llm):
        (output,) = llm.generate(id_prompt(20), params)
    assert_matches_transformers(model, output)
    with LLM(model, **TIGHT, **options) as llm:
        (expected,) = llm.generate(id_prompt(20), params)
    for sample, plain in zip(output.outputs, expected.outputs, strict=True):
        assert sample.token_ids == plain.token_ids
        assert sample.sampling_mask == plain.sampling_mask
        np.testing.assert_array_equal(sample.routed_experts, plain.routed_experts)


@pytest.mark.parametrize(
    "options, message",
    [
        (dict(speculative_config={"method": "eagle"}), "method must be .* not 'eagle'"),
        (dict(speculative_config={"method": "ngram", "model": "small"}), "has no 'model'"),
        (
            dict(speculative_config={"method": "suffix", "num_speculative_tokens": 16}),
            "num_speculative_tokens must be an integer from 1 to 15",
        ),
        (dict(DRAFTS, decode_steps=3), "more than decode_steps=3"),
    ],
)
def test_what_cannot_be_honoured_is_refused(tiny_checkpoint, options, message):
    with pytest.raises(ValueError, match=message):
        LLM(tiny_checkpoint, **ROOMY, **options)
