"""The readers of reasoning and tool calls, under any chunking."""

import json
import random

import pytest

from jaxserve.text.reasoning import THINK, Phase, ReasoningReader
from jaxserve.text.tools.forced import ListOfCalls
from jaxserve.text.tools.hermes import HermesForm
from jaxserve.text.tools.hermes import write_call as tagged
from jaxserve.text.tools.llama import LlamaForm
from jaxserve.text.tools.mistral import MistralForm

FUNCTIONS = {"add": {}, "echo": {}}
ADD = '{"name": "add", "arguments": {"a": 1}}'
ECHO = '{"name": "echo", "arguments": {"text": "</tool_call> }"}}'
LLAMA_ADD = '{"name": "add", "parameters": {"a": 1}}'
ADDED = ("add", {"a": 1})
ECHOED = ("echo", {"text": "</tool_call> }"})
FRAGMENTS = [
    *(ADD, ECHO, LLAMA_ADD, tagged(ADD), f"[TOOL_CALLS][{ADD}]", '[TOOL_CALLS]add[ARGS]{"a": 1}'),
    *("<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "<|python_tag|>", "<tool", "add"),
    *("<think>", "</think>", "</th", "\n", "\n\n", " ", "a", "{", "}", "[", "]", ";", '"', "1"),
]


def cuttings(text, rng):
    """The text whole, a character at a time, and cut at random: lists of (chunk, is the last)."""
    for count in (0, 1, 3, 10, None):
        places = range(len(text) + 1)
        cuts = [0, *(places if count is None else sorted(rng.choices(places, k=count))), len(text)]
        yield [(text[cuts[i - 1] : cuts[i]], i == len(cuts) - 1) for i in range(1, len(cuts))]


def read_calls(kind, chunks):
    reader = kind(FUNCTIONS)
    found = [reader.feed(*chunk) for chunk in chunks]
    calls = [(call.name, json.loads(call.arguments)) for _, calls in found for call in calls]
    return "".join(content for content, _ in found), calls


def read_reasoning(phase, chunks):
    reader = ReasoningReader(THINK, phase)
    return tuple(map("".join, zip(*[reader.feed(*chunk) for chunk in chunks], strict=True)))


@pytest.mark.parametrize(
    "kind, text, content, calls",
    [
        (HermesForm, "a <tool b \n", ..., []),
        (HermesForm, f"Sure.\n{tagged(ADD)}\n{tagged(ECHO)}\n", "Sure.", [ADDED, ECHOED]),
        (HermesForm, f"{tagged(ADD)} Done", "Done", [ADDED]),
        (HermesForm, f"<tool_call>{ADD}</tool", "", [ADDED]),
        (HermesForm, tagged("{oops"), ..., []),
        (HermesForm, f"{tagged('{oops')}\n{tagged(ADD)}", tagged("{oops"), [ADDED]),
        (HermesForm, f"I use <tool_call>. {tagged(ADD)}", "I use <tool_call>.", [ADDED]),
        (HermesForm, tagged("[1]"), ..., []),
        (HermesForm, 'x <tool_call>{"name', ..., []),
        (LlamaForm, LLAMA_ADD, "", [ADDED]),
        (LlamaForm, f"<|python_tag|>{LLAMA_ADD}; {ECHO}\n", "", [ADDED, ECHOED]),
        (LlamaForm, '{"name": "Bob"}', ..., []),
        (LlamaForm, '{"name": "add", "age": 3}', ..., []),
        (LlamaForm, f"Like {LLAMA_ADD}", ..., []),
        (MistralForm, f"[TOOL_CALLS] [{ADD}, {ECHO}]", "", [ADDED, ECHOED]),
        (MistralForm, "Ok " + '[TOOL_CALLS]add[ARGS]{"a": 1}' * 2, "Ok", [ADDED, ADDED]),
        (MistralForm, '[TOOL_CALLS]add[CALL_ID]abcdefghi[ARGS]{"a": 1}', "", [ADDED]),
        (MistralForm, "[TOOL_CALLS][1]", ..., []),
        (ListOfCalls, f"[{ADD}, {ECHO}]", "", [ADDED, ECHOED]),
        (ListOfCalls, f'[{ADD}, {{"name', '{"name', [ADDED]),
    ],
)
def test_calls_are_found_and_the_rest_is_content(kind, text, content, calls):
    for chunks in cuttings(text, random.Random(0)):
        assert read_calls(kind, chunks) == (text if content is ... else content, calls)


@pytest.mark.parametrize(
    "phase, text, reasoning, answer",
    [
        (Phase.BEFORE, "<think>\na\n\nb\n</think>\n\n c", "a\n\nb", " c"),
        (Phase.BEFORE, "\n<think></think>a</think>", "", "a</think>"),
        (Phase.BEFORE, " a <think>b</think>", "", " a <think>b</think>"),
        (Phase.BEFORE, "<thi", "", "<thi"),
        (Phase.INSIDE, "a</think>b", "a", "b"),
        (Phase.INSIDE, "cut </thi", "cut </thi", ""),
        (Phase.AFTER, "\n<think>a", "", "\n<think>a"),
    ],
)
def test_reasoning_is_told_from_the_answer(phase, text, reasoning, answer):
    for chunks in cuttings(text, random.Random(0)):
        assert read_reasoning(phase, chunks) == (reasoning, answer)


@pytest.mark.parametrize("kind", [HermesForm, LlamaForm, MistralForm, Phase.BEFORE, Phase.INSIDE])
def test_any_text_reads_the_same_however_it_is_cut(kind):
    read = read_reasoning if isinstance(kind, Phase) else read_calls
    rng = random.Random(0)
    for _ in range(400):
        text = "".join(rng.choices(FRAGMENTS, k=rng.randrange(7)))
        whole, *others = (read(kind, chunks) for chunks in cuttings(text, rng))
        assert all(other == whole for other in others), text


def test_plain_text_is_not_held_back():
    assert HermesForm({}).feed("Hello <b> and <tool", last=False) == ("Hello <b> and", [])
    assert LlamaForm({}).feed("Hello {", last=False) == ("Hello {", [])
    assert ReasoningReader(THINK, Phase.BEFORE).feed("<think>So", last=False) == ("So", "")
