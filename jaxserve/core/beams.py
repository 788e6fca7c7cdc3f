"""Beam search. Beams are ordinary sequences that trade histories between steps.

Ranking and stopping follow transformers' `generate(num_beams=...)`.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from jaxserve.core.pages import PagePool
from jaxserve.core.request import Ending, Request, Sequence, Text, ending
from jaxserve.sampling_params import BeamSearchParams

# The device reports this many next tokens for each beam: twice the greatest width.
CANDIDATES = 128


@dataclass(slots=True)
class Hypothesis:
    parent: Sequence
    output: list[int]
    logprob: float
    text: Text | None
    ending: Ending | None


class BeamSearch:
    def __init__(self, params: BeamSearchParams) -> None:
        self.params, self.width = params, params.beam_width
        self.best: list[Hypothesis] = []  # the finished ones, best first
        # All beams start alike, so only the first may have children at the first step.
        self._logprobs = np.full((self.width, 1), -np.inf, np.float32)
        self._logprobs[0] = 0
        self._reports: dict[int, np.ndarray] = {}

    def report(self, beam: int, candidates: np.ndarray) -> bool:
        """Takes a beam's best (logprob bits, token) pairs. True once every beam has reported."""
        self._reports[beam] = candidates
        return len(self._reports) == self.width

    def advance(self, request: Request, pool: PagePool) -> bool:
        """Moves every beam on by one token. False when the search is over."""
        survivors = self._select(request)
        if not survivors or self._cannot_improve(survivors[0], request.max_tokens):
            return False
        self._logprobs[:] = -np.inf
        self._logprobs[: len(survivors), 0] = [survivor.logprob for survivor in survivors]
        # The width is constant: a spare beam shadows the best one, at a logprob of -inf.
        survivors += survivors[:1] * (self.width - len(survivors))

        # A parent's first child inherits its lease, later ones fork it, and the rest are closed.
        unclaimed = {beam: beam.lease for beam in request.sequences}
        histories = []
        for parent in (survivor.parent for survivor in survivors):
            lease = unclaimed.pop(parent, None)
            if lease is None and parent.lease:
                lease = pool.fork(parent.lease, parent.lease.length)
            histories.append((lease, parent.computed, parent.listed))
        for lease in filter(None, unclaimed.values()):
            pool.close(lease)
        for beam, survivor, history in zip(request.sequences, survivors, histories, strict=True):
            beam.output, beam.text = survivor.output, survivor.text
            beam.lease, beam.computed, beam.listed = history
        return True

    def _select(self, request: Request) -> list[Hypothesis]:
        """Ranks all continuations, files those that finish, and returns those that run on."""
        # Unless stop strings can end any number of candidates, these are sure to be enough.
        depth = None if request.params.stop else self.width + len(request.constraints.stop_ids)
        reports = np.array([self._reports.pop(beam)[:depth] for beam in range(self.width)])
        logprobs = (self._logprobs + reports[..., 0].view(np.float32)).ravel()
        order = np.argsort(-logprobs, kind="stable")
        ranked = zip(
            (order // reports.shape[1]).tolist(),
            reports[..., 1].ravel()[order].tolist(),
            logprobs[order].tolist(),
            strict=True,
        )
        survivors: list[Hypothesis] = []
        for rank, (beam, token, logprob) in enumerate(ranked):
            if len(survivors) == self.width or logprob == -np.inf:
                break
            parent = request.sequences[beam]
            output = [*parent.output, token]
            text = parent.text.copy() if parent.text else None
            end = ending(request, token, len(output), text)
            if end is None:
                survivors.append(Hypothesis(parent, output, logprob, text, None))
            elif rank < self.width:
                self.best.append(Hypothesis(parent, output, logprob, text, end))
            elif len(output) == request.max_tokens:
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
