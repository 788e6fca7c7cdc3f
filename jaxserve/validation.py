"""The one gate for request options, from Python and from HTTP alike.

The device accepts whatever passes here, and JAX does not raise on a bad index or an overflow. So
every id is in range, and no combination of the numbers allowed leaves float32.
"""

from __future__ import annotations

import dataclasses
import functools
import json
import struct
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from jaxserve.checks import is_integer, is_number, refuse
from jaxserve.config import MAX_LOGIT_BIASES
from jaxserve.sampling_params import (
    BeamSearchParams,
    RequestOutputKind,
    SamplingParams,
    StructuredOutputsParams,
)

MAX_N = 4096
MAX_BEAM_WIDTH = 64
MAX_BAD_WORDS = 4096
MAX_STOP_TOKEN_IDS = 1024
MAX_STOP_STRINGS = 256
MAX_PHRASE_CHARS = 1024  # of one stop string or bad word
MAX_BAD_WORD_CHARS = 256 * 1024  # of all together
MAX_SALT_CHARS = 16 * 1024
MAX_MESSAGES = 16384
MAX_ROLES = 16  # in one conversation; a template is tried out on each
MAX_VALUES = 2**20  # in a conversation, with its tools and the template's variables
MAX_GRAMMAR_CHARS = 128 * 1024  # of a schema, a regex, or all the choices together
MAX_TOKENS = 2**30
MAX_BIAS = 1e12
MAX_TEMPERATURE = 1e6
GREEDY_BELOW = 1e-5

_NOT_LISTS = (str, bytes, bytearray, Mapping)
_DEFAULTS = {
    name: default
    for name, default in vars(SamplingParams()).items()
    if default is not None and name != "max_tokens"
}


def check_sampling(params: SamplingParams, vocab_size: int, max_logprobs: int) -> SamplingParams:
    """A normalised copy of `params` that shares nothing mutable with it.

    In the copy, `stop`, `stop_token_ids`, `bad_words` and `logits_processors` are lists and
    `logit_bias` is a dict. `top_k` is 0 when off, `temperature` is 0 when greedy, and `seed` is
    None or in [0, 2**64). A JSON schema has become a string.
    """
    _check_fields("sampling_params", params, SamplingParams)
    params = _with_defaults(params)
    temperature = _number("temperature", params.temperature, 0, MAX_TEMPERATURE)
    top_k = _integer("top_k", params.top_k, -1, 2**64)
    checked = SamplingParams(
        n=_integer("n", params.n, 1, MAX_N),
        temperature=temperature if temperature >= GREEDY_BELOW else 0.0,
        top_p=_top_p(params.top_p),
        top_k=top_k if 0 < top_k < vocab_size else 0,
        min_p=_number("min_p", params.min_p, 0, 1),
        seed=_seed(params.seed),
        max_tokens=_optional_count("max_tokens", params.max_tokens, MAX_TOKENS),
        min_tokens=_integer("min_tokens", params.min_tokens, 0, MAX_TOKENS),
        stop=_stop_strings(params.stop),
        stop_token_ids=_stop_token_ids(params.stop_token_ids, vocab_size),
        ignore_eos=_flag("ignore_eos", params.ignore_eos),
        presence_penalty=_number("presence_penalty", params.presence_penalty, -2, 2),
        frequency_penalty=_number("frequency_penalty", params.frequency_penalty, -2, 2),
        repetition_penalty=_number("repetition_penalty", params.repetition_penalty, 1e-6, 1e6),
        logit_bias=_logit_bias(params.logit_bias, vocab_size),
        allowed_token_ids=_allowed_token_ids(params.allowed_token_ids, vocab_size),
        bad_words=_bad_words(params.bad_words),
        logits_processors=_logits_processors(params.logits_processors),
        structured_outputs=check_structured_outputs(params.structured_outputs),
        thinking_token_budget=_thinking_budget(params.thinking_token_budget),
        logprobs=_optional_count("logprobs", params.logprobs, max_logprobs),
        prompt_logprobs=_optional_count("prompt_logprobs", params.prompt_logprobs, max_logprobs),
        detokenize=_flag("detokenize", params.detokenize),
        skip_special_tokens=_flag("skip_special_tokens", params.skip_special_tokens),
        include_stop_str_in_output=_flag(
            "include_stop_str_in_output", params.include_stop_str_in_output
        ),
        output_kind=_output_kind(params.output_kind),
        truncate_prompt_tokens=_truncation(params.truncate_prompt_tokens),
        spaces_between_special_tokens=_flag(
            "spaces_between_special_tokens", params.spaces_between_special_tokens
        ),
    )
    if checked.max_tokens is not None and checked.min_tokens > checked.max_tokens:
        refuse("min_tokens", checked.min_tokens, f"at most max_tokens ({checked.max_tokens})")
    if checked.stop and not checked.detokenize:
        raise ValueError("stop strings need detokenize=True; otherwise use stop_token_ids")
    if checked.structured_outputs and checked.ignore_eos:
        raise ValueError("structured_outputs ends with the EOS token, so ignore_eos must be False")
    return checked


def _with_defaults(params: SamplingParams) -> SamplingParams:
    """None stands for an option's default, except in `max_tokens`, where it lifts the limit."""
    unset = {name: value for name, value in _DEFAULTS.items() if getattr(params, name) is None}
    return dataclasses.replace(params, **unset) if unset else params


def check_beam(params: BeamSearchParams) -> BeamSearchParams:
    """A normalised copy of `params`, in which `stop` and `bad_words` are lists."""
    _check_fields("params", params, BeamSearchParams)
    if _number("temperature", params.temperature, 0, MAX_TEMPERATURE) != 0:
        refuse("temperature", params.temperature, "0 in beam search, which does not sample")
    never = isinstance(params.early_stopping, str) and params.early_stopping == "never"
    if not never and not isinstance(params.early_stopping, bool | np.bool_):
        refuse("early_stopping", params.early_stopping, 'True, False or "never"')
    return BeamSearchParams(
        beam_width=_integer("beam_width", params.beam_width, 1, MAX_BEAM_WIDTH),
        max_tokens=_integer("max_tokens", params.max_tokens, 1, MAX_TOKENS),
        length_penalty=_number("length_penalty", params.length_penalty, -20, 20),
        ignore_eos=_flag("ignore_eos", params.ignore_eos),
        early_stopping="never" if never else bool(params.early_stopping),
        stop=_stop_strings(params.stop),
        bad_words=_bad_words(params.bad_words),
        include_stop_str_in_output=_flag(
            "include_stop_str_in_output", params.include_stop_str_in_output
        ),
    )


def check_token_ids(field: str, ids: Any, vocab_size: int) -> np.ndarray:
    """`ids`, any flat sequence or array of integers that may be empty, as a fresh int32 array."""
    if isinstance(ids, np.ndarray) and ids.dtype != object:
        array = ids
        if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
            refuse(field, ids, "a one-dimensional array of integer token ids")
    else:
        array = _integer_array(field, ids)
    if array.size and (array.min() < 0 or array.max() >= vocab_size):
        outside = int(array[(array < 0) | (array >= vocab_size)][0])
        refuse(field, outside, f"made of token ids from 0 to {vocab_size - 1}")
    return array.astype(np.int32)


def _integer_array(field: str, given: Any) -> np.ndarray:
    ids = _on_host(given)
    if not _is_list(ids):
        refuse(field, given, "a list of token ids")
    if set(map(type, ids)) - {int}:
        ids = [_on_host(token) for token in ids]
        for token in ids:
            # NumPy would quietly turn True into 1 and 2.5 into 2. `is_integer` is slower.
            if isinstance(token, bool) or not isinstance(token, int):
                refuse(field, token, "made of integer token ids")
    try:
        # For a long list, struct is several times as fast as NumPy's own conversion.
        return np.frombuffer(struct.pack(f"{len(ids)}q", *ids), np.int64)
    except struct.error:
        return np.array(list(ids), object)


def _on_host(value: Any) -> Any:
    """An array or a scalar of any library, on any device, as Python's own values."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return np.asarray(value).tolist() if hasattr(value, "__array__") else value


def check_text(field: str, text: Any) -> str:
    """`text`, if it is a string that UTF-8 can hold. A JSON string may hold a lone surrogate."""
    if not isinstance(text, str):
        refuse(field, text, "a string")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        refuse(field, text[error.start], "valid Unicode, without lone surrogates")
    return str(text)


def check_salt(salt: Any) -> str:
    if salt is None:
        return ""
    if isinstance(salt, str):
        check_characters("cache_salt", len(salt), MAX_SALT_CHARS)
    return check_text("cache_salt", salt)


def check_characters(field: str, count: int, limit: int) -> None:
    if count > limit:
        raise ValueError(f"{field} may be {limit} characters long; got {count}")


def check_size(field: str, data: Any, max_characters: int) -> None:
    """Bounds nested lists and dicts: their values, and the characters of all their strings."""
    values = [data]
    characters = 0
    for value in values:
        if isinstance(value, str):
            characters += len(value)
        elif isinstance(value, dict | list | tuple):
            if len(values) + len(value) > MAX_VALUES:
                raise ValueError(f"{field} may hold at most {MAX_VALUES} values in all")
            values += value
            if isinstance(value, dict):
                values += value.values()
    check_characters(field, characters, max_characters)


def in_one_order(values: Iterable[Any]) -> list[Any]:
    """A list. A set is sorted, since its order differs between the processes of a rank group."""
    return sorted(values, key=repr) if isinstance(values, set | frozenset) else list(values)


@functools.cache
def _field_names(kind: type) -> frozenset[str]:
    return frozenset(field.name for field in dataclasses.fields(kind))


def _check_fields(field: str, params: Any, kind: type) -> None:
    if not isinstance(params, kind):
        refuse(field, params, f"a {kind.__name__}")
    unknown = vars(params).keys() - _field_names(kind)
    if unknown:
        raise ValueError(f"{kind.__name__} has no option {', '.join(sorted(unknown))}; remove it")


def _flag(field: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        refuse(field, value, "True or False")
    return bool(value)


def _integer(field: str, value: Any, low: int, high: int) -> int:
    if not (is_integer(value) and low <= int(value) <= high):
        refuse(field, value, f"an integer from {low} to {high}")
    return int(value)


def _optional_count(field: str, value: Any, high: int) -> int | None:
    return None if value is None else _integer(field, value, 0, high)


def _number(field: str, value: Any, low: float, high: float) -> float:
    number = value.item() if isinstance(value, np.generic) else value
    if not (is_number(value) and low <= number <= high):
        refuse(field, value, f"a number from {low:g} to {high:g}")
    return float(number)


def _list(field: str, values: Any, limit: int) -> list[Any]:
    if values is None:
        return []
    if not _is_list(values):
        refuse(field, values, "a list")
    check_count(field, len(values), limit)
    return in_one_order(values)


def _is_list(values: Any) -> bool:
    is_scalar = getattr(values, "ndim", None) == 0
    return isinstance(values, Collection) and not isinstance(values, _NOT_LISTS) and not is_scalar


def check_count(field: str, count: int, limit: int) -> None:
    if count > limit:
        raise ValueError(f"{field} may hold at most {limit} entries; got {count}")


def _top_p(value: Any) -> float:
    top_p = _number("top_p", value, 0, 1)
    if top_p == 0:
        refuse("top_p", value, "above 0 (for greedy decoding, set temperature to 0)")
    return max(top_p, 1e-30)  # anything smaller could round to 0 on the device and keep no token


def _output_kind(value: Any) -> RequestOutputKind:
    if not (is_integer(value) and 0 <= value < len(RequestOutputKind)):
        refuse("output_kind", value, "RequestOutputKind.CUMULATIVE, DELTA or FINAL_ONLY")
    return RequestOutputKind(int(value))


def _thinking_budget(value: Any) -> int | None:
    return None if value is None else _integer("thinking_token_budget", value, -1, MAX_TOKENS)


def _truncation(value: Any) -> int | None:
    count = None if value is None else _integer("truncate_prompt_tokens", value, -1, MAX_TOKENS)
    if count == 0:
        refuse("truncate_prompt_tokens", value, "at least 1, or -1 for max_model_len")
    return count


def _seed(value: Any) -> int | None:
    if value is None:
        return None
    seed = _integer("seed", value, -(2**63), 2**64 - 1)
    return None if seed == -1 else seed % 2**64  # vLLM reads -1 as "no seed"


def _phrases(field: str, values: Any, limit: int) -> list[str]:
    phrases = [check_text(field, value) for value in _list(field, values, limit)]
    for phrase in phrases:
        if not 0 < len(phrase) <= MAX_PHRASE_CHARS:
            refuse(field, phrase, f"made of strings of 1 to {MAX_PHRASE_CHARS} characters")
    return list(dict.fromkeys(phrases))


def _bad_words(values: Any) -> list[str]:
    words = _phrases("bad_words", values, MAX_BAD_WORDS)
    check_characters("bad_words", sum(map(len, words)), MAX_BAD_WORD_CHARS)
    return words


def _stop_strings(values: Any) -> list[str]:
    return _phrases("stop", [values] if isinstance(values, str) else values, MAX_STOP_STRINGS)


def _stop_token_ids(values: Any, vocab_size: int) -> list[int]:
    if values is None:
        return []
    ids = np.unique(check_token_ids("stop_token_ids", values, vocab_size))
    check_count("stop_token_ids", len(ids), MAX_STOP_TOKEN_IDS)
    return ids.tolist()


def _allowed_token_ids(values: Any, vocab_size: int) -> list[int] | None:
    if values is None:
        return None
    ids = np.unique(check_token_ids("allowed_token_ids", values, vocab_size))
    if not len(ids):
        refuse("allowed_token_ids", values, "at least one token id, or None to allow them all")
    return ids.tolist()


def _logit_bias(biases: Any, vocab_size: int) -> dict[int, float]:
    if biases is None:
        return {}
    if not isinstance(biases, Mapping):
        refuse("logit_bias", biases, "a dict from token id to bias")
    check_count("logit_bias", len(biases), MAX_LOGIT_BIASES)
    # The keys of a JSON object are strings.
    keys = [
        int(key) if isinstance(key, str) and len(key) < 20 and key.isdecimal() else key
        for key in biases
    ]
    ids = check_token_ids("logit_bias", keys, vocab_size).tolist()
    return {
        token: _number(f"logit_bias[{token}]", bias, -MAX_BIAS, MAX_BIAS)
        for token, bias in zip(ids, biases.values(), strict=True)
    }


def _logits_processors(values: Any) -> list[Any]:
    if isinstance(values, set | frozenset) and len(values) > 1:
        refuse("logits_processors", values, "a list, since they run in order")
    processors = _list("logits_processors", values, 64)
    for processor in processors:
        if not callable(processor):
            refuse("logits_processors", processor, "made of callables (token_ids, logits)")
    return processors


def check_structured_outputs(params: Any) -> StructuredOutputsParams | None:
    if params is None:
        return None
    _check_fields("structured_outputs", params, StructuredOutputsParams)
    given = [name for name, value in vars(params).items() if value is not None]
    if params.json_object is not None and not _flag("json_object", params.json_object):
        given.remove("json_object")
    if len(given) != 1:
        forms = "json, json_object, regex, choice and grammar"
        refuse("structured_outputs", given, f"exactly one of {forms}")
    field = f"structured_outputs.{given[0]}"
    match given[0]:
        case "json":
            source = _schema(field, params.json)
            checked = StructuredOutputsParams(json=source)
        case "regex":
            source = check_text(field, params.regex)
            checked = StructuredOutputsParams(regex=source)
        case "grammar":
            source = check_text(field, params.grammar)
            checked = StructuredOutputsParams(grammar=source)
        case "choice":
            choices = [check_text(field, c) for c in _list(field, params.choice, MAX_GRAMMAR_CHARS)]
            if not choices:
                refuse(field, params.choice, "at least one string")
            checked = StructuredOutputsParams(choice=choices)
            source = "".join(choices)
        case _:
            checked = StructuredOutputsParams(json_object=True)
            source = ""
    check_characters(field, len(source), MAX_GRAMMAR_CHARS)
    return checked


def _schema(field: str, schema: Any) -> str:
    # The bound is on the compact form, so this leaves room for a string's indentation.
    check_size(field, schema, 8 * MAX_GRAMMAR_CHARS)
    try:
        parsed = json.loads(schema) if isinstance(schema, str) else schema
        source = json.dumps(parsed, allow_nan=False, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"{field} must be a JSON schema: {error}") from None
    if not isinstance(parsed, dict):
        refuse(field, schema, "a JSON schema, as a dict or a string")
    return check_text(field, source)
