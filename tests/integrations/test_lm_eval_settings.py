"""What the harness's model does at a join, with its seed, and with settings that it cannot keep."""

import pytest

from jaxserve import SamplingParams


@pytest.fixture
def harness(tiny_llm):
    from jaxserve.integrations.lm_eval import JaxserveLM

    return lambda **options: JaxserveLM(tiny_llm, **options)


def ask(model, method, *arguments):
    from lm_eval.api.instance import Instance

    return getattr(model, method)([Instance(method, {}, args, 0) for args in arguments], True)


def test_a_choice_that_merges_with_its_context_is_scored(harness, tiny_llm):
    assert len(tiny_llm.codec.encode("The capital")) <= len(tiny_llm.codec.encode("The capita"))
    ((logprob, _),) = ask(harness(), "loglikelihood", ("The capita", "l"))
    (score,) = tiny_llm.score_continuations(["The capita"], ["l"], use_tqdm=False)
    assert logprob == pytest.approx(score.logprob, abs=1e-4) and logprob < 0
    with pytest.raises(ValueError, match="empty continuation"):
        ask(harness(), "loglikelihood", ("The", ""))


def test_repeats_differ_and_runs_agree(harness):
    request = ("Hello", {"do_sample": True, "temperature": 1.0, "max_gen_toks": 8})
    first, second = (ask(harness(), "generate_until", *[request] * 3) for _ in range(2))
    assert first == second and len(set(first)) == 3


def test_the_checkpoints_penalty_applies_as_it_does_in_hf(harness, tiny_llm, monkeypatch):
    def answer(**settings):
        return ask(harness(), "generate_until", ("Hello", {"max_gen_toks": 12, **settings}))

    plain = answer()
    penalized = answer(repetition_penalty=0.1)
    defaults = SamplingParams(repetition_penalty=0.1, temperature=0.7)
    monkeypatch.setattr(tiny_llm, "get_default_sampling_params", lambda: defaults)
    assert answer() == penalized != plain == answer(repetition_penalty=1.0)


def test_a_context_that_is_cut_is_reported(harness, caplog):
    ask(harness(max_length=8), "loglikelihood", ("x" * 20, "y"), ("x", "y"))
    ask(harness(max_length=8), "generate_until", ("x" * 20, {"max_gen_toks": 1}))
    assert "1 of 2 contexts" in caplog.text and "1 of 1 contexts" in caplog.text


def test_settings_that_would_mislead_are_refused(harness):
    with pytest.raises(ValueError, match="think_end_token"):
        harness(enable_thinking=True)
    with pytest.raises(ValueError, match="enable_thinking"):
        ask(harness(enable_thinking=True, think_end_token="</think>"), "loglikelihood", ("a", "b"))
    with pytest.raises(ValueError, match="repeats"):
        ask(harness(), "generate_until", ("a", {"n": 2}))
