import json

import openai
import pytest

from tests.server.harness import HEADERS, KEY, read
from tests.tiny import VOCAB_SIZE

HELLO = [{"role": "user", "content": "Hello"}]
TOOL = {"type": "function", "function": {"name": "f"}}
LONG = dict(prompt="Hello", max_tokens=100, ignore_eos=True, temperature=0)


def refusal(server, path, body, status=400):
    got, reply = server.ask(path, body)
    assert (got, set(reply["error"])) == (status, {"message", "type", "param", "code"}), reply
    return reply["error"]["message"]


BAD_COMPLETIONS = [
    *(("prompt", {"prompt": [token]}) for token in (-1, VOCAB_SIZE, 2**40, 2**70, True)),
    *(("logit_bias", {"logit_bias": {token: 1}}) for token in (-1, VOCAB_SIZE, 2**40, "x")),
    *(("allowed_token_ids", {"allowed_token_ids": ids}) for ids in ([-1], [VOCAB_SIZE], [])),
    *(("stop_token_ids", {"stop_token_ids": [t], "min_tokens": 1}) for t in (-1, VOCAB_SIZE)),
    *(("prompt", {"prompt": empty}) for empty in ("", [], [[]], ["a", ""], None, "\ud800")),
    *(("temperature", {"temperature": t}) for t in (-1, float("nan"), float("inf"), "1")),
    ("max_model_len", {"prompt": [9] * 129}),
    ("characters", {"prompt": "a" * (2**20 + 1)}),
    ("prompt", {"prompt": ["a"] * 2049}),
    ("more tokens than max_model_len", {"prompt": "a " * 2**18}),
    ("more tokens than max_model_len", {"prompt": "a " * 2**18, "add_special_tokens": False}),
    ("cache_salt", {"cache_salt": "s" * 16385}),
    ("256 fields", dict.fromkeys(map(str, range(300)), 0)),
    ("256 fields", {"stream_options": dict.fromkeys(map(str, range(300)), 0)}),
    ("strings, lists and objects", {"stop": [""] * 2**18}),
    ("strings, lists and objects", {"prompt": [[]] * 2**18}),
    ("at most 4096", {"logit_bias": dict.fromkeys(map(str, range(5000)), "x")}),
    ("logit_bias[9]", {"logit_bias": {"9": "x"}}),
    ("bad_words", {"bad_words": [f"{index:1000}" for index in range(300)]}),
    ("n", {"n": 1_000_000}),
    ("n", {"n": 0}),
    ("seed", {"seed": 2**70}),
    ("logprobs", {"logprobs": 1_000_000}),
    ("bad_words", {"bad_words": [""]}),
    ("logits_processors", {"logits_processors": ["os.system"]}),
    ("suffix", {"suffix": "a"}),
    ("best_of", {"best_of": 3}),
    ("length_penalty", {"length_penalty": 2}),
    ("top_p", {"use_beam_search": True, "top_p": 0.5}),
    ("temperature", {"use_beam_search": True, "temperature": 1}),
    ("response_format", {"use_beam_search": True, "response_format": {"type": "json_object"}}),
    ("KV pages", {"use_beam_search": True, "n": 8, "max_tokens": 100}),
    ("structured_outputs", {"structured_outputs": {"regex": "("}}),
    ("characters", {"structured_outputs": {"json": {"title": "a" * 200_000}}}),
    ("response_format", {"response_format": {"type": "json_schema"}}),
]
BAD_CHATS = [
    ("messages", {"messages": []}),
    ("messages", {"messages": [{"role": "user"}]}),
    (
        "messages",
        {"messages": [{"role": "user", "content": [{"type": "image", "image": "a.png"}]}]},
    ),
    ("logprobs", {"logprobs": True, "top_logprobs": 1_000_000}),
    ("top_logprobs", {"top_logprobs": 2}),
    ("max_completion_tokens", {"max_tokens": 1, "max_completion_tokens": 2}),
    ("chat_template", {"chat_template": "{{ 1 }}"}),
    ("chat_template", {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}),
    ("tool_choice", {"tool_choice": "required"}),
    ("tool_choice", {"tool_choice": TOOL}),
    ("tools", {"tools": [TOOL, TOOL]}),
    ("tool_choice", {"tools": [TOOL], "structured_outputs": {"regex": "a"}}),
    ("thinking_token_budget", {"thinking_token_budget": 5}),
    ("priority", {"priority": 1}),
    ("at most 16384", {"messages": HELLO * 16385}),
    ("roles", {"messages": [{"role": str(role), "content": ""} for role in range(17)]}),
    ("characters", {"chat_template_kwargs": {"a": "a" * 2**20}}),
    ("more tokens than max_model_len", {"messages": [{"role": "user", "content": "a " * 2**18}]}),
]


@pytest.mark.parametrize("stream", [False, True])
def test_bad_requests_are_refused_by_name_and_disturb_nobody(tight, stream):
    alone = tight.ok("/v1/completions", **LONG)["choices"]
    with tight.held(LONG) as bystander:
        for field, body in BAD_COMPLETIONS:
            body = {"prompt": "a", "stream": stream} | body
            assert field in refusal(tight, "/v1/completions", body)
        for field, body in BAD_CHATS:
            body = {"messages": HELLO, "stream": stream} | body
            assert field in refusal(tight, "/v1/chat/completions", body)
    assert read(bystander)[1]["choices"] == alone
    assert tight.ok("/v1/completions", prompt=[VOCAB_SIZE - 1] * 128)["choices"]


def test_the_client_sees_the_field(tight):
    with pytest.raises(openai.BadRequestError) as caught:
        tight.client.chat.completions.create(model="m", messages=HELLO, top_p=2)
    assert (caught.value.param, caught.value.type) == ("top_p", "invalid_request_error")


@pytest.mark.parametrize(
    "body", [b"", b"{", b"[]", b"null", b"\xff\xfe\xfd", b'{"n": 1' + b"0" * 5000 + b"}"]
)
def test_a_body_that_is_no_json_object(tight, body):
    assert "body" in refusal(tight, "/v1/completions", body)


def test_nesting_is_limited_but_brackets_in_strings_are_free(tight):
    deep = '{"prompt": "\\\\", "x": ' + "[" * 100_000 + "]" * 100_000 + "}"
    assert "nest" in refusal(tight, "/v1/completions", deep)
    assert tight.ok("/tokenize", prompt='"' + "[" * 100)["count"] == 101


def test_tokenize_refuses_the_options_of_its_other_form(tight):
    assert "tools" in refusal(tight, "/tokenize", {"prompt": "a", "tools": [TOOL]})
    chat = {"messages": HELLO, "add_special_tokens": True}
    assert "add_special_tokens" in refusal(tight, "/tokenize", chat)
    assert tight.ok("/tokenize", messages=HELLO, add_special_tokens=False)["count"]


def test_a_long_body_is_refused_whether_or_not_it_says_its_length(tight):
    assert tight.ask("/tokenize", b"", HEADERS | {"Content-Length": "2000001"})[0] == 413
    assert "max-body-bytes" in refusal(tight, "/tokenize", iter([b" " * 1_000_001] * 2), 413)


def test_a_full_queue_answers_429_until_there_is_room(tight):
    one = dict(prompt="a", max_tokens=1)
    with tight.held(one | {"n": 64}) as first:
        assert "queue" in refusal(tight, "/v1/completions", one, 429)
    assert len(read(first)[1]["choices"]) == 64
    assert tight.ok("/v1/completions", **one)["choices"]


def test_the_key_guards_everything_but_health(tight):
    paths = [*tight.ok("/openapi.json")["paths"], "/openapi.json", "/health/", "/nowhere"]
    for wrong in ({}, {"Authorization": KEY}, {"Authorization": f"Bearer {KEY}é"}):
        for body in (None, json.dumps({"prompt": "a"})):
            assert [path for path in paths if tight.ask(path, body, wrong)[0] != 401] == ["/health"]
    assert tight.ask("/health", None, {})[0] == 200


def test_routes_that_are_not_served(tight):
    # lm-evaluation-harness would choose a faulty tokenizer if it found this one.
    assert refusal(tight, "/tokenizer_info", None, 404)
    assert refusal(tight, "/sleep", {}, 404)
    assert "not served" in refusal(tight, "/v1/models/", None, 404)
    assert refusal(tight, "/v1/completions", None, 405)


def test_a_request_that_runs_out_of_tokens_fails_alone(tight):
    body = dict(prompt="a", structured_outputs={"choice": ["a"]}, allowed_token_ids=[9])
    assert "no token" in refusal(tight, "/v1/completions", body, 422)
    assert "no token" in tight.ok("/v1/completions", stream=True, **body)[-1]["error"]["message"]
