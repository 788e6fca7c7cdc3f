"""Beam search. Beams are ordinary sequences that trade histories between steps.

Ranking and stopping follow transformers' `generate(num_beams=...)`.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from jaxserve.core.pages import Lease, PagePool
from jaxserve.core.request import Ending, Request, Text, ending
from jaxserve.sampling_params import BeamSearchParams

# A single step reports this many next tokens for each beam: twice the greatest width.
CANDIDATES = 128

Continuation = tuple[int, int, float]  # a beam, its next token, and the logprob of them both


@dataclass(slots=True)
class Hypothesis:
    parent: int
    output: list[int]
    logprob: float
    text: Text | None
    ending: Ending | None


class BeamSearch:
    def __init__(self, params: BeamSearchParams) -> None:
        self.params, self.width = params, params.beam_width
        self.best: list[Hypothesis] = []  # the finished ones, best first
        # All beams start alike, so only the first may have children at the first step.
        self.logprobs = [0.0] + [-np.inf] * (self.width - 1)
        self.reports: dict[int, np.ndarray] = {}
        self.length, self.is_over = 0, False

    def report(self, request: Request, pool: PagePool, beam: int, candidates: np.ndarray) -> None:
        """Takes a beam's best (logprob bits, token) pairs, and moves on once all have reported."""
        self.reports[beam] = candidates
        if len(self.reports) == self.width and (
            parents := self._step(request, self._rank(request))
        ):
            leases = _leases(request)
            pool.trade(leases, [leases[parent].pages for parent in parents])

    def follow(self, request: Request, pool: PagePool, rankings: np.ndarray) -> None:
        """Retraces the steps that a burst took on the device.

        `rankings` [width, steps, 2, 3] has (beam, token, logprob bits) of each step's best
        continuations, and then of its best ones that do not end.
        """
        beams, tokens, bits = rankings.transpose(3, 1, 2, 0).reshape(3, -1, 2 * self.width)
        leases = _leases(request)
        tables = [lease.pages for lease in leases]
        for step in zip(beams.tolist(), tokens.tolist(), bits.view("f4").tolist(), strict=True):
            if not (parents := self._step(request, dict.fromkeys(zip(*step, strict=True)))):
                return
            # A beam took its parent's full pages, and a copy of the open one in a page of its own.
            full = (request.prompt.length + self.length - 1) // pool.page_size
            tables = [tables[p][:full] + own[full:] for p, own in zip(parents, tables, strict=True)]
        pool.trade(leases, tables)

    def _rank(self, request: Request) -> Iterable[Continuation]:
        # Unless stop strings can end any number of candidates, these are sure to be enough.
        depth = None if request.params.stop else self.width + len(request.constraints.stop_ids)
        reports = np.array([self.reports.pop(beam)[:depth] for beam in range(self.width)])
        so_far = np.array(self.logprobs, np.float32)[:, None]
        logprobs = (so_far + reports[..., 0].view(np.float32)).ravel()
        order = np.argsort(-logprobs, kind="stable")
        return zip(
            (order // reports.shape[1]).tolist(),
            reports[..., 1].ravel()[order].tolist(),
            logprobs[order].tolist(),
            strict=True,
        )

    def _step(self, request: Request, ranked: Iterable[Continuation]) -> list[int]:
        """Moves every beam on by one token and returns their parents, unless the search ends."""
        self.length += 1
        survivors = self._select(request, ranked)
        if not survivors or self._cannot_improve(survivors[0], request.max_tokens):
            self.is_over = True
            return []
        # The width is constant: a spare beam shadows the best one, at a logprob of -inf.
        spare = self.width - len(survivors)
        self.logprobs = [survivor.logprob for survivor in survivors] + [-np.inf] * spare
        survivors += survivors[:1] * spare
        for beam, survivor in zip(request.sequences, survivors, strict=True):
            beam.output, beam.text = survivor.output, survivor.text
        return [survivor.parent for survivor in survivors]

    def _select(self, request: Request, ranked: Iterable[Continuation]) -> list[Hypothesis]:
        """Files the continuations that finish, and returns those that run on."""
        survivors: list[Hypothesis] = []
        for rank, (beam, token, logprob) in enumerate(ranked):
            if len(survivors) == self.width or logprob == -np.inf:
                break
            parent = request.sequences[beam]
            output = [*parent.output, token]
            text = parent.text.copy() if parent.text else None
            end = ending(request, token, self.length, text)
            if end is None:
                survivors.append(Hypothesis(beam, output, logprob, text, None))
            elif rank < self.width:
                self.best.append(Hypothesis(beam, output, logprob, text, end))
            elif self.length == request.max_tokens:
                break
        self.best.sort(key=lambda done: -self._score(done.logprob, len(done.output)))
        del self.best[self.width :]
        return survivors

    def _score(self, logprob: float, length: int) -> float:
        with np.errstate(all="ignore"):
            return float(logprob / np.float64(length) ** self.params.length_penalty)

    def _cannot_improve(self, leader: Hypothesis, max_tokens: int) -> bool:
        if len(self.best) < self.width:
            return False
        if self.params.early_stopping is True:
            return True
        hopeful = self.params.early_stopping == "never" and self.params.length_penalty > 0
        at_best = self._score(leader.logprob, max_tokens if hopeful else len(leader.output))
        return at_best <= self._score(self.best[-1].logprob, len(self.best[-1].output))


def _leases(request: Request) -> list[Lease]:
    return [beam.lease for beam in request.sequences if beam.lease]
