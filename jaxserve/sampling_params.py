"""What a request asks for: mutable plain data, checked when it is submitted."""

from __future__ import annotations

import copy
import dataclasses
import enum
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, Self, TypeVar

import numpy as np

from jaxserve import vllm_options

T = TypeVar("T")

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


def _with_vllm_options(cls: type[T]) -> type[T]:
    """Has a dataclass drop vLLM's neutral options, and name all that it refuses at once."""
    initialize: Any = cls.__init__
    own = frozenset(cls.__annotations__)

    @functools.wraps(initialize)
    def checked(self: T, **options: Any) -> None:
        kept, refusals = vllm_options.sort_out(options, own, vllm_options.SAMPLING)
        if refusals:
            raise TypeError("\n".join(refusals))  # as for any unknown keyword argument
        initialize(self, **kept)

    cls.__init__ = checked  # type: ignore[method-assign,assignment]
    return cls


@_with_vllm_options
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

    truncate_prompt_tokens: int | None = None  # keeps the last so many; -1 is max_model_len
    spaces_between_special_tokens: bool = True  # vLLM's; text is as the tokenizer decodes it

    def clone(self) -> Self:
        """A copy that shares only the logits processors, which may hold a model."""
        shared = {id(processor): processor for processor in self.logits_processors or ()}
        return copy.deepcopy(self, shared)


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


def with_call_options(params: Any, options: dict[str, Any]) -> Any:
    """The params, or a list of them, with what vLLM's further arguments to a call ask for."""
    fields = vllm_options.call_options(options) if options else {}
    if not fields:
        return params
    if isinstance(params, list | tuple):
        return [with_call_options(each, options) for each in params]
    return dataclasses.replace(params, **fields) if isinstance(params, SamplingParams) else params
