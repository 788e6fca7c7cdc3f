"""Chooses the form of a model's tool calls, and builds the grammar that enforces it."""

from __future__ import annotations

import json
from typing import Any

from jaxserve.text.codec import Codec
from jaxserve.text.template import Template
from jaxserve.text.tools.calls import Form, Functions
from jaxserve.text.tools.hermes import HermesForm
from jaxserve.text.tools.llama import LlamaForm
from jaxserve.text.tools.mistral import MistralForm
from jaxserve.text.tools.qwen_xml import QwenXmlForm
from jaxserve.text.tools.schemas import json_rule

# By vLLM's names for its parsers.
FORMS: dict[str, type[Form]] = {
    "hermes": HermesForm,
    "mistral": MistralForm,
    "llama3_json": LlamaForm,
    "qwen3_coder": QwenXmlForm,
    "qwen3_xml": QwenXmlForm,
}


def find_form(parser: str, template: Template) -> type[Form]:
    """That of the named parser or, for "auto", the one in which the template writes a call."""
    if parser != "auto":
        return FORMS[parser]
    if template.example_call is None:
        return HermesForm
    for form in FORMS.values():
        if form.SIGN.search(template.example_call):
            return form
    raise ValueError(
        'tool_choice: "auto" cannot read tool calls in the form of this chat template; use '
        f'"required" or a named function, or set --tool-call-parser to one of {", ".join(FORMS)}'
    )


def reply_grammar(
    form: type[Form],
    functions: Functions,
    several: bool,
    answer_schema: dict[str, Any] | None,
    codec: Codec,
) -> str:
    """Lark for a reply whose calls are valid. One without calls is free, or fits the schema."""

    def marker(text: str) -> str:
        token = codec.pipeline.token_to_id(text)
        return f"<[{token}]>" if token in codec.special_ids else json.dumps(text)

    start = "start: free\n"
    if answer_schema is not None:
        start = f"start: calls | answer\nanswer: {json_rule(answer_schema)}\n"
    return start + form.grammar(functions, several, marker)
