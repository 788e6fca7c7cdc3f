"""generation_config.json: a checkpoint's end tokens and sampling defaults."""

from pathlib import Path
from typing import Any

from jaxserve.models.families.fields import END_TOKENS
from jaxserve.settings_files import Fields, flag, integer, number, optional, positive, read_json

# The ranges are those of `SamplingParams`, so that a default cannot fail a request.
_SAMPLING: Fields = {
    "temperature": optional(number(0, 1e6)),
    "top_p": optional(positive(1)),
    "top_k": optional(integer(-1, 2**63)),
    "min_p": optional(number(0, 1)),
    "repetition_penalty": optional(number(1e-6, 1e6)),
    "max_new_tokens": optional(integer(0, 2**30)),
    "min_new_tokens": optional(integer(0, 2**30)),
}
_FIELDS: Fields = {**_SAMPLING, "do_sample": optional(flag), "eos_token_id": END_TOKENS}
_OUR_NAMES = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens"}


def read_generation_config(file: Path) -> dict[str, Any]:
    generation = read_json(file, _FIELDS)
    least = generation.get("min_new_tokens")
    most = generation.get("max_new_tokens")
    if least is not None and most is not None and least > most:
        raise ValueError(f"{file}: min_new_tokens={least} exceeds max_new_tokens={most}")
    return generation


def sampling_defaults(generation: dict[str, Any]) -> dict[str, Any]:
    """Under the names that `SamplingParams` uses."""
    defaults = {
        _OUR_NAMES.get(name, name): generation[name]
        for name in _SAMPLING
        if generation.get(name) is not None
    }
    if generation.get("do_sample") is False:
        defaults["temperature"] = 0.0
    return defaults
