"""From the body of a request to the engine's params."""

from __future__ import annotations

import dataclasses
from typing import Any

from jaxserve.sampling_params import (
    BeamSearchParams,
    RequestOutputKind,
    SamplingParams,
    StructuredOutputsParams,
)
from jaxserve.server.protocol import ChatBody, CompletionBody, GenerationBody
from jaxserve.validation import MAX_BEAM_WIDTH, MAX_TOKENS, check_structured_outputs

# What a checkpoint may recommend. They were tuned together, so they are taken all or not at all.
SAMPLING_FIELDS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_SAME_NAME = [
    f.name for f in dataclasses.fields(SamplingParams) if f.name in GenerationBody.model_fields
]
_FOR_BEAMS = {
    "n",
    "max_tokens",
    "stop",
    "ignore_eos",
    "bad_words",
    "include_stop_str_in_output",
    "temperature",  # the validator allows only 0
    "spaces_between_special_tokens",
    "seed",  # any seed gives the same beams
}
_OFF_AT_MINUS_ONE = ("top_k", "thinking_token_budget")
_NOT_FOR_BEAMS = "this does not apply with use_beam_search; leave it out"


def engine_params(
    body: CompletionBody | ChatBody,
    defaults: dict[str, Any],
    output: StructuredOutputsParams | None,
) -> SamplingParams | BeamSearchParams:
    if body.stream_options and not body.stream:
        raise ValueError("stream_options: these need stream=true")
    params = SamplingParams(**{name: getattr(body, name) for name in _SAME_NAME})
    params.structured_outputs = output
    if isinstance(body, ChatBody):
        _add_chat_options(body, params)
    else:
        _add_completion_options(body, params)
    if body.use_beam_search:
        return _beam_params(body, params)
    params.output_kind = RequestOutputKind.DELTA if body.stream else RequestOutputKind.FINAL_ONLY
    for name in ("length_penalty", "early_stopping"):
        if getattr(body, name) != GenerationBody.model_fields[name].default:
            raise ValueError(f"{name}: this needs use_beam_search=true")
    if body.model_fields_set.isdisjoint(SAMPLING_FIELDS):
        return dataclasses.replace(params, **defaults)
    return params


def _add_completion_options(body: CompletionBody, params: SamplingParams) -> None:
    if body.best_of not in (None, body.n):
        raise ValueError(f"best_of must equal n ({body.n}); got {body.best_of}")
    if body.echo and body.truncate_prompt_tokens is not None:
        raise ValueError("truncate_prompt_tokens: this does not work with echo; send one of them")
    params.logprobs = body.logprobs
    if body.echo and body.logprobs is not None:
        if body.prompt_logprobs not in (None, body.logprobs):
            raise ValueError("prompt_logprobs must equal logprobs when echo is on, or be left out")
        params.prompt_logprobs = body.logprobs


def _add_chat_options(body: ChatBody, params: SamplingParams) -> None:
    if body.max_completion_tokens is not None:
        if body.max_tokens not in (None, body.max_completion_tokens):
            raise ValueError("max_tokens: it differs from max_completion_tokens; send only one")
        params.max_tokens = body.max_completion_tokens
    if body.logprobs:
        params.logprobs = body.top_logprobs or 0
    elif body.top_logprobs:
        raise ValueError("top_logprobs: this needs logprobs=true")


def structured_outputs(body: GenerationBody) -> StructuredOutputsParams | None:
    """The form that the request gives for the answer, checked."""
    forms = {}
    if body.structured_outputs:
        fields = body.structured_outputs.model_dump(by_alias=True)
        forms["structured_outputs"] = StructuredOutputsParams(**fields)
    form = body.response_format
    if form is not None:
        if (form.type == "json_schema") != (form.json_schema is not None):
            raise ValueError('response_format: json_schema and the type "json_schema" go together')
        if form.json_schema:
            forms["response_format"] = StructuredOutputsParams(json=form.json_schema.schema_)
        elif form.type == "json_object":
            forms["response_format"] = StructuredOutputsParams(json_object=True)
    if len(forms) > 1:
        raise ValueError(f"{' and '.join(forms)} each fix the form of the reply; send only one")
    if forms and body.use_beam_search:
        raise ValueError(f"{next(iter(forms))}: {_NOT_FOR_BEAMS}")
    return check_structured_outputs(next(iter(forms.values()), None))


def _beam_params(body: GenerationBody, params: SamplingParams) -> BeamSearchParams:
    if params.structured_outputs:
        raise ValueError("tools: strict or forced calls do not work with use_beam_search")
    for name, default in vars(SamplingParams()).items():
        value = getattr(params, name)
        off = value in (default, [], {}) or (name in _OFF_AT_MINUS_ONE and value == -1)
        if not off and name not in _FOR_BEAMS:
            raise ValueError(f"{name}: {_NOT_FOR_BEAMS}")
    if not 1 <= body.n <= MAX_BEAM_WIDTH:
        raise ValueError(f"n must be from 1 to {MAX_BEAM_WIDTH} in beam search; got {body.n}")
    return BeamSearchParams(
        beam_width=body.n,
        max_tokens=MAX_TOKENS if params.max_tokens is None else params.max_tokens,
        length_penalty=body.length_penalty,
        ignore_eos=body.ignore_eos,
        early_stopping=body.early_stopping,
        stop=body.stop,
        bad_words=body.bad_words,
        include_stop_str_in_output=body.include_stop_str_in_output,
        temperature=body.temperature if "temperature" in body.model_fields_set else 0,
    )
