import json
from typing import Literal

import openai
import pydantic
import pytest
from pytest import approx

from tests.server.harness import added_up

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
ANSWER = "The capital of France is Paris."
CITY = {
    "type": "object",
    "properties": {"city": {"$ref": "#/$defs/city"}},
    "required": ["city"],
    "additionalProperties": False,
    "$defs": {"city": {"enum": ["Paris", "Rome"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY}},
    {"type": "function", "function": {"name": "clock"}},
]


def chat(server, messages=QUESTION, stream=False, **options):
    """The one choice, as the official client parses it or, from a stream, puts it together."""
    options = dict(model="m", messages=messages, temperature=0) | options
    if not stream:
        return server.client.chat.completions.create(**options).choices[0]
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in server.client.chat.completions.create(stream=True, **options):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot.choices[0]


def calls(choice):
    functions = [call.function for call in choice.message.tool_calls or ()]
    return [(function.name, json.loads(function.arguments)) for function in functions]


both_ways = pytest.mark.parametrize("stream", [False, True])


@both_ways
def test_an_answer_with_logprobs(smol, stream):
    choice = chat(smol, stream=stream, logprobs=True, top_logprobs=2)
    assert (choice.message.role, choice.message.content) == ("assistant", ANSWER)
    assert choice.finish_reason == "stop"
    entries = choice.logprobs.content
    assert sum(entry.logprob for entry in entries) == approx(-1.491, abs=2e-3)
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == ANSWER + "<|im_end|>"
    assert all([top.token == e.token for top in e.top_logprobs] == [True, False] for e in entries)


def test_a_stream_of_several_samples_adds_up(tight):
    body = dict(messages=QUESTION, n=3, seed=2, max_completion_tokens=20, return_token_ids=True)
    whole = tight.ok("/v1/chat/completions", **body)
    usage = {"include_usage": True, "continuous_usage_stats": True}
    chunks = tight.ok("/v1/chat/completions", stream=True, stream_options=usage, **body)
    assert chunks[0]["prompt_token_ids"] == whole["prompt_token_ids"]
    counts = [chunk["usage"]["completion_tokens"] for chunk in chunks]
    assert counts == sorted(counts) and counts[-1] == whole["usage"]["completion_tokens"]
    assert added_up(chunks) == whole["choices"]
    assert len({choice["message"]["content"] for choice in whole["choices"]}) == 3


def test_the_prompt_is_the_template_and_nothing_more(smol):
    parts = [{"role": "user", "content": [{"type": "text", "text": QUESTION[0]["content"]}]}]
    body = dict(messages=parts, max_tokens=1, prompt_logprobs=0, return_token_ids=True)
    reply = smol.ok("/v1/chat/completions", **body)
    assert reply["prompt_token_ids"] == smol.ok("/tokenize", messages=QUESTION)["tokens"]
    assert reply["usage"]["prompt_tokens"] == 37
    scores = [score for entry in reply["prompt_logprobs"][1:] for score in entry.values()]
    assert sum(score["logprob"] for score in scores) == approx(-135.87, abs=0.01)


def test_an_answer_can_be_continued(smol):
    begun = [*QUESTION, {"role": "assistant", "content": "The capital of France"}]
    options = dict(add_generation_prompt=False, continue_final_message=True)
    assert chat(smol, begun, extra_body=options).message.content == " is Paris."


def test_beam_search_weighs_length(tight):
    def best_length(penalty):
        options = dict(use_beam_search=True, length_penalty=penalty, return_token_ids=True)
        return len(
            chat(tight, n=3, max_tokens=12, stop=list("aeiou"), extra_body=options).token_ids
        )

    assert best_length(-5) < best_length(5)


def test_json_replies(smol):
    class Capital(pydantic.BaseModel):
        city: Literal["Paris", "Rome"]
        coastal: bool

    options = dict(model="m", messages=QUESTION, temperature=0, response_format=Capital)
    assert smol.client.chat.completions.parse(**options).choices[0].message.parsed.city == "Paris"
    closing = {"109": 100}  # "}"
    choice = chat(smol, response_format={"type": "json_object"}, logit_bias=closing, max_tokens=9)
    assert json.loads(choice.message.content) == {}


@both_ways
def test_a_named_tool_is_called(smol, stream):
    named = {"type": "function", "function": {"name": "weather"}}
    choice = chat(smol, stream=stream, tools=TOOLS, tool_choice=named)
    assert calls(choice) == [("weather", {"city": "Paris"})]
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)


@both_ways
def test_some_tool_is_called_when_one_is_required(smol, stream):
    options = dict(tools=TOOLS, tool_choice="required", parallel_tool_calls=False)
    choice = chat(smol, stream=stream, **options)
    assert calls(choice) in ([("weather", {"city": "Paris"})], [("clock", {})])
    assert choice.finish_reason == "tool_calls"


def test_the_model_may_call_a_tool_unless_told_not_to(smol):
    # SmolLM2 was not trained to call tools, but it copies an example.
    call = {"id": "1", "type": "function", "function": {"name": "clock", "arguments": "{}"}}
    ask = {"role": "user", "content": "Time?"}
    turn = [ask, {"role": "assistant", "tool_calls": [call]}]
    turn.append({"role": "tool", "tool_call_id": "1", "content": "noon"})
    options = dict(messages=[*turn * 2, ask], tools=TOOLS[1:], max_tokens=30)
    for stream in (False, True):
        choice = chat(smol, stream=stream, **options)
        assert (calls(choice), choice.finish_reason) == ([("clock", {})], "tool_calls")
        assert not choice.message.content
    choice = chat(smol, tool_choice="none", **options | {"max_tokens": 6})
    assert not calls(choice) and choice.message.content.startswith("<tool_call>")
