"""The messages between the scheduler and the device. They hold no request and no sequence."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from jaxserve.core.adapters import Adapter
from jaxserve.core.prompt import ImageSpan
from jaxserve.sampling_params import SamplingParams

# In place of a token, or a beam's parent, that the step in flight is still choosing.
# The drafts that follow such a token are UNSEEN - 1, UNSEEN - 2 and so on.
UNSEEN = -1

NO_TOKEN_LEFT = "the request's constraints left no token to sample"
NOT_FINITE = "the logits were NaN or infinite; check the weights, or use a wider dtype"


class Chunks(NamedTuple):
    """Runs of adjacent tokens, one for each sequence in the step. Every field is [chunks].

    One that is UNSEEN lies further on by as many drafts as the step in flight accepts.
    """

    slots: np.ndarray
    starts: np.ndarray  # the position of the first token
    stops: np.ndarray  # one past the position of the last
    stored: np.ndarray  # positions before this are in the pages already, and must not be written


class Admission(NamedTuple):
    """What the device keeps for a sequence, written once when it takes its slot."""

    slot: int
    params: SamplingParams
    random_key: tuple[int, int]
    prompt_length: int
    is_beam: bool
    pages: np.ndarray
    family: int  # equal for those that may draft from each other's text
    adapter: Adapter | None
    adapter_number: int  # its place on the device, or 0


class Inheritance(NamedTuple):
    """A beam takes over the first `length` cached tokens of its parent."""

    slot: int
    parent: int  # a slot, or UNSEEN
    length: int


class Scoring(NamedTuple):
    """Prompt tokens to score, each from the hidden state one position before it."""

    chunk: int
    offset: int  # in the chunk, of the hidden state that scores the first of them
    tokens: np.ndarray
    top: int
    temperature: float


class ImageRun(NamedTuple):
    """The tokens of one image that lie in one chunk."""

    chunk: int
    offset: int  # in the chunk
    image: ImageSpan
    start: int  # in the image
    length: int


@dataclass(slots=True)
class Plan:
    """One forward pass, and what must be on the device before it."""

    chunks: Chunks
    tokens: np.ndarray  # of all chunks, end to end
    page_table: np.ndarray  # [chunks, pages of the longest], padded with page 0
    # The chunks that are followed by a new token. Then, for each draft in order, its chunk.
    draws: np.ndarray
    drafts: np.ndarray  # [chunks]: how many of each one's tokens are drafts, after one that is not
    admissions: list[Admission]
    inheritances: list[Inheritance]
    copies: dict[int, int]  # from target page to source page
    state_copies: dict[int, int]  # likewise, for rows of recurrent state
    frame_copies: dict[int, int]  # and for frames
    frames: np.ndarray | None  # by page, as in `WindowedPagePool`; good until the next is planned
    scorings: list[Scoring]
    images: list[ImageRun]
    # These go by chunk, and list only the exceptions.
    positions: dict[int, np.ndarray]  # [axes, tokens], of prompt tokens under M-RoPE
    shifts: dict[int, int]  # what images add to the rotary positions of the tokens after them
    shareable: dict[int, int]  # a beam's leading pages that attention may read once for several


class Ranking(NamedTuple):
    """A beam search whose beams all have their candidates."""

    slots: list[int]
    logprobs: list[float]  # of each beam so far
    stop_ids: list[int]  # tokens with which a beam cannot go on


@dataclass(slots=True)
class Sampling:
    """What a step's draws need that depends on the tokens of the step before."""

    mask_slots: list[int]
    masks: np.ndarray  # [slots, words]: token i is allowed if bit i % 32 of word i // 32 is set
    rankings: list[Ranking]
    processors: dict[int, Callable[[np.ndarray], np.ndarray]]  # by draw, from logits to logits
    cuts: list[int]  # draws after which no draft may be accepted


@dataclass(slots=True)
class Result:
    """The outcome of a step."""

    # By draw. It is negative if the draw failed, or came after a wrong draft.
    tokens: list[int] = field(default_factory=list)
    drafts: list[list[int]] | None = None  # by draw: a guess at the tokens after it
    errors: dict[int, str] = field(default_factory=dict)  # by draw
    logprobs: bytes = b""  # a logprob table, with a row for each draw
    logprob_stride: int = 0  # bytes in such a row
    survivors: list[bytes] | None = None  # by draw: the int32 ids that its filters kept
    # From a draw and a range of positions, to the experts [tokens, layers, top_k] that its sequence
    # used there. It holds until the next step's result is read.
    routed: Callable[[int, int, int], np.ndarray] | None = None
    # [beams, candidates, 3] of (beam, token, logprob bits). The rows of a search, read in order,
    # are all of its continuations, best first.
    rankings: np.ndarray | None = None
    scores: np.ndarray | None = None  # [scored positions, width], a logprob table
