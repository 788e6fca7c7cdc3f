import json
import re
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from pytest import approx

from tests.server.harness import added_up

# The official client calls this route deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

FRANCE, COUNT = "The capital of France is", "one, two, three, four,"
PLANET = "The largest planet in the solar system is"
FRANCE_IDS = [504, 3575, 282, 4649, 314]
FRANCE_LOGPROBS = [-10.723, -1.0515, -1.9759, -1.2674]


def complete(server, prompt, stream=False, **options):
    """The choices and the usage, through the official client. Greedy unless told otherwise."""
    if stream:
        options["stream_options"] = {"include_usage": True}
    reply = server.client.completions.create(
        model="m", prompt=prompt, stream=stream, extra_body={"temperature": 0} | options
    )
    if not stream:
        return reply.to_dict()["choices"], reply.usage
    chunks = list(reply)
    assert [bool(chunk.usage) for chunk in chunks] == [not chunk.choices for chunk in chunks]
    return added_up(chunk.to_dict() for chunk in chunks), chunks[-1].usage


def texts(server, prompt, **options):
    return [choice["text"] for choice in complete(server, prompt, **options)[0]]


both_ways = pytest.mark.parametrize("stream", [False, True])


@pytest.mark.parametrize("prompt", [FRANCE, [FRANCE], FRANCE_IDS, [FRANCE_IDS]])
def test_every_form_of_prompt(smol, prompt):
    (choice,), usage = complete(smol, prompt, max_tokens=1, logprobs=0)
    assert (choice["text"], choice["finish_reason"]) == (" Paris", "length")
    assert choice["logprobs"]["token_logprobs"] == approx([-0.7565], abs=1e-3)
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (5, 1, 6)


def test_a_stream_adds_up_to_the_whole_reply(smol):
    options = dict(n=4, seed=1, temperature=1, stop=[","], max_tokens=6, logprobs=2, echo=True)
    (whole, usage), (streamed, streamed_usage) = (
        complete(smol, [FRANCE, COUNT], stream, return_token_ids=True, **options)
        for stream in (False, True)
    )
    assert [choice["index"] for choice in whole] == list(range(8))
    assert [choice["text"].startswith(COUNT) for choice in whole] == [False] * 4 + [True] * 4
    assert {choice["finish_reason"] for choice in whole} == {"stop", "length"}
    assert usage == streamed_usage
    assert usage.prompt_tokens == 5 + 8
    assert usage.completion_tokens == sum(len(choice["token_ids"]) for choice in whole)
    for one, other in zip(whole, streamed, strict=True):
        for name in ("token_logprobs", "top_logprobs"):
            values, expected = (choice["logprobs"].pop(name)[1:] for choice in (other, one))
            assert values == [approx(value, abs=1e-3) for value in expected]
        assert one == other


@both_ways
@pytest.mark.parametrize("options", [{"max_tokens": 0}, {"max_tokens": 1, "top_k": 1}])
def test_echo_scores_the_prompt_whatever_the_sampling(smol, stream, options):
    (choice,), _ = complete(
        smol, FRANCE_IDS, stream, echo=True, logprobs=1, temperature=1, **options
    )
    logprobs, count = choice["logprobs"], 5 + options["max_tokens"]
    assert choice["text"] == "".join(logprobs["tokens"]) == FRANCE + " Paris" * (count - 5)
    assert logprobs["token_logprobs"][:5] == approx([None, *FRANCE_LOGPROBS], abs=1e-3)
    assert logprobs["text_offset"] == [0, 3, 11, 14, 21, 24][:count]
    assert len(logprobs["top_logprobs"]) == count


def test_the_end_token_has_its_entry_too(smol):
    options = dict(echo=True, logprobs=1, max_tokens=1, logit_bias={"2": 100})
    (choice,), _ = complete(smol, FRANCE, **options)
    assert (choice["text"], choice["finish_reason"]) == (FRANCE, "stop")
    assert choice["logprobs"]["tokens"][5:] == ["<|im_end|>"]


def test_tokens_that_read_alike_do_not_hide_the_best(smol):
    (choice,), _ = complete(smol, [10813, 116, 246] * 6 + [10813], max_tokens=1, logprobs=5)
    (top,) = choice["logprobs"]["top_logprobs"]
    assert len(top) < 5
    assert [max(top.values())] == choice["logprobs"]["token_logprobs"]


def test_prompt_logprobs(smol):
    (choice,), _ = complete(smol, FRANCE, max_tokens=1, prompt_logprobs=1)
    first, *rest = choice["prompt_logprobs"]
    own = [entry[str(token)] for entry, token in zip(rest, FRANCE_IDS[1:], strict=True)]
    assert first is None
    assert [entry["logprob"] for entry in own] == approx(FRANCE_LOGPROBS, abs=1e-3)
    assert own[0]["decoded_token"] == " capital" and own[0]["rank"] > 1


def test_ids_come_back_as_they_were_sent(smol):
    options = dict(logprobs=0, return_token_ids=True, return_tokens_as_token_ids=True)
    (choice,), _ = complete(smol, [216, 58, 13939], max_tokens=2, **options)
    assert choice["prompt_token_ids"] == [216, 58, 13939]
    assert choice["logprobs"]["tokens"] == [f"token_id:{t}" for t in choice["token_ids"]]


@both_ways
def test_stop_strings_and_broken_characters(smol, stream):
    assert texts(smol, COUNT, stream=stream, stop="six, sev") == [" five, "]
    assert texts(smol, COUNT, stream=stream, stop="six, X", max_tokens=4) == [" five, six,"]
    assert texts(smol, "🦜" * 6, stream=stream, max_tokens=4) == ["🦜\ufffd"]


@pytest.mark.parametrize(
    "options, text",
    [
        ({"stop_token_ids": [2976]}, " five,"),
        ({"stop": "six", "include_stop_str_in_output": True}, " five, six"),
        ({"stop": ",", "min_tokens": 3}, " five, six"),
        ({"allowed_token_ids": [7042]}, " Paris" * 4),
        (
            {"logit_bias": {"2": 100}, "ignore_eos": True, "skip_special_tokens": False},
            "<|im_end|>" * 4,
        ),
        ({"detokenize": False}, ""),
        ({"temperature": 2, "min_p": 1}, " five, six,"),
        ({"temperature": 2, "top_p": 1e-9}, " five, six,"),
        ({"temperature": 1e-46, "top_k": 2**31, "best_of": 1, "suffix": None}, " five, six,"),
    ],
)
def test_options_reach_the_engine(smol, options, text):
    assert texts(smol, COUNT, max_tokens=4, **options) == [text]


@pytest.mark.parametrize("penalty", ["presence_penalty", "frequency_penalty", "repetition_penalty"])
def test_penalties_reach_the_engine(tight, penalty):
    options = dict(max_tokens=40, allowed_token_ids=list(range(100, 110)))
    assert texts(tight, COUNT, **options, **{penalty: 2}) != texts(tight, COUNT, **options)


def test_bad_words(smol):
    assert texts(smol, PLANET, max_tokens=4, bad_words=["Jupiter"]) == [" Neptune, which is"]


@both_ways
def test_beam_search(smol, stream):
    beams = dict(stream=stream, use_beam_search=True, n=3, max_tokens=4)
    assert texts(smol, COUNT, **beams) == [" five, six,", " five, and six", " six, seven,"]
    assert "six" not in "".join(texts(smol, COUNT, stop=["six"], **beams))
    assert "Jupiter" not in "".join(texts(smol, PLANET, bad_words=["Jupiter"], **beams))


def test_structured_output(smol):
    choices = ["Neptune", "Mars"]
    assert texts(smol, PLANET, structured_outputs={"choice": choices})[0] in choices
    form = dict(structured_outputs={"regex": r" \d{3}-[a-c]"}, n=2, temperature=1, seed=0)
    assert all(re.fullmatch(r" \d{3}-[a-c]", text) for text in texts(smol, PLANET, **form))
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2}
    (text,) = texts(smol, PLANET, structured_outputs={"json": schema})
    assert list(map(type, json.loads(text))) == [bool, bool]


def test_usage_counts_cached_tokens_under_the_same_salt(tight):
    def cached(salt):
        _, usage = complete(tight, list(range(10, 50)), max_tokens=1, cache_salt=salt)
        return usage.prompt_tokens_details.cached_tokens

    before = tight.metrics()["prefix_cache_hits_total"]
    assert [cached("a"), cached("a"), cached("b")] == [0, 32, 0]
    assert tight.metrics()["prefix_cache_hits_total"] == before + 32


def test_crowded_scoring_gives_the_answers_of_solo_runs(tight):
    def score(start):
        prompt = list(range(start, start + 37))
        (choice,), _ = complete(
            tight, prompt, echo=True, logprobs=1, max_tokens=40, ignore_eos=True
        )
        return choice["logprobs"]["token_logprobs"]

    before = tight.metrics()["num_preemptions_total"]
    with ThreadPoolExecutor(16) as pool:
        crowded = list(pool.map(score, range(10, 26)))
    assert tight.metrics()["num_preemptions_total"] > before
    assert crowded == [approx(score(start), abs=1e-3) for start in range(10, 26)]


def test_models_and_tokens(smol):
    assert [(m.id, m.max_model_len) for m in smol.client.models.list()] == [
        ("m", 1024),
        ("alias", 1024),
    ]
    assert smol.client.models.retrieve("alias").id == "alias"
    with pytest.raises(openai.NotFoundError, match="gpt"):
        smol.client.completions.create(model="gpt", prompt="a")
    assert smol.ok("/tokenize", prompt=FRANCE)["tokens"] == FRANCE_IDS
    assert smol.ok("/detokenize", tokens=FRANCE_IDS) == {"prompt": FRANCE}
    assert smol.ok("/version")["version"][0].isdigit()
    assert FRANCE not in smol.log.read_text()
