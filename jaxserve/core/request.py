"""A request, and the sequences that it owns. There is no other record of either."""

from __future__ import annotations

import hashlib
import struct
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol, Self

import numpy as np

from jaxserve.core.constraints import Constraints
from jaxserve.core.pages import Lease
from jaxserve.core.prefix_cache import page_key
from jaxserve.core.prompt import Prompt
from jaxserve.sampling_params import SamplingParams

if TYPE_CHECKING:
    from jaxserve.core.beams import BeamSearch


class Text(Protocol):
    """The incremental decoding of one sequence."""

    @property
    def text(self) -> str: ...
    def push(self, token: int, may_stop: bool = True) -> str | None: ...
    def extend(self, tokens: list[int]) -> None: ...
    def finish(self) -> object: ...
    def copy(self) -> Self: ...


class Grammar(Protocol):
    """How far one sequence has come through a structured output."""

    def mask(self) -> np.ndarray: ...
    def accept(self, token: int) -> object: ...


@dataclass(slots=True, eq=False)
class Request:
    id: str
    prompt: Prompt
    prompt_text: str | None
    params: SamplingParams  # the engine's own snapshot
    constraints: Constraints
    max_tokens: int  # what both the params and max_model_len allow
    sequences: list[Sequence] = field(default_factory=list)
    beams: BeamSearch | None = None
    plain: bool = False  # its sampling needs no stage that a burst lacks
    unfinished: int = 0
    cached_tokens: int | None = None  # None until it first runs
    weight_version: int = 0
    prompt_delivered: bool = False
    prompt_ids: list[int] | None = None  # made once, however many outputs carry it

    @property
    def finished(self) -> bool:
        return self.unfinished == 0

    def add_sequence(self, seed: int, text: Text | None, grammar: Grammar | None) -> None:
        index = len(self.sequences)
        # Hashed, so that neighbouring seeds share no stream.
        digest = hashlib.blake2b(f"{seed}/{index}".encode(), digest_size=8).digest()
        lockstep = bool(self.beams or grammar or self.params.logits_processors)
        self.sequences.append(
            Sequence(self, self.prompt, index, struct.unpack("2i", digest), lockstep, text, grammar)
        )
        self.unfinished += 1
        self.prompt.sequences += 1


@dataclass(slots=True, eq=False)
class Sequence:
    """One sample or beam. Prefill, decode and recompute are all `computed` chasing `length`."""

    request: Request
    prompt: Prompt
    index: int
    random_key: tuple[int, int]
    lockstep: bool  # the host must see each token before the next can be planned
    text: Text | None
    grammar: Grammar | None

    output: list[int] = field(default_factory=list)
    in_flight: int = 0  # tokens drawn on the device that the host has yet to see
    row: int = 0  # where the latest of those lies in its step's draws
    logprobs: bytearray = field(default_factory=bytearray)  # rows of a logprob table
    finish_reason: str | None = None
    stop_reason: int | str | None = None

    lease: Lease | None = None
    computed: int = 0
    listed: int = 0  # leading pages that need no more offering to the prefix cache
    output_keys: list[bytes] = field(default_factory=list)

    delivered: tuple[int, int, bool] = (0, 0, False)  # tokens, characters, and the finish reason

    @property
    def generated(self) -> int:
        return len(self.output) + self.in_flight

    @property
    def length(self) -> int:
        return self.prompt.length + len(self.output) + self.in_flight

    def tokens(self, start: int, stop: int) -> list[int]:
        """The tokens at these positions. One still in flight is given as `-1 - row`."""
        first, last = start - self.prompt.length, stop - self.prompt.length
        tokens = self.output[max(first, 0) : max(last, 0)]
        if first < 0:
            tokens = self.prompt.tokens[start:stop].tolist() + tokens
        if last > len(self.output):
            tokens.append(-1 - self.row)
        return tokens

    def page_key(self, page: int, page_size: int) -> bytes:
        """The prefix cache's name for one of its full pages."""
        prompt, own = self.prompt, self.output_keys
        if page < len(prompt.keys):
            return prompt.keys[page]
        while len(prompt.keys) + len(own) <= page:
            start = (len(prompt.keys) + len(own)) * page_size
            identity = np.array(self.tokens(start, start + page_size), np.int64)
            from_prompt = prompt.identities(start, start + page_size)
            identity[: len(from_prompt)] = from_prompt
            own.append(page_key((own or prompt.keys or [prompt.root_key()])[-1], identity))
        return own[page - len(prompt.keys)]


Ending = tuple[str, int | str | None]


def ending(request: Request, token: int, count: int, text: Text | None) -> Ending | None:
    """Why a sample or beam ends with `token` as its `count`th, if it does.

    With stop strings, this also feeds the token to `text`.
    """
    params = request.params
    if token in request.constraints.stop_ids:
        return "stop", (token if token in (params.stop_token_ids or ()) else None)
    if params.stop and text and (match := text.push(token, count >= params.min_tokens)):
        return "stop", match
    return ("length", None) if count >= request.max_tokens else None


def is_uneventful(request: Request, tokens: list[int], before: int) -> bool:
    """A quick way to know that `ending` has nothing to say of any of these tokens."""
    return (
        before + len(tokens) < request.max_tokens
        and not request.params.stop
        and request.constraints.stop_ids.isdisjoint(tokens)
    )
