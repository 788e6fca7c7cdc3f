"""What the scheduler asks of the device for one step, and what comes back."""

from __future__ import annotations

from array import array
from dataclasses import dataclass, field

import numpy as np

from jaxserve.core.prompt import Prompt
from jaxserve.core.request import Sequence

NO_TOKEN_LEFT = "the request's constraints left no token to sample"
NOT_FINITE = "the logits were NaN or infinite; check the weights, or use a wider dtype"


@dataclass(slots=True)
class Chunk:
    """Positions `start` to `stop` of one sequence."""

    sequence: Sequence
    start: int
    stop: int
    stored: int  # positions before this are in the pages already, and must not be written
    pages: array[int]
    tokens: list[int]  # as `Sequence.tokens` gives them


@dataclass(slots=True)
class Scoring:
    """Prompt positions `start` to `stop`, each scored from the hidden state one before it."""

    chunk: int
    start: int
    stop: int
    top: int
    destinations: list[np.ndarray]


@dataclass(slots=True)
class Plan:
    budget: int  # tokens that may still be added
    chunks: list[Chunk] = field(default_factory=list)
    draws: list[int] = field(default_factory=list)  # the chunks that are followed by a new token
    scorings: list[Scoring] = field(default_factory=list)
    copies: dict[int, int] = field(default_factory=dict)  # from target page to source page
    steps: int = 1  # above 1 it is a burst: every chunk is one token, and draws this many
    lockstep: int = 0  # draws that the host must see before their sequences go on

    # The scheduler's notes while it plans.
    unwritten: set[Prompt] = field(default_factory=set)  # prompts whose pages this step fills
    promised: int = 0  # pages that running sequences need but have not taken yet
    preempted: bool = False


@dataclass(slots=True)
class Result:
    """The outcome of a plan. All but `scores` go by draw."""

    tokens: list[list[int]] = field(default_factory=list)  # one a step, up to any error
    errors: dict[int, str] = field(default_factory=dict)
    logprobs: np.ndarray | None = None  # [draws, steps, width], logprob tables
    candidates: np.ndarray | None = None  # [draws, candidates, 2], for beams
    rankings: np.ndarray | None = None  # [draws, steps, 2, 3], for beams in a burst
    scores: np.ndarray | None = None  # [scored positions, width], a logprob table
