"""Real chat templates, a tokenizer with their markers, and random conversations."""

import copy
import importlib.util
import json
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from tests.tiny import SPECIAL_TOKENS

TEXTS = ["Hi", " a  b \n", "é 🦜 한", 'say "x"\\', "{{ 1 }}", "line\r\nbreak", ""]
NUMBER = {
    "required": ["a"],
    "type": "object",
    "properties": {"a": {"enum": [1, 2], "type": "integer", "description": "A", "default": None}},
    "additionalProperties": False,
}
# The keys are not in OpenAI's order, which the prompt must keep.
ADD = {"function": {"parameters": NUMBER, "description": "Adds", "name": "add"}, "type": "function"}

# What each template takes, by transformers' account. These are of the families that we load.
ABILITIES = {
    "qwen2": "",
    "qwen2_5": "tools parallel",
    "qwen3": "tools parallel",
    "qwen3_instruct_2507": "tools parallel",
    "qwen3_thinking_2507": "tools parallel",
    "qwen2_5_vl": "images",
    "qwen3_vl": "tools parallel images",
    "qwen3_5_think": "tools parallel images",
    "qwen3_6": "tools parallel images",
    "deepseek_r1_distill": "",
    "llama3": "",
    "llama3_1": "tools",
    "llama3_2": "tools",
    "mistral": "",
    "mistral_medium_3_5": "tools parallel",
    "smollm2": "",
    "smolvlm": "images parts",
    "idefics3": "images parts",
}


def trl_template(name):
    folder = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
    return (folder / f"{name}.jinja").read_text(encoding="utf-8")


def save_chat_tokenizer(folder, ordinary=("<think>", "</think>", "<tool_call>", "</tool_call>")):
    """One token a byte. As published, Qwen's markers are ordinary and Mistral's special."""
    special = [*SPECIAL_TOKENS, "[TOOL_CALLS]", "[ARGS]", "<|python_tag|>"]
    names = special + sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({name: token for token, name in enumerate(names)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    tokenizer.add_tokens([AddedToken(text, special=False, normalized=False) for text in ordinary])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = dict(
        tokenizer_class="PreTrainedTokenizerFast", bos_token="<|endoftext|>", eos_token="<|im_end|>"
    )
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def random_chat(rng, name, image_url=None):
    """A chat as a client sends it, and the same as transformers wants it: (messages, options)."""
    able = ABILITIES[name].split()
    sent = []
    meant = []

    def add(role, text, **fields):
        content = [{"type": "text", "text": text}] if "parts" in able else text
        meant.append({"role": role, "content": content, **fields})
        sent.append({"role": role, "content": text, **copy.deepcopy(fields)})
        if rng.random() < 0.3:
            sent[-1]["content"] = [{"type": "text", "text": text}]
            if "images" in able or name == "mistral_medium_3_5":
                meant[-1]["content"] = sent[-1]["content"].copy()

    def add_user():
        add("user", rng.choice(TEXTS[:-1] if name == "mistral_medium_3_5" else TEXTS))
        if "images" in able and image_url and rng.random() < 0.5:
            text = {"type": "text", "text": rng.choice(TEXTS)}
            picture = {"type": "image_url", "image_url": {"url": image_url, "detail": "low"}}
            sent[-1]["content"] = [picture, text]
            meant[-1]["content"] = [{"type": "image"}, text]

    def add_calls():
        ids = [f"abcdefgh{n}" for n in range(rng.choice([1, 2]) if "parallel" in able else 1)]
        function = {"name": "add", "arguments": {"a": rng.choice(TEXTS)}}
        calls = [{"id": id, "type": "function", "function": function} for id in ids]
        add("assistant", "", tool_calls=calls)
        meant[-1]["content"] = ""
        sent[-1]["content"] = rng.choice(["", None])
        for call in sent[-1]["tool_calls"]:
            call["function"] = {"name": "add", "arguments": json.dumps(function["arguments"])}
        for id in ids:
            add("tool", rng.choice(TEXTS), tool_call_id=id)

    if rng.random() < 0.6:
        add("system", rng.choice(TEXTS[:-1]))
        sent[-1]["role"] = rng.choice(["system", "developer"])
    uses_tools = "tools" in able and rng.random() < 0.7
    for _ in range(rng.randrange(3)):
        add_user()
        if uses_tools and rng.random() < 0.6:
            add_calls()
        add("assistant", rng.choice(TEXTS[:-1]))
        sent[-1] |= rng.choice([{}, {"tool_calls": []}, {"tool_calls": None, "refusal": None}])
        if rng.random() < 0.5:
            meant[-1]["reasoning_content"] = "Hmm."
            sent[-1][rng.choice(["reasoning", "reasoning_content"])] = "Hmm."
    add_user()
    if uses_tools and rng.random() < 0.4:
        add_calls()

    variables = rng.choice([{}, {"enable_thinking": False}, {"add_vision_id": True}])
    options = dict(add_generation_prompt=rng.random() < 0.8)
    tools = [ADD] if uses_tools else rng.choice([None, []])
    return (
        (sent, dict(options, tools=tools, chat_template_kwargs=variables)),
        (meant, dict(options, tools=tools or None, **variables)),
    )
