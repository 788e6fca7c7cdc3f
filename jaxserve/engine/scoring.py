"""Scoring continuations: they are prompts with prompt logprobs, of which only the tail is kept."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxserve.engine.intake import Intake
from jaxserve.errors import EngineError
from jaxserve.inputs import PromptType
from jaxserve.outputs import ContinuationScore, RequestOutput
from jaxserve.text.codec import Codec

Tokens = str | Sequence[int]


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
