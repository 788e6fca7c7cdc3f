"""Scoring continuations: they are prompts with prompt logprobs, of which only the tail is kept."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxserve.checks import is_number
from jaxserve.core.request import Request
from jaxserve.engine.engine import Engine
from jaxserve.engine.intake import Intake
from jaxserve.engine.loras import LoRARequests
from jaxserve.errors import EngineError
from jaxserve.inputs import PromptType
from jaxserve.outputs import ContinuationScore, RequestOutput
from jaxserve.runtime.geometry import Geometry
from jaxserve.sampling_params import SamplingParams
from jaxserve.text.codec import Codec
from jaxserve.validation import GREEDY_BELOW, MAX_TEMPERATURE

Tokens = str | Sequence[int]


def scoring_requests(
    engine: Engine,
    contexts: Sequence[Tokens],
    continuations: Sequence[Tokens],
    temperature: float,
    lora_request: LoRARequests,
) -> tuple[list[Request], list[int]]:
    """A request for each pair, and where its continuation starts."""
    temperature = _checked_temperature(temperature, engine.runner.geometry)
    prompts, starts = continuation_prompts(engine.intake, contexts, continuations)
    params = SamplingParams(max_tokens=0, prompt_logprobs=0, temperature=0, detokenize=False)
    requests = engine.prepare(prompts, [params] * len(prompts), lora_request=lora_request)
    if temperature != 1:
        for request in requests:
            assert request.prompt.scores
            request.prompt.scores.temperature = temperature
            # Cached pages keep their scores, so each temperature needs pages of its own.
            request.prompt.salt = f"\0scored at {temperature!r}"
    return requests, starts


def _checked_temperature(temperature: Any, geometry: Geometry) -> float:
    """A temperature of 0 becomes 1, at which the sampler reports a greedy row's logprobs too."""
    if not is_number(temperature) or not 0 <= float(temperature) <= MAX_TEMPERATURE:
        raise ValueError(f"temperature must be from 0 to {MAX_TEMPERATURE}, not {temperature!r}")
    temperature = float(temperature) if temperature >= GREEDY_BELOW else 1.0
    if temperature != 1 and not geometry.scores_with_temperature:
        raise ValueError(
            f"temperature={temperature} needs logprobs_mode='temperature_logprobs' or "
            "'processed_logprobs'; this engine's logprobs are raw, in sampling and in scoring"
        )
    return temperature


def continuation_prompts(
    intake: Intake, contexts: Sequence[Tokens], continuations: Sequence[Tokens]
) -> tuple[list[PromptType], list[int]]:
    """Each pair joined into a prompt, and where its continuation starts."""
    for field, values in (("contexts", contexts), ("continuations", continuations)):
        if isinstance(values, str) or not hasattr(values, "__len__"):
            raise ValueError(f"{field} must be a list, with one entry for each pair to score")
    if len(contexts) != len(continuations):
        raise ValueError(
            f"there are {len(contexts)} contexts but {len(continuations)} continuations; "
            "repeat a context for each of its continuations"
        )

    @functools.lru_cache(maxsize=64)
    def encode_context(text: str) -> list[int]:
        codec = intake.codec("scoring text")
        codec.check_length("contexts", text)
        return codec.encode_context(text)

    prompts: list[PromptType] = []
    starts = []
    for index, (context, continuation) in enumerate(zip(contexts, continuations, strict=True)):
        before: Any = context
        if isinstance(context, str):
            before = encode_context(context)
        before = intake.token_ids(f"contexts[{index}]", before)
        if not len(before):
            raise ValueError(f"contexts[{index}] is empty; a first token cannot be scored")
        after: Any = continuation
        if isinstance(continuation, str):
            after = _encode_after(intake.codec("scoring text"), context, continuation)
        after = intake.token_ids(f"continuations[{index}]", after)
        prompts.append({"prompt_token_ids": np.concatenate([before, after]).tolist()})
        starts.append(len(before))
    return prompts, starts


def _encode_after(codec: Codec, context: Tokens, continuation: str) -> list[int]:
    codec.check_length("continuations", continuation)
    if isinstance(context, str):
        return codec.encode_continuation(context, continuation)
    if all(int(token) in codec.special_ids for token in context):  # such as BOS alone
        return codec.encode(continuation, add_special_tokens=False)
    return codec.encode_mid_text(continuation)


def continuation_score(output: RequestOutput, start: int) -> ContinuationScore:
    if output.prompt_logprobs is None:
        raise EngineError(f"scoring failed: {output.outputs[0].stop_reason}")
    scores = output.prompt_logprobs[start:]
    is_greedy = bool((scores.ranks == 1).all())
    return ContinuationScore(output.prompt_token_ids[start:], scores.values.tolist(), is_greedy)
