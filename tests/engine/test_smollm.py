"""A real checkpoint gives known answers, and transformers' logprobs."""

import copy

import numpy as np
import pytest

from jaxserve import BeamSearchParams, SamplingParams
from tests.engines import SMOL, assert_matches_transformers, only_pages, preempting

FRANCE = "The capital of France is"
COUNT = "one, two, three, four,"
PLANET = "The largest planet in the solar system is"
QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
PARIS, JUPITER = 7042, 14713


@pytest.fixture
def llm(smol_llm):
    return smol_llm


@pytest.fixture
def chat(llm):
    return llm._engine.intake.chat_prompt(QUESTION)


def greedy(llm, prompt, max_tokens, **options):
    params = SamplingParams(temperature=0, max_tokens=max_tokens, **options)
    return llm.generate(prompt, params)[0].outputs[0]


def beam_texts(llm, prompt, *args, **options):
    (output,) = llm.beam_search(prompt, BeamSearchParams(*args, **options))
    return {beam.text: beam.cum_logprob for beam in output.sequences}


def test_logprobs_match_transformers_alone(llm):
    params = SamplingParams(max_tokens=8, seed=0, logprobs=5, prompt_logprobs=5)
    assert_matches_transformers(SMOL, llm.chat(QUESTION, params)[0])


def test_logprobs_match_transformers_under_preemption(llm, chat):
    prompts = [{"prompt_token_ids": np.roll(chat["prompt_token_ids"], shift)} for shift in range(4)]
    params = SamplingParams(max_tokens=14, ignore_eos=True, seed=0, logprobs=5, prompt_logprobs=5)
    with only_pages(llm, 12), preempting(llm):
        outputs = llm.generate(prompts, params)
    for output in outputs:
        assert_matches_transformers(SMOL, output)


def test_chat_ends_at_its_end_of_turn_token(llm):
    (output,) = llm.chat(QUESTION, SamplingParams(temperature=0, max_tokens=20))
    (answer,) = output.outputs
    assert len(output.prompt_token_ids) == 37
    assert (answer.text, answer.finish_reason) == ("The capital of France is Paris.", "stop")
    assert len(answer.token_ids) == 8 and answer.token_ids[-1] == 2


def test_prompt_logprobs_ignore_the_sampling_options(llm):
    for options in (dict(max_tokens=0), dict(max_tokens=1, top_k=1, temperature=0.3)):
        (output,) = llm.generate(FRANCE, SamplingParams(prompt_logprobs=1, **options))
        expected = [np.nan, -10.723, -1.0515, -1.9759, -1.2674]
        np.testing.assert_allclose(output.prompt_logprobs.values, expected, atol=1e-3)


def test_a_cached_prompt_scores_the_same_every_time(llm, chat):
    greedy(llm, chat, 1)
    for cached in (0, 31):
        (output,) = llm.generate(chat, SamplingParams(max_tokens=0, prompt_logprobs=0))
        assert len(output.prompt_logprobs) == 37 and output.num_cached_tokens == cached
        assert np.nansum(output.prompt_logprobs.values) == pytest.approx(-135.87, abs=0.01)


def test_extreme_temperatures_act_as_greedy_beside_banned_words(llm):
    params = [SamplingParams(temperature=t, max_tokens=1) for t in (1e-4, 1e-8, 1e-38, 1e-46)]
    params.append(SamplingParams(top_p=1e-9, max_tokens=1))
    params.append(SamplingParams(temperature=0, max_tokens=1, bad_words=["Lyon"]))
    assert [output.outputs[0].text for output in llm.generate([FRANCE] * 6, params)] == [
        " Paris"
    ] * 6


@pytest.mark.parametrize("min_p, texts", [(0.9, {" Paris"}), (0.5, {" Paris", " the"})])
def test_min_p_keeps_only_the_likely(llm, min_p, texts):
    (output,) = llm.generate(FRANCE, SamplingParams(n=32, max_tokens=1, min_p=min_p, seed=0))
    assert {sample.text for sample in output.outputs} == texts


def test_a_bad_word_is_banned_with_and_without_its_space(llm):
    assert greedy(llm, PLANET, 1).token_ids == [JUPITER]
    assert greedy(llm, PLANET, 4, bad_words=["Jupiter"]).text == " Neptune, which is"
    params = SamplingParams(n=16, max_tokens=4, bad_words=["Jupiter"], seed=0)
    assert not any(
        JUPITER in sample.token_ids for sample in llm.generate(PLANET, params)[0].outputs
    )


def test_a_banned_phrase_counts_only_within_the_output(llm):
    statue = "The Statue of Liberty is in"
    assert greedy(llm, statue, 2, bad_words=["New York"]).text == " New Orleans"
    assert greedy(llm, statue + " New", 1, bad_words=["New York"]).text == " York"


def test_banning_the_end_of_turn_token_makes_it_carry_on(llm, chat):
    answer = greedy(llm, chat, 11, bad_words=["<|im_end|>"])
    assert answer.text == "The capital of France is Paris. It is a city"


def test_white_space_can_be_banned_and_nothing_cannot(llm):
    answer = greedy(llm, COUNT, 1, bad_words=[" ", "\n"], logit_bias={216: 50, 198: 50})
    assert answer.text == " five"
    with pytest.raises(ValueError, match="bad_words"):
        greedy(llm, COUNT, 1, bad_words=[""])


def test_a_stop_string_may_span_tokens(llm):
    answer = greedy(llm, COUNT, 8, stop="six, sev")
    assert (answer.text, answer.finish_reason, answer.stop_reason) == (
        " five, ",
        "stop",
        "six, sev",
    )
    kept = greedy(llm, COUNT, 8, stop="six, sev", include_stop_str_in_output=True)
    assert kept.text == " five, six, sev"
    assert greedy(llm, COUNT, 4, stop="six, X").text == " five, six,"


def test_characters_may_span_tokens(llm):
    assert greedy(llm, "🦜" * 6, 6).text == "🦜🦜"
    assert greedy(llm, "🦜" * 6, 4).text == "🦜\ufffd"


def test_token_ids_are_never_tokenized_again(llm):
    prompt = {"prompt_token_ids": [216, 58, 13939]}
    sent = copy.deepcopy(prompt)
    (output,) = llm.generate(prompt, SamplingParams(max_tokens=0, prompt_logprobs=0))
    assert output.prompt_token_ids == [216, 58, 13939] and len(output.prompt_logprobs) == 3
    assert prompt == sent


def test_beams_keep_their_own_texts(llm):
    found = beam_texts(llm, COUNT, 3, 4)
    expected = {" five, six,": -1.552, " five, and six": -3.407, " six, seven,": -3.582}
    assert list(found) == list(expected) and found == pytest.approx(expected, abs=2e-3)


def test_the_length_penalty_counts_only_the_output(llm, chat):
    text, logprob = next(iter(beam_texts(llm, chat, 3, 24, early_stopping="never").items()))
    assert text == "The capital of France is Paris." and logprob == pytest.approx(-1.491, abs=2e-3)
    found = beam_texts(llm, chat, 3, 24, length_penalty=2, early_stopping="never")
    text, logprob = next(iter(found.items()))
    assert text.endswith("historical landmarks") and logprob == pytest.approx(-7.126, abs=2e-3)


def test_beams_obey_stop_strings_and_bad_words(llm):
    stopped = beam_texts(llm, COUNT, 3, 4, stop=["six"])
    assert " five, " in stopped and not any("six" in text for text in stopped)
    banned = beam_texts(llm, PLANET, 3, 3, bad_words=["Jupiter"])
    assert len(banned) == 3 and not any("Jupiter" in text for text in banned)


def test_the_likeliest_continuation_scores_best(llm):
    paris, other = llm.score_continuations([FRANCE] * 2, [" Paris", [JUPITER]])
    assert paris.token_ids == [PARIS] and paris.logprob == pytest.approx(-0.7565, abs=1e-3)
    assert paris.is_greedy and not other.is_greedy and other.logprob < -5
