"""TRL's sampling settings, as fields of `SamplingParams`."""

from __future__ import annotations

import dataclasses
from typing import Any

from jaxserve.sampling_params import SamplingParams

_FIELDS = {field.name for field in dataclasses.fields(SamplingParams)}
# Those that a user may add. TRL repeats each prompt itself, and needs the logprobs as it sets them.
# One seed for all would make a group's samples equal.
USER_FIELDS = _FIELDS - {"n", "logprobs", "seed"}


def trainer_sampling(settings: Any) -> dict[str, Any]:
    """From a trainer's config or its `VLLMGeneration`, which name them alike."""
    return dict(
        max_tokens=settings.max_completion_length,
        temperature=settings.temperature,
        top_p=settings.top_p,
        top_k=settings.top_k or 0,
        min_p=settings.min_p or 0.0,
        repetition_penalty=settings.repetition_penalty,
    )
