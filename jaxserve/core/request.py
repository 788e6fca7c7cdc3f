"""A request, and the sequences that it owns. There is no other record of either."""

from __future__ import annotations

import hashlib
import struct
from dataclasses import dataclass, field

import numpy as np

from jaxserve.core.beams import BeamSearch
from jaxserve.core.constraints import Constraints, Grammar
from jaxserve.core.pages import Lease
from jaxserve.core.plan import UNSEEN
from jaxserve.core.prefix_cache import page_key
from jaxserve.core.prompt import Prompt
from jaxserve.core.stopping import StopRule, Text
from jaxserve.logprobs import table_width
from jaxserve.lora.request import LoRARequest
from jaxserve.outputs import RequestMetrics
from jaxserve.sampling_params import SamplingParams


@dataclass(slots=True, eq=False)
class Batch:
    """The requests that came in one call. They keep their order among themselves."""

    unfinished: int = 0  # sequences


@dataclass(slots=True, eq=False)
class Request:
    id: str
    prompt: Prompt
    prompt_text: str | None
    params: SamplingParams  # the engine's own snapshot
    constraints: Constraints
    max_tokens: int  # what both the params and max_model_len allow
    stop_rule: StopRule = field(init=False)
    logprob_bytes: int = field(init=False)  # of each token's row of a logprob table
    sequences: list[Sequence] = field(default_factory=list)
    beams: BeamSearch | None = None
    batch: Batch = field(default_factory=Batch)
    lora_request: LoRARequest | None = None  # as given; its prompt has the adapter
    lists_survivors: bool = False  # whether its samples get a sampling mask
    has_let_pass: bool = False  # whether later requests went ahead while its adapter had no room
    unfinished: int = 0
    cached_tokens: int | None = None  # None until it first runs
    weight_version: int = 0
    metrics: RequestMetrics = field(default_factory=RequestMetrics)
    # For each step of a beam search, every beam's parent and its total logprob.
    beam_steps: list[tuple[list[int], list[float]]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.stop_rule = StopRule(self.params, self.constraints.stop_ids, self.max_tokens)
        top = self.params.logprobs
        self.logprob_bytes = 0 if top is None else 4 * table_width(top)

    @property
    def finished(self) -> bool:
        return self.unfinished == 0

    def add_sequence(self, seed: int, text: Text | None, grammar: Grammar | None) -> None:
        index = len(self.sequences)
        # Hashed, so that neighbouring seeds share no stream.
        digest = hashlib.blake2b(f"{seed}/{index}".encode(), digest_size=8).digest()
        random_key = struct.unpack("2i", digest)
        self.sequences.append(Sequence(self, self.prompt, index, random_key, text, grammar))
        self.unfinished += 1
        self.prompt.sequences += 1


@dataclass(slots=True, eq=False)
class Sequence:
    """One sample or beam. Prefill, decode and recompute are all `computed` chasing `length`."""

    request: Request
    prompt: Prompt
    index: int
    random_key: tuple[int, int]
    text: Text | None
    grammar: Grammar | None

    output: list[int] = field(default_factory=list)
    in_flight: int = 0  # tokens that are planned, and that the host has yet to see
    logprobs: bytearray = field(default_factory=bytearray)  # rows of a logprob table
    survivors: list[bytes] = field(default_factory=list)  # by token, as `Result` has them
    routed: list[np.ndarray] = field(default_factory=list)  # the experts that led to each token
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    versions: dict[int, int] = field(default_factory=dict)  # of the weights, from each token on

    lease: Lease | None = None
    computed: int = 0
    borrowed: int = 0  # leading tokens that were in its pages when it got them
    offered_pages: int = 0  # leading pages that need no more offering to the prefix cache
    is_stale: bool = False  # earlier weights wrote some of its pages, so nobody else may use them
    output_keys: list[bytes] = field(default_factory=list)

    slot: int | None = None
    state_source: int | None = None  # the row of recurrent state that its slot starts as a copy of
    is_constrained: bool = True  # whether the host has work to do before its next draw
    banned: tuple[int, ...] | None = None  # by its output, in the slot's mask; None if unwritten

    drafts: list[int] = field(default_factory=list)  # a guess at what follows `output`
    drafts_in_flight: int = 0  # `in_flight` and `computed` count none of them
    draft_share: int = 0  # how many a step should check
    acceptance: float = 0.3  # how often the first was right lately; it starts as a guess

    @property
    def length(self) -> int:
        return self.prompt.length + len(self.output) + self.in_flight

    def tokens(self, start: int, stop: int) -> list[int]:
        """The tokens at these positions. One still in flight is given as UNSEEN."""
        first = start - self.prompt.length
        last = stop - self.prompt.length
        tokens = self.prompt.tokens[start:stop].tolist() + self.output[max(first, 0) : max(last, 0)]
        if last > len(self.output):
            tokens.append(UNSEEN)
        return tokens

    def page_key(self, page: int, page_size: int) -> bytes:
        """The prefix cache's name for one of its full pages."""
        prompt = self.prompt
        if page < len(prompt.keys):
            return prompt.keys[page]
        own = self.output_keys
        while len(prompt.keys) + len(own) <= page:
            start = (len(prompt.keys) + len(own)) * page_size
            identity = np.array(self.tokens(start, start + page_size), np.int64)
            from_prompt = prompt.identities(start, start + page_size)
            identity[: len(from_prompt)] = from_prompt
            previous = (own or prompt.keys or [prompt.root_key()])[-1]
            own.append(page_key(previous, identity))
        return own[page - len(prompt.keys)]
