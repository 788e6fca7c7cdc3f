"""Scoring continuations: they are prompts with prompt logprobs, of which only the tail is kept."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from jaxserve.engine.intake import Intake
from jaxserve.errors import EngineError
from jaxserve.inputs import PromptType
from jaxserve.outputs import ContinuationScore, RequestOutput

Tokens = str | Sequence[int]


def continuation_prompts(
    intake: Intake, contexts: Sequence[Tokens], continuations: Sequence[Tokens]
) -> tuple[list[PromptType], list[int]]:
    """Each pair joined into a prompt, and where its continuation starts.

    The two are tokenized apart, so no token straddles them: put a space at the start of the
    continuation, not at the end of the context.
    """
    for field, values in (("contexts", contexts), ("continuations", continuations)):
        if isinstance(values, str) or not hasattr(values, "__len__"):
            raise ValueError(f"{field} must be a list, with one entry for each pair to score")
    if len(contexts) != len(continuations):
        raise ValueError(
            f"there are {len(contexts)} contexts but {len(continuations)} continuations; "
            "repeat a context for each of its continuations"
        )

    @functools.lru_cache(maxsize=64)
    def encode(text: str, opens_prompt: bool) -> list[int]:
        return intake.codec("scoring text").encode(text, add_special_tokens=opens_prompt)

    def ids(field: str, value: Tokens, opens_prompt: bool) -> Sequence[int]:
        if not hasattr(value, "__len__"):
            raise ValueError(f"{field} must be text or a list of token ids, not {value!r}")
        return encode(value, opens_prompt) if isinstance(value, str) else value

    prompts: list[PromptType] = []
    starts = []
    for index, (context, continuation) in enumerate(zip(contexts, continuations, strict=True)):
        before = ids(f"contexts[{index}]", context, True)
        if not len(before):
            raise ValueError(f"contexts[{index}] is empty; a first token cannot be scored")
        after = ids(f"continuations[{index}]", continuation, False)
        prompts.append({"prompt_token_ids": [*before, *after]})
        starts.append(len(before))
    return prompts, starts


def continuation_score(output: RequestOutput, start: int) -> ContinuationScore:
    if output.prompt_logprobs is None:
        raise EngineError(f"scoring failed: {output.outputs[0].stop_reason}")
    scores = output.prompt_logprobs[start:]
    is_greedy = bool((scores.ranks == 1).all())
    return ContinuationScore(output.prompt_token_ids[start:], scores.values.tolist(), is_greedy)
