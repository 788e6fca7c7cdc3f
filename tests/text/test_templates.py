"""Conversations under real chat templates, against transformers."""

import copy
import random

import pytest

from jaxserve.text.codec import Codec
from jaxserve.text.reasoning import THINK, Phase, find_markers, phase_after
from jaxserve.text.tool_forms import FORMS, find_form
from tests.chats import ABILITIES, ADD, random_chat, save_chat_tokenizer, trl_template

ASK = {"role": "user", "content": "Hi"}
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "add", "arguments": "{}"}}


@pytest.mark.parametrize("name", ABILITIES)
def test_prompt_ids_equal_those_of_transformers(marked, name):
    template = trl_template(name)
    rng = random.Random(name)
    for _ in range(20):
        (sent, options), (meant, theirs) = random_chat(rng, name, "data:image/png;base64,")
        untouched = copy.deepcopy(sent)
        text = marked.render_chat(sent, chat_template=template, **options)
        expected = marked.tokenizer.apply_chat_template(meant, chat_template=template, **theirs)
        assert text == marked.decode(expected["input_ids"], skip_special_tokens=False)
        assert marked.encode(text, add_special_tokens=False) == expected["input_ids"]
        assert sent == untouched


@pytest.mark.parametrize("name", [*ABILITIES, "mistral_v3"])
def test_every_template_shows_tools_calls_and_results(marked, name):
    result = {"role": "tool", "tool_call_id": CALL["id"], "content": "Result"}
    messages = [ASK, {"role": "assistant", "content": None, "tool_calls": [CALL]}, result]
    text = marked.render_chat(messages, tools=[ADD], chat_template=trl_template(name))
    assert "Adds" in text and "Result" in text and "None" not in text
    assert text.count("add") >= 2


def test_a_developer_stays_one_where_the_template_knows_the_role(marked):
    template = (
        "{% for m in messages %}{{ 'D' if m.role == 'developer' else 'X' }}{{ m.content }}"
        "{% endfor %}"
    )
    messages = [{"role": "developer", "content": "a"}, ASK]
    assert marked.render_chat(messages, chat_template=template) == "DaXHi"


def test_a_role_that_the_template_would_drop_is_refused(marked):
    messages = [ASK, {"role": "critic", "content": "No"}]
    with pytest.raises(ValueError, match=r"messages\[1\].role.*critic"):
        marked.render_chat(messages, chat_template=trl_template("qwen3"))
    assert "critic\nNo" in marked.render_chat(messages, chat_template=trl_template("smollm2"))


def test_the_words_in_a_templates_source_mislead_nothing(marked):
    template = "{# no tools, no string, for part in content #}" + trl_template("smollm2")
    messages = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    assert marked.render_chat(messages, tools=[ADD], chat_template=template) == marked.render_chat(
        [ASK], tools=[ADD], chat_template=trl_template("smollm2")
    )


@pytest.mark.parametrize("encoding, newline", [("utf-8-sig", "\n"), ("utf-8", "\r\n")])
def test_a_template_as_people_save_it_gives_the_same_prompt(marked, tmp_path, encoding, newline):
    source = trl_template("llama3_1")
    expected = marked.render_chat([ASK], tools=[ADD], chat_template=source)
    file = tmp_path / "chat_template.jinja"
    file.write_text(source, encoding, newline=newline)
    for given in (file, str(file), file.read_bytes().decode()):
        assert marked.render_chat([ASK], tools=[ADD], chat_template=given) == expected
    assert Codec.load(save_chat_tokenizer(tmp_path)).render_chat([ASK], tools=[ADD]) == expected


def test_what_is_no_template_is_refused(marked, tmp_path):
    (tmp_path / "empty.jinja").write_text("")
    (tmp_path / "wide.jinja").write_text("{{ 1 }}", "utf-16")
    for name in ("empty.jinja", "wide.jinja", "absent.jinja"):
        with pytest.raises(ValueError, match=f"chat_template.*{name}"):
            marked.render_chat([ASK], chat_template=tmp_path / name)
    for source in ("", "{% if false %}{% endif %}"):
        with pytest.raises(ValueError, match="template"):
            marked.render_chat([ASK], chat_template=source)


@pytest.mark.parametrize(
    "name, parser",
    [
        ("qwen2_5", "hermes"),
        ("qwen3", "hermes"),
        ("qwen3_5_think", "qwen3_coder"),
        ("qwen3_coder", "qwen3_xml"),
        ("smollm2", "hermes"),
        ("deepseek_r1_distill", "hermes"),
        ("llama3_1", "llama3_json"),
        ("llama3_2", "llama3_json"),
        ("mistral_medium_3_5", "mistral"),
    ],
)
def test_the_form_of_calls_comes_from_the_template(marked, name, parser):
    template = marked.template(trl_template(name))
    assert find_form("auto", template) is FORMS[parser]
    assert template.takes_parallel_calls == (parser != "llama3_json")


def test_an_unknown_form_of_calls_is_refused_unless_one_is_named(marked):
    template = marked.template(trl_template("glm4moe"))
    with pytest.raises(ValueError, match="--tool-call-parser"):
        find_form("auto", template)
    assert find_form("mistral", template) is FORMS["mistral"]


@pytest.mark.parametrize(
    "name, variables, phase",
    [
        ("qwen2_5", {}, None),
        ("qwen3", {}, Phase.BEFORE),
        ("qwen3", {"enable_thinking": False}, Phase.AFTER),
        ("qwen3_thinking_2507", {}, Phase.INSIDE),
        ("qwen3_5_think", {}, Phase.INSIDE),
        ("qwen3_5_think", {"enable_thinking": False}, Phase.AFTER),
        ("qwen3_5_nothink", {}, Phase.AFTER),
        ("deepseek_r1_distill", {}, Phase.INSIDE),
    ],
)
def test_the_template_tells_of_reasoning_and_the_user_does_not(unmarked, name, variables, phase):
    source = trl_template(name)
    assert find_markers("auto", unmarked, unmarked.template(source)) == (phase and THINK)
    messages = [{"role": "user", "content": "<think> is a tag"}]
    text = unmarked.render_chat(messages, chat_template=source, chat_template_kwargs=variables)
    assert phase_after(unmarked.encode(text), THINK, unmarked) is (phase or Phase.BEFORE)


def test_reasoning_can_be_continued(marked):
    ids = marked.encode("<|im_start|>assistant\n<think>\nFirst,")
    assert phase_after(ids, THINK, marked) is Phase.INSIDE
