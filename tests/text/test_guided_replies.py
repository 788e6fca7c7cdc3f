"""Masks for reasoning, strict tools and min_tokens, walked without a model."""

import json
import re

import numpy as np
import pytest

from jaxserve.sampling_params import StructuredOutputsParams
from jaxserve.text.grammar_compiler import GrammarCompiler
from jaxserve.text.reasoning import THINK, Phase, ReasoningReader
from jaxserve.text.thinking import Thinking, ThinkingRule
from jaxserve.text.tool_forms import FORMS, reply_grammar
from tests.chats import NUMBER
from tests.tiny import EOS, VOCAB_SIZE

GOOD_CALLS = {
    "hermes": ['<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>'],
    "llama3_json": [
        '{"name": "add", "parameters": {"a": 1}}',
        '<|python_tag|>{"name": "add", "parameters": {"a": 1}}',
    ],
    "mistral": [
        '[TOOL_CALLS] [{"name": "add", "arguments": {"a": 1}}]',
        '[TOOL_CALLS]add[ARGS]{"a": 1}',
    ],
    "qwen3_coder": [
        "<tool_call>\n<function=add>\n<parameter=a>\n1\n</parameter>\n</function>\n</tool_call>"
    ],
}


@pytest.fixture(params=["marked", "unmarked"])
def codec(request):
    return request.getfixturevalue(request.param)


def compiled(codec, **form):
    params = StructuredOutputsParams(**form) if form else None
    return GrammarCompiler(codec, VOCAB_SIZE, [EOS]).compile(params)


def allowed(grammar):
    return np.flatnonzero(np.unpackbits(grammar.mask().view(np.uint8), bitorder="little")).tolist()


def takes(grammar, tokens):
    for token in [*tokens, EOS]:
        if token not in allowed(grammar):
            return False
        grammar.accept(token)
    return True


def walk(grammar, rng):
    tokens = []
    while (token := int(rng.choice(allowed(grammar)))) != EOS:
        grammar.accept(token)
        tokens.append(token)
    return tokens


def reasoning_first(grammar, codec, phase, budget=-1):
    return grammar.copy(Thinking(ThinkingRule.build(codec, THINK, budget), phase))


def test_a_form_may_name_the_markers_and_use_their_tokens(codec):
    pattern = "<think>[a-z]{3}</think>(yes|no)"
    grammar = compiled(codec, regex=pattern)
    assert takes(grammar.copy(), codec.encode("<think>abc</think>no"))
    assert re.fullmatch(pattern, codec.decode(walk(grammar, np.random.default_rng(0))))
    assert takes(compiled(codec, regex="(?s).*</think>a"), codec.encode("b</think>a"))
    assert takes(compiled(codec, json={"const": "</think>"}), codec.encode('"</think>"'))


def test_a_form_applies_after_the_reasoning(codec):
    grammar = compiled(codec, choice=["yes", "<b>"])
    for phase, text, is_taken in [
        (Phase.BEFORE, "<think>\nno?\n</think>\n\nyes", True),
        (Phase.BEFORE, "<think></think><b>", True),
        (Phase.BEFORE, "<b>", True),
        (Phase.BEFORE, "<think>yes", False),
        (Phase.BEFORE, "<think></think>no", False),
        (Phase.INSIDE, "no</think>yes", True),
        (Phase.INSIDE, "</think>\n\n\nyes", False),
        (Phase.AFTER, "<think></think>yes", False),
    ]:
        assert takes(reasoning_first(grammar, codec, phase), codec.encode(text)) == is_taken, text


@pytest.mark.parametrize("budget", [0, 1, 5])
def test_any_path_keeps_the_budget_and_the_form(codec, budget):
    rng = np.random.default_rng(budget)
    grammar = compiled(codec, choice=["yes", "no"])
    for phase in [Phase.BEFORE, Phase.INSIDE] * 10:
        tokens = walk(reasoning_first(grammar, codec, phase, budget), rng)
        text = codec.decode(tokens, skip_special_tokens=False)
        _, answer = ReasoningReader(THINK, phase).feed(text, last=True)
        assert answer in ("yes", "no")
        if phase is Phase.INSIDE:
            end = codec.encode(THINK.end)
            assert end in (tokens[at : at + len(end)] for at in range(budget + 1))


def test_a_budget_alone_leaves_the_answer_free(codec):
    grammar = compiled(codec)
    for text, is_taken in [("<think>ab</think>c", True), ("<think>abc", False), ("abcdef", True)]:
        sample = reasoning_first(grammar, codec, Phase.BEFORE, budget=2)
        assert takes(sample, codec.encode(text)) == is_taken


def test_rows_of_every_kind_share_one_call(marked):
    form = compiled(marked, regex="[0-9]")
    rows = [
        reasoning_first(form, marked, Phase.INSIDE),
        form.copy(),
        reasoning_first(compiled(marked), marked, Phase.INSIDE, budget=0),
        reasoning_first(form, marked, Phase.BEFORE),
    ]
    masks = np.empty((len(rows), VOCAB_SIZE // 32), np.uint32)
    form.fill_masks(rows, masks)
    np.testing.assert_array_equal(masks, [row.mask() for row in rows])


@pytest.mark.parametrize("parser", GOOD_CALLS)
@pytest.mark.parametrize("schema", [None, {"type": "object", "required": ["name"]}])
def test_strict_calls_are_enforced_beside_text_or_a_schema(codec, parser, schema):
    form = FORMS[parser]
    grammar = compiled(codec, grammar=reply_grammar(form, {"add": NUMBER}, True, schema, codec))

    def is_taken(text):
        return takes(grammar.copy(), codec.encode(text))

    assert is_taken("It is <b>3</b> [sic]") == (schema is None)
    if schema:
        assert is_taken('{"name": "Bob"}') and not is_taken('{"a": 1}')
    for call in GOOD_CALLS[parser]:
        assert is_taken(call)
        _, (found,) = form({"add": NUMBER}).feed(call, last=True)
        assert (found.name, json.loads(found.arguments)) == ("add", {"a": 1})
        if not (schema and call.startswith("{")):  # that would be an answer which fits the schema
            assert not is_taken(call.replace("1", "3")) and not is_taken(call.replace("add", "sub"))
        if schema is None and parser != "llama3_json":
            assert is_taken(f"Sure.\n{call}")
            spelled = [token for letter in call.replace("1", "3") for token in codec.encode(letter)]
            assert not takes(grammar.copy(), spelled)


def test_min_tokens_holds_as_far_as_the_form_can_go(marked):
    grammar = compiled(marked, regex="a{1,3}")
    rng = np.random.default_rng(0)
    for least, lengths in [(2, {2, 3}), (9, {3})]:
        grammar.prolong(least, [EOS])
        assert {len(walk(grammar.copy(), rng)) for _ in range(20)} == lengths
