"""Qwen3.5's form of tool call: what its template writes is read back, and can be enforced."""

import json
import random

import pytest

from jaxserve.text.tool_forms import reply_grammar
from jaxserve.text.tools.qwen_xml import QwenXmlForm
from tests.chats import trl_template
from tests.text.test_guided_replies import compiled, takes
from tests.text.test_readers import cuttings

SCHEMA = {
    "type": "object",
    "properties": {
        "text": {"type": "string", "description": "Any"},
        "count": {"type": "integer", "minimum": 0},
        "flag": {"type": "boolean"},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "unit": {"$ref": "#/$defs/unit"},
        "units": {"type": "array", "items": {"$ref": "#/$defs/unit"}},
        "code": {"type": "string", "pattern": "^[0-9]+$"},
    },
    "required": ["text"],
    "$defs": {"unit": {"enum": ["°C", "1"]}},
}
FUNCTIONS = {"f": SCHEMA, "loose": {"type": "object"}}


def call(name="f", **texts):
    tagged = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())
    return f"<tool_call>\n<function={name}>\n{tagged}</function>\n</tool_call>"


def read(text, functions=FUNCTIONS):
    """The content and the calls, which must not depend on how the text is cut."""
    readings = []
    for chunks in cuttings(text, random.Random(0)):
        reader = QwenXmlForm(functions)
        found = [reader.feed(*chunk) for chunk in chunks]
        calls = [(c.name, json.loads(c.arguments)) for _, calls in found for c in calls]
        readings.append(("".join(content for content, _ in found), calls))
    assert all(reading == readings[0] for reading in readings), text
    return readings[0]


@pytest.mark.parametrize("template", ["qwen3_5_think", "qwen3_6"])
def test_what_the_template_writes_is_read_back(marked, template):
    wanted = [
        ("f", dict(text='\n  if a < b: "é"\\n </tool_call>\n', count=3, flag=True, note=None)),
        ("f", dict(text="null", flag=False, note="7", unit="1", units=["°C"], code="007")),
        ("f", dict(text="", code="12")),
        ("loose", {}),
    ]
    calls = [{"function": {"name": name, "arguments": json.dumps(a)}} for name, a in wanted]
    messages = [
        {"role": "user", "content": "Go"},
        {"role": "assistant", "content": "Sure.", "tool_calls": calls},
    ]
    options = dict(chat_template=trl_template(template), add_generation_prompt=False)
    answer = marked.render_chat(messages, **options).partition("</think>\n\n")[2]
    assert read(answer.removesuffix("<|im_end|>\n")) == ("Sure.", wanted)


@pytest.mark.parametrize(
    "text, content, arguments",
    [
        (call(count="many", flag="1", other="2"), "", [dict(count="many", flag="1", other="2")]),
        (call(count="NaN", units="{1}"), "", [dict(count="NaN", units="{1}")]),
        (call(count="null", units="['1']"), "", [dict(count=None, units=["1"])]),
        (call(text="a", count=1).replace("\n", ""), "", [dict(text="a", count=1)]),
        (call(text="a", count=1).replace("</parameter>\n", ""), "", [dict(text="a", count=1)]),
        (call(count=1)[:-5], "", [dict(count=1)]),
        (f"I use <tool_call>. {call()} Done", "I use <tool_call>.Done", [{}]),
        (call(text="cut")[:-30], ..., []),
        ("<tool_call>\n<function=f>\nstray\n</function>\n</tool_call>", ..., []),
        ('<tool_call>{"name": "f", "arguments": {}}</tool_call>', ..., []),
    ],
)
def test_sloppy_and_broken_calls(text, content, arguments):
    assert read(text) == (text if content is ... else content, [("f", a) for a in arguments])


def test_any_text_reads_the_same_however_it_is_cut():
    fragments = [call(count=1), "<tool_call>", "</tool_call>", "<function=f>", "</function>"]
    fragments += ["<tool_call><function=f>", "<parameter=count>", "</parameter>", "\n", " ", "1"]
    rng = random.Random(0)
    found = [read("".join(rng.choices(fragments, k=rng.randrange(8))))[1] for _ in range(300)]
    assert any(found) and not all(found)


@pytest.mark.parametrize("own", [3, {"$ref": "#/properties/a"}, {"type": [{}]}, {"anyOf": 1}])
def test_a_malformed_schema_loses_no_call(own):
    assert read(call(a="b"), {"f": {"properties": {"a": own}}}) == ("", [("f", {"a": "b"})])


def test_strict_arguments_are_enforced(marked):
    grammar = compiled(marked, grammar=reply_grammar(QwenXmlForm, FUNCTIONS, True, None, marked))
    full = call(text='a\n<b> "c"', count=2, flag="true", note="null", unit="°C", units='["1"]')
    for text, is_taken in [
        (f"Sure.\n\n{full}\n{call('loose', any='thing')}", True),
        (call(text="", code='"12"'), True),
        (call(count=2), False),
        (call(text="a", count=-1), False),
        (call(text="a", unit="K"), False),
        (call(text="a", units='["K"]'), False),
        (call(text="a", code='"x"'), False),
        (call(text="a", other=1), False),
        (call(text="a\n<parameter=count>\nx"), False),
    ]:
        assert takes(grammar.copy(), marked.encode(text)) == is_taken, text
    assert read(call(text="", code='"12"')) == ("", [("f", dict(text="", code="12"))])


@pytest.mark.parametrize(
    "schema, named",
    [({"anyOf": [SCHEMA]}, "anyOf"), ({"required": ["a>"]}, "a>"), ({"required": 1}, "required")],
)
def test_what_cannot_be_enforced_is_refused(marked, schema, named):
    with pytest.raises(ValueError, match=named):
        reply_grammar(QwenXmlForm, {"f": schema}, True, None, marked)
