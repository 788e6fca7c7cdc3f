"""Each option that limits or shifts what is said does what its definition says."""

import copy
import json
import re

import numpy as np
import pytest

from jaxserve import SamplingParams, StructuredOutputsParams
from tests.engines import id_prompt, preempting
from tests.tiny import EOS, VOCAB_SIZE, reference_logprobs

PROMPT = id_prompt(20, seed=1)


def generate(llm, prompt=PROMPT, **options):
    return llm.generate(prompt, SamplingParams(**dict(temperature=0) | options))[0].outputs


def only(token):
    return lambda _, logits: np.where(np.arange(len(logits)) == token, 0, -np.inf)


def recite(tokens):
    return lambda output, logits: only(tokens[len(output)])(output, logits)


def logits_seen(llm, **options):
    """The output, and before each of its tokens the logits that the other options left."""
    seen = []

    def record(output, logits):
        assert len(output) == len(seen) and logits.shape == (VOCAB_SIZE,)
        seen.append(logits)
        return logits

    (sample,) = generate(llm, logits_processors=[record], ignore_eos=True, **options)
    return sample.token_ids, np.array(seen)


@pytest.mark.parametrize(
    "repetition, presence, frequency", [(1.7, 0, 0), (1, 0.9, 0), (1, 0, -0.4), (0.8, -1, 0.3)]
)
def test_penalties_match_their_definitions(tiny_llm, repetition, presence, frequency):
    penalties = dict(
        repetition_penalty=repetition, presence_penalty=presence, frequency_penalty=frequency
    )
    prompt = PROMPT["prompt_token_ids"]
    # So few tokens that they must repeat, some of them from the prompt.
    common = dict(max_tokens=20, allowed_token_ids=[*prompt[:3], 9, 10, 11])
    output, found = logits_seen(tiny_llm, **common, **penalties)
    for step, row in enumerate(found):
        history = {"prompt_token_ids": prompt + output[:step]}
        (plain,) = logits_seen(tiny_llm, prompt=history, **common | dict(max_tokens=1))[1]
        counts = np.bincount(output[:step], minlength=VOCAB_SIZE) if step else np.zeros(VOCAB_SIZE)
        factor = np.where(np.isin(range(VOCAB_SIZE), history["prompt_token_ids"]), repetition, 1)
        expected = np.where(plain > 0, plain / factor, plain * factor)
        np.testing.assert_allclose(
            row, expected - presence * (counts > 0) - frequency * counts, 0, 1e-3
        )
    # Without a processor the host runs a step ahead of the tokens, and must get the same.
    assert generate(tiny_llm, **common, **penalties)[0].token_ids == output


def test_a_bias_for_every_token_is_added_to_the_models_logits(tiny_llm, tiny_checkpoint):
    biases = np.random.default_rng(0).normal(size=VOCAB_SIZE)
    _, (found,) = logits_seen(tiny_llm, max_tokens=1, logit_bias=dict(enumerate(biases)))
    expected = reference_logprobs(tiny_checkpoint, PROMPT["prompt_token_ids"])[-1] + biases
    assert np.ptp(found - expected) < 1e-3


def test_only_allowed_tokens_are_drawn(tiny_llm):
    allowed = [8, 31, 32, VOCAB_SIZE - 1]
    samples = generate(tiny_llm, n=8, temperature=9, seed=0, allowed_token_ids=allowed)
    assert {token for sample in samples for token in sample.token_ids} == set(allowed)


@pytest.mark.parametrize("stop_id", [EOS, 99])
def test_min_tokens_holds_back_every_stop_token_exactly_that_long(tiny_llm, stop_id):
    for least in (0, 1, 5):
        options = dict(logit_bias={stop_id: 100}, stop_token_ids=[99], min_tokens=least)
        (sample,) = generate(tiny_llm, **options)
        assert sample.token_ids.index(stop_id) == least == len(sample.token_ids) - 1
        assert (sample.finish_reason, sample.stop_reason) == (
            "stop",
            None if stop_id == EOS else 99,
        )


def test_ignore_eos_runs_to_the_length(tiny_llm):
    options = dict(logit_bias={EOS: 100}, ignore_eos=True, max_tokens=3)
    (sample,) = generate(tiny_llm, **options)
    assert (sample.token_ids, sample.text, sample.finish_reason) == ([EOS] * 3, "", "length")
    assert generate(tiny_llm, skip_special_tokens=False, **options)[0].text == "<|im_end|>" * 3


def test_text_options(tiny_llm):
    tokens = tiny_llm.get_tokenizer().encode("one, two, three, four")

    def text(**options):
        options |= dict(logits_processors=[recite(tokens)], max_tokens=len(tokens))
        return generate(tiny_llm, **options)[0].text

    assert text() == "one, two, three, four" and text(detokenize=False) == ""
    assert text(stop=["four", ","]) == "one"
    assert text(stop=",", min_tokens=tokens.index(tokens[-1]) - 1) == "one, two, three"
    (comma,) = tiny_llm.get_tokenizer().encode(",")
    assert text(stop_token_ids=[comma]) == "one"
    assert text(stop_token_ids=[comma], include_stop_str_in_output=True) == "one,"


def test_without_max_tokens_it_runs_to_max_model_len(tight_llm):
    (sample,) = generate(tight_llm, id_prompt(120), max_tokens=None, ignore_eos=True)
    assert (len(sample.token_ids), sample.finish_reason) == (8, "length")


def test_a_thousand_banned_phrases_never_appear_and_ban_nothing_else(tight_llm):
    tokenizer, rng = tight_llm.get_tokenizer(), np.random.default_rng(0)
    words = ["XZ", "QQQ", "ZQXJ", *{"".join(rng.choice([*"XZQJ"], 8)) for _ in range(1100)}]
    options = dict(n=8, temperature=50, seed=0, max_tokens=60, bad_words=words)
    with preempting(tight_llm):
        samples = generate(tight_llm, allowed_token_ids=tokenizer.encode("XZQJ"), **options)
    text = " ".join(sample.text for sample in samples)
    assert len(words) > 1000 and not any(word in text for word in words)
    assert all(part in text for part in ("ZX", "QQ", "ZQX", "QXJ"))


def test_banned_special_tokens_leave_the_callers_params_alone(tiny_llm):
    params = SamplingParams(
        bad_words=["<|im_start|>", "<|endoftext|>"],
        logit_bias={0: 50, 1: 50},
        detokenize=False,
        max_tokens=2,
    )
    for params.n in (1, 8):
        snapshot = copy.deepcopy(params)
        outputs = tiny_llm.generate([id_prompt(4, seed) for seed in range(100)], params)
        assert params == snapshot and vars(params).keys() == vars(snapshot).keys()
        drawn = [sample.token_ids for output in outputs for sample in output.outputs]
        assert len(drawn) == 100 * params.n and min(map(min, drawn)) > 1


def test_constraints_that_plainly_leave_nothing_are_refused(tiny_llm):
    for options in (dict(bad_words=["<|im_end|>"]), dict(min_tokens=1)):
        with pytest.raises(ValueError, match="leave no token"):
            generate(tiny_llm, allowed_token_ids=[EOS], **options)


def test_processors_run_in_order_and_may_edit_their_arguments(tiny_llm):
    def lift(output, logits):
        output.append(0)
        logits[77] = 1e4
        return logits

    processors = [lift, lambda _, logits: np.roll(logits, 1)]
    samples = generate(tiny_llm, n=2, max_tokens=3, logits_processors=processors)
    assert [sample.token_ids for sample in samples] == [[78] * 3] * 2


@pytest.mark.parametrize(
    "options, reason",
    [
        (
            dict(logits_processors=[lambda output, x: x / 1 if len(output) < 2 else {}[0]]),
            "KeyError",
        ),
        (dict(logits_processors=[lambda _, x: x[:5]]), "shape"),
        (dict(logits_processors=[lambda _, x: None]), "shape"),
        (dict(logits_processors=[lambda _, x: x * np.nan]), "NaN"),
        (dict(logits_processors=[only(-1)]), "no token"),
        (dict(allowed_token_ids=[63], bad_words=["XX"]), "no token"),  # 63 is X
    ],
)
def test_a_failing_row_fails_its_own_request_alone(tiny_llm, options, reason):
    good = SamplingParams(seed=0, logprobs=0, ignore_eos=True)
    (alone,) = tiny_llm.generate(PROMPT, good)
    bad = SamplingParams(n=2, logprobs=2, **options)
    before, failed, after = tiny_llm.generate([PROMPT] * 3, [good, bad, good])
    assert [sample.finish_reason for sample in failed.outputs] == ["error"] * 2
    assert reason in failed.outputs[0].stop_reason
    assert before.outputs[0].token_ids == after.outputs[0].token_ids == alone.outputs[0].token_ids


SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "n": {"enum": [1, 22]}},
    "required": ["ok", "n"],
    "additionalProperties": False,
}


@pytest.mark.parametrize(
    "form, is_valid",
    [
        (dict(regex=r"[a-c]{20}-[0-9]{20}"), re.compile(r"[a-c]{20}-[0-9]{20}").fullmatch),
        (dict(choice=["Paris", "Jupiter", "é"]), ["Paris", "Jupiter", "é"].__contains__),
        (dict(json=SCHEMA), lambda text: json.loads(text)["n"] in (1, 22)),
        (dict(json_object=True), lambda text: isinstance(json.loads(text), dict)),
    ],
    ids=["regex", "choice", "json", "json_object"],
)
def test_structured_outputs_take_their_form(tight_llm, form, is_valid):
    closing = dict.fromkeys(tight_llm.get_tokenizer().encode('"}:'), 20)
    options = dict(n=6, temperature=3, seed=0, max_tokens=100, logit_bias=closing)
    samples = generate(tight_llm, structured_outputs=StructuredOutputsParams(**form), **options)
    assert all(sample.finish_reason == "stop" and is_valid(sample.text) for sample in samples)
    assert len({sample.text for sample in samples}) > 1
