"""Chat over HTTP under each family's template: prompts, reasoning and tool calls."""

import base64
import io
import json
import random
from typing import Literal

import openai
import pydantic
import pytest
from fastapi.testclient import TestClient
from PIL import Image

from jaxserve import AsyncLLM
from jaxserve.server.app import build_app
from jaxserve.server.service import Service
from jaxserve.server.settings import Settings
from tests.chats import ABILITIES, random_chat, save_chat_tokenizer, trl_template
from tests.engines import ROOMY, TIGHT
from tests.server.harness import added_up
from tests.tiny import EOS, SPECIAL_TOKENS, make_checkpoint

ASK = [{"role": "user", "content": "Hi"}]


class F(pydantic.BaseModel):
    a: Literal[1, 2]


TOOLS = [openai.pydantic_function_tool(F)]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return str(save_chat_tokenizer(tmp_path_factory.mktemp("tokenizer")))


@pytest.fixture(scope="module")
def llm(tiny_checkpoint, tokenizer):
    with AsyncLLM(tiny_checkpoint, tokenizer=tokenizer, devices="cpu", **ROOMY) as llm:
        yield llm


@pytest.fixture(scope="module")
def vision_llm(tmp_path_factory, tokenizer):
    """It only tokenizes, so it compiles no step."""
    folder = make_checkpoint(tmp_path_factory.mktemp("vision"), "qwen2_5_vl")
    options = TIGHT | dict(max_model_len=2048, num_gpu_blocks_override=128)
    with AsyncLLM(folder, tokenizer=tokenizer, devices="cpu", **options) as llm:
        yield llm


def http(llm, name, **settings):
    settings = Settings(("m",), chat_template=trl_template(name), **settings)
    return TestClient(build_app(Service(llm, settings)))


def completions(llm, name, **settings):
    client = http(llm, name, **settings)
    return openai.OpenAI(api_key="none", base_url="http://testserver/v1", http_client=client)


def favouring(llm, *texts):
    """Biases under which a random model writes these tokens when it may, the first above all."""
    ids = [llm.codec.pipeline.token_to_id(text) for text in texts]
    return {str(token): 100 * (len(ids) - place) for place, token in enumerate(ids)}


def image_url(side=56):
    file = io.BytesIO()
    Image.new("RGB", (side, side)).save(file, "PNG")
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


@pytest.mark.parametrize("name", ABILITIES)
def test_prompt_ids_equal_those_of_transformers(vision_llm, name):
    client = http(vision_llm, name)
    rng = random.Random(name)
    pad = SPECIAL_TOKENS.index("<|image_pad|>")
    for _ in range(5):
        url = image_url() if name.startswith("qwen") else None
        (sent, options), (meant, theirs) = random_chat(rng, name, url)
        ids = vision_llm.get_tokenizer().apply_chat_template(
            meant, chat_template=trl_template(name), **theirs
        )["input_ids"]
        expanded = [token for token in ids for _ in range(4 if token == pad else 1)]
        reply = client.post("/tokenize", json={"messages": sent, **options}).json()
        assert reply.get("tokens") == expanded, reply


def test_the_options_of_an_image_part_apply(vision_llm):
    def count(**options):
        part = {"type": "image_url", "image_url": {"url": image_url(112)}, **options}
        body = {"messages": [{"role": "user", "content": [part]}]}
        return http(vision_llm, "qwen2_5_vl").post("/tokenize", json=body).json()

    assert count()["count"] - count(max_pixels=56 * 56)["count"] == 16 - 4
    assert "zoom" in count(zoom=2)["error"]["message"]


@pytest.mark.parametrize("name", ["qwen3", "qwen3_thinking_2507", "deepseek_r1_distill"])
def test_reasoning_is_bounded_and_comes_before_the_form(llm, name):
    body = dict(
        messages=ASK,
        seed=0,
        thinking_token_budget=3,
        structured_outputs={"choice": ["yes", "no"]},
        logit_bias=favouring(llm, "x", "<think>", "y"),
    )
    client = http(llm, name)
    (whole,) = client.post("/v1/chat/completions", json=body).json()["choices"]
    assert whole["message"] == {"role": "assistant", "reasoning": "xxx", "content": "yes"}
    stream = client.post("/v1/chat/completions", json=body | {"stream": True}).text
    chunks = [json.loads(event.removeprefix("data: ")) for event in stream.split("\n\n")[:-2]]
    assert added_up(chunks) == [whole]


def test_reasoning_can_be_turned_off_hidden_or_shaped(llm):
    def message(**fields):
        body = dict(messages=ASK, seed=0, logit_bias=favouring(llm, "</think>", "<think>", "a"))
        body |= {"structured_outputs": {"regex": "a"}, "return_token_ids": True} | fields
        (choice,) = http(llm, "qwen3").post("/v1/chat/completions", json=body).json()["choices"]
        return choice["message"], len(choice["token_ids"])

    assert message(include_reasoning=False) == ({"role": "assistant", "content": "a"}, 4)
    assert message(reasoning_effort="none")[1] == 2
    shaped = "<think>a</think>a"
    assert message(structured_outputs={"regex": shaped})[0]["content"] == shaped


@pytest.mark.parametrize(
    "name, settings, marker",
    [
        ("qwen2_5", {}, "<tool_call>"),
        ("llama3_2", {}, "<|python_tag|>"),
        ("mistral_medium_3_5", {}, "[TOOL_CALLS]"),
        ("smollm2", {"tool_call_parser": "mistral"}, "[TOOL_CALLS]"),
    ],
)
def test_a_strict_call_is_parsed_and_can_be_sent_back(llm, name, settings, marker):
    chat = completions(llm, name, **settings).chat.completions
    bias = favouring(llm, marker, "<|im_end|>")
    tools = [{"type": "function", "function": {"name": "F", "strict": True}}]
    tools = tools if name == "llama3_2" else TOOLS  # its template indents a schema, at length
    options = dict(model="m", tools=tools, seed=0, logit_bias=bias, parallel_tool_calls=False)
    messages = [{"role": "system", "content": "Be brief."}, *ASK]
    (choice,) = chat.parse(messages=messages, **options).choices
    (call,) = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls" and len(call.id) == 9 and call.id.isalnum()
    assert call.function.parsed_arguments in ({}, F(a=1), F(a=2))

    result = {"role": "tool", "tool_call_id": call.id, "content": "3"}
    history = [*ASK, choice.message.model_dump(), result]
    reply = http(llm, name).post("/tokenize", json={"messages": history, "tools": tools})
    assert reply.status_code == 200


def test_tools_work_beside_a_response_format_and_after_reasoning(llm):
    chat = completions(llm, "qwen3_thinking_2507").chat.completions
    options = dict(model="m", messages=ASK, tools=TOOLS, seed=0, parallel_tool_calls=False)
    options["extra_body"] = {"thinking_token_budget": 2}
    for first in ("{", "<tool_call>"):
        bias = favouring(llm, "x", first)
        message = chat.parse(response_format=F, logit_bias=bias, **options).choices[0].message
        assert message.reasoning == "xx"
        assert (bool(message.parsed), bool(message.tool_calls)) == (first == "{", first != "{")
    for choice in ("required", {"type": "function", "function": {"name": "F"}}):
        with chat.stream(tool_choice=choice, logit_bias=favouring(llm, "x"), **options) as stream:
            message = stream.get_final_completion().choices[0].message
        assert message.reasoning == "xx" and message.tool_calls[0].function.parsed_arguments


def test_fields_that_ask_for_nothing_are_accepted(llm):
    body = dict(
        messages=ASK,
        allowed_token_ids=[EOS],
        metadata={"a": "b"},
        store=True,
        service_tier="auto",
        prompt_cache_key="k",
        reasoning_effort="low",
        request_id="mine",
        priority=0,
        echo=False,
    )
    reply = http(llm, "qwen2_5").post("/v1/chat/completions", json=body).json()
    assert reply["id"] == "chatcmpl-mine"
