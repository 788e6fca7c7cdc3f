"""What a request asks for: mutable plain data, checked when it is submitted."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

# (the tokens generated so far, logits [vocab]) -> logits [vocab]
LogitsProcessor = Callable[[list[int], np.ndarray], np.ndarray]


class RequestOutputKind(enum.IntEnum):
    """What `LLMEngine.step` and `AsyncLLM.generate` give. As integers, params still fit JSON."""

    CUMULATIVE = 0  # all that there is so far
    DELTA = 1  # what has come since the last output
    FINAL_ONLY = 2  # one output, when the request has finished


@dataclass(kw_only=True)
class StructuredOutputsParams:
    """The form that the text must take. Set exactly one field."""

    json: dict[str, Any] | str | None = None  # a JSON schema
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None  # in Lark or GBNF


@dataclass(kw_only=True)
class SamplingParams:
    """How to draw tokens, when to stop, and what to report."""

    n: int = 1
    temperature: float = 1.0  # 0 is greedy
    top_p: float = 1.0
    top_k: int = 0  # 0 and -1 are off
    min_p: float = 0.0
    seed: int | None = None

    max_tokens: int | None = 16  # 0 only scores the prompt; None runs to max_model_len
    min_tokens: int = 0
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False

    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    logits_processors: list[LogitsProcessor] | None = None
    structured_outputs: StructuredOutputsParams | None = None
    thinking_token_budget: int | None = None  # most tokens of reasoning; -1 is any number

    logprobs: int | None = None  # 0 reports the sampled token only
    prompt_logprobs: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE


@dataclass
class BeamSearchParams:
    """Beam search, ranked and stopped as transformers does it."""

    beam_width: int
    max_tokens: int
    length_penalty: float = 1.0
    ignore_eos: bool = False
    early_stopping: bool | Literal["never"] = False
    stop: str | list[str] | None = None
    bad_words: list[str] | None = None
    include_stop_str_in_output: bool = False
    temperature: float = 0.0  # beam search does not sample, so nothing else is accepted
