import json
import random

import pytest

from jaxserve.server.tools import ListOfCalls, TaggedCalls

ADD = '{"name": "add", "arguments": {"a": 1}}'
ECHO = '{"name": "echo", "arguments": {"text": "</tool_call> }"}}'
ADDED, ECHOED = ("add", {"a": 1}), ("echo", {"text": "</tool_call> }"})


def tagged(call):
    return f"<tool_call>\n{call}\n</tool_call>"


def read_in_pieces(reader, text, rng):
    cuts = [0, *sorted(rng.choices(range(len(text) + 1), k=rng.choice([0, 3, 200]))), len(text)]
    content, calls = "", []
    for place in range(1, len(cuts)):
        more, found = reader.feed(text[cuts[place - 1] : cuts[place]], place == len(cuts) - 1)
        content, calls = content + more, calls + found
    assert [call["index"] for call in calls] == list(range(len(calls)))
    assert len({call["id"] for call in calls}) == len(calls)
    return content, [(c["function"]["name"], json.loads(c["function"]["arguments"])) for c in calls]


@pytest.mark.parametrize(
    "make, text, content, calls",
    [
        (lambda: TaggedCalls(True), "a <tool b \n", "a <tool b \n", []),
        (
            lambda: TaggedCalls(True),
            f"Sure.\n{tagged(ADD)}\n{tagged(ECHO)}\n",
            "Sure.",
            [ADDED, ECHOED],
        ),
        (lambda: TaggedCalls(False), tagged(ADD) + tagged(ECHO), "", [ADDED]),
        (lambda: TaggedCalls(True), f"{tagged(ADD)} Done", "Done", [ADDED]),
        (lambda: TaggedCalls(True), f"<tool_call>{ADD}</tool", "", [ADDED]),
        (lambda: TaggedCalls(True), tagged("{oops"), tagged("{oops"), []),
        (lambda: TaggedCalls(True), f"{tagged('{oops')}\n{tagged(ADD)}", tagged("{oops"), [ADDED]),
        (
            lambda: TaggedCalls(True),
            f"I use <tool_call>. {tagged(ADD)}",
            "I use <tool_call>.",
            [ADDED],
        ),
        (lambda: TaggedCalls(True), tagged("[1]"), tagged("[1]"), []),
        (lambda: TaggedCalls(True), 'x <tool_call>{"name', 'x <tool_call>{"name', []),
        (ListOfCalls, f"[{ADD}, {ECHO}]", "", [ADDED, ECHOED]),
        (ListOfCalls, f'[{ADD}, {{"name', '{"name', [ADDED]),
    ],
)
def test_what_is_found_does_not_depend_on_the_pieces(make, text, content, calls):
    rng = random.Random(0)
    for _ in range(30):
        assert read_in_pieces(make(), text, rng) == (content, calls)


def test_plain_text_is_not_held_back():
    assert TaggedCalls(True).feed("Hello <b> and <tool", last=False) == ("Hello <b> and", [])
