import subprocess
import sys

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from jaxserve.text.codec import Codec
from tests.text.conftest import SMOL, save_tokenizer

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.mark.parametrize(
    "text", ["It is  1234.5", "a<|im_end|> b\n\n", "🦜 한국어", "long  7 " * 400]
)
def test_ids_and_text_equal_those_of_transformers(smol, text):
    ids = smol.encode(text)
    assert ids == smol.tokenizer.encode(text)
    for skip in (True, False):
        assert smol.decode(ids, skip) == smol.tokenizer.decode(ids, skip_special_tokens=skip)


def test_ids_beyond_the_tokenizer_have_no_text(smol):
    assert (smol.size, smol.eos_token_id) == (49152, 2)
    assert smol.decode([7042, 49152, 60000]) == " Paris"
    assert [smol.token_text(t) for t in (7042, 2, 49152)] == [" Paris", "<|im_end|>", ""]


def test_a_second_start_imports_neither_transformers_nor_torch(smol):
    script = (
        "import sys; from jaxserve.text.codec import Codec;"
        f"assert Codec.load({SMOL!r}).encode(' Paris') == [7042];"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_edited_files_and_a_damaged_cache_are_read_afresh(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    tokenizer = Tokenizer(models.WordLevel({"<s>": 0, "</s>": 1, "a": 2}, unk_token="a"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    assert Codec.load(save_tokenizer(tokenizer, tmp_path)).encode("a") == [2]
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    assert Codec.load(save_tokenizer(tokenizer, tmp_path)).encode("a") == [0, 2]
    saved = list((tmp_path / "cache").rglob("*.jsonl"))
    assert len(saved) == 2
    for path in saved:
        path.write_text(path.read_text()[:-20])
    codec = Codec.load(tmp_path)
    assert codec.encode("a") == [0, 2]
    assert codec.spellings("a") == [(2,)]


@pytest.mark.parametrize("has_python", [True, False])
def test_a_build_in_a_subprocess_spares_the_process_transformers_or_falls_back(
    tmp_path, monkeypatch, has_python
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    tokenizer = Tokenizer(models.WordLevel({"<s>": 0, "</s>": 1, "a": 2}, unk_token="a"))
    code = (
        "import sys; from jaxserve.text.codec import Codec; sys.executable = sys.argv[2]; "
        "print(Codec.load(sys.argv[1], in_subprocess=True).encode('a'), "
        "'transformers' in sys.modules)"
    )
    python = sys.executable if has_python else tmp_path / "missing"
    command = [sys.executable, "-c", code, save_tokenizer(tokenizer, tmp_path), python]
    assert subprocess.check_output(command, text=True).strip() == f"[2] {not has_python}"


def test_a_folder_without_a_tokenizer_is_refused(tmp_path):
    with pytest.raises(ValueError, match="skip_tokenizer_init"):
        Codec.load(tmp_path)


def test_a_lone_surrogate_is_refused(smol):
    with pytest.raises(ValueError, match="prompt"):
        smol.encode("a\ud800")


def test_bad_words_are_spelled_with_and_without_a_space(smol, words, pieces):
    assert smol.spellings("Jupiter") == smol.spellings(" Jupiter") == [(58, 13939), (14713,)]
    assert (1315, 2863) in smol.spellings("New York")
    assert smol.spellings("<|im_end|>") == [(2,)]
    assert smol.spellings(" ") == [(216,)]
    assert (198,) in smol.spellings("\n")
    assert words.spellings("t7 t9") == [(7, 9)]
    assert {pieces.token_text(t) for (t,) in pieces.spellings("hi")} == {" hi", "hi"}
    with pytest.raises(ValueError, match="bad_words"):
        words.spellings(" ")


def test_chat_is_rendered_as_transformers_renders_it(smol):
    text = smol.render_chat(QUESTION)
    assert text == smol.tokenizer.apply_chat_template(
        QUESTION, tokenize=False, add_generation_prompt=True
    )
    assert len(smol.encode(text, add_special_tokens=False)) == 37
    parts = [{"role": "user", "content": [{"type": "text", "text": QUESTION[0]["content"]}]}]
    assert smol.render_chat(parts) == text
    begun = [*QUESTION, {"role": "assistant", "content": "It is"}]
    options = dict(add_generation_prompt=False, continue_final_message=True)
    assert smol.render_chat(begun, **options) == text + "It is"


def test_a_template_sees_variables_tools_and_special_tokens(smol):
    options = dict(tools=[{"name": "f"}], chat_template_kwargs={"mood": "calm"})
    template = "{{ mood }} {{ tools | tojson }} {{ eos_token }}"
    text = smol.render_chat(QUESTION, chat_template=template, **options)
    assert text == 'calm [{"name": "f"}] <|im_end|>'


def test_tools_reach_the_model_whatever_its_template(smol):
    call = {"function": {"name": "add", "arguments": '{"a": 1}'}}
    messages = [*QUESTION, {"role": "assistant", "content": None, "tool_calls": [call]}]
    text = smol.render_chat(messages, tools=[{"name": "add"}])
    assert '<tools>\n{"name": "add"}\n</tools>' in text
    assert '<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call><|im_end|>' in text
    native = "{{ tools[0].name }} {{ messages[1].tool_calls[0].function.arguments.a }}"
    assert smol.render_chat(messages, tools=[{"name": "add"}], chat_template=native) == "add 1"
    assert call["function"]["arguments"] == '{"a": 1}'


def test_a_template_that_takes_only_parts_is_given_parts(smol):
    template = "{% for part in messages[0]['content'] %}{{ part['text'] }}{% endfor %}"
    assert smol.render_chat(QUESTION, chat_template=template) == QUESTION[0]["content"]


def test_a_vision_model_uses_its_processors_template():
    content = [{"type": "image_url", "image_url": {"url": "x"}}, {"type": "text", "text": "Hi"}]
    codec = Codec.load("HuggingFaceTB/SmolVLM-256M-Instruct")
    assert "User:<image>Hi" in codec.render_chat([{"role": "user", "content": content}])


@pytest.mark.parametrize(
    "messages, options, field",
    [
        ([], {}, "messages"),
        (["hello"], {}, r"messages\[0\]"),
        ([{"role": "user", "content": 3}], {}, "content"),
        ([{"role": "user", "content": [{"type": "audio"}]}], {}, r"content\[0\]"),
        ([{"role": "user", "content": [{"type": "image"}]}], {}, "only text"),
        (QUESTION, {"tools": "f"}, "tools"),
        ([{"role": "assistant", "tool_calls": [{}]}], {}, "tool_calls"),
        (QUESTION, {"continue_final_message": True}, "add_generation_prompt"),
        (QUESTION, {"chat_template_kwargs": {"chat_template": "x"}}, "chat_template_kwargs"),
        (QUESTION, {"chat_template": "{% if %}"}, "template"),
        (QUESTION, {"chat_template": "{{ messages.__class__.__name__ }}"}, "unsafe"),
    ],
)
def test_bad_chats_are_refused_by_name(smol, messages, options, field):
    with pytest.raises(ValueError, match=field):
        smol.render_chat(messages, **options)
