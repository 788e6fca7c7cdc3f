"""Beam search. Beams are ordinary sequences that trade histories between steps.

The device ranks the continuations, and goes on with the best that do not end. This reads the same
ranking a step later, to file the finished beams. Ranking and stopping follow transformers'
`generate(num_beams=...)`.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from jaxserve.core.stopping import Ending, StopRule, Text
from jaxserve.sampling_params import BeamSearchParams

# The most stop tokens that the device takes for one search.
MAX_STOP_IDS = 16


@dataclass(slots=True)
class Hypothesis:
    parent: int
    output: list[int]
    logprob: float
    text: Text | None
    ending: Ending | None


class BeamSearch:
    def __init__(self, params: BeamSearchParams) -> None:
        self.params = params
        self.width = params.beam_width
        self.best: list[Hypothesis] = []  # the finished ones, best first
        # All beams start alike, so only the first may have children at the first step.
        self.logprobs = [0.0] + [-np.inf] * (self.width - 1)
        self.parents: list[int] = []  # of each beam, at the latest step
        self.forget_device_state()

    def forget_device_state(self) -> None:
        """For when the beams lose their pages and slots."""
        self.drawn = 0  # beams whose candidates wait for the others'
        self.must_inherit = False  # whether the device has yet to act on the latest ranking
        self.common_pages = 0  # leading pages that all beams hold, and that no trade can change

    def advance(
        self,
        ranking: np.ndarray,  # [width, candidates, 3], as in `Result.rankings`
        histories: list[tuple[list[int], Text | None]],  # of each beam
        rule: StopRule,
    ) -> list[Hypothesis]:
        """Returns each beam's successor, or nothing if the search is over."""
        survivors = self._select(ranking, histories, rule)
        if not survivors or self._cannot_improve(survivors[0], rule.max_tokens):
            return []
        # The width is constant: a spare beam shadows the best one, at a logprob of -inf.
        spare = self.width - len(survivors)
        self.logprobs = [survivor.logprob for survivor in survivors] + [-np.inf] * spare
        survivors += survivors[:1] * spare
        self.parents = [survivor.parent for survivor in survivors]
        return survivors

    def _select(
        self, ranking: np.ndarray, histories: list[tuple[list[int], Text | None]], rule: StopRule
    ) -> list[Hypothesis]:
        """Files the continuations that finish, and returns those that run on."""
        survivors: list[Hypothesis] = []
        for rank, (beam, token, logprob) in enumerate(_continuations(ranking)):
            if len(survivors) == self.width or logprob == -np.inf:
                break
            output, text = histories[beam]
            output = [*output, token]
            text = text.copy() if text else None
            ending = rule.ending(token, len(output), text)
            if ending is None:
                survivors.append(Hypothesis(beam, output, logprob, text, None))
            elif rank < self.width:
                self.best.append(Hypothesis(beam, output, logprob, text, ending))
            elif len(output) == rule.max_tokens:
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
        may_grow = self.params.early_stopping == "never" and self.params.length_penalty > 0
        at_best = self._score(leader.logprob, max_tokens if may_grow else len(leader.output))
        worst = self.best[-1]
        return at_best <= self._score(worst.logprob, len(worst.output))


def device_can_choose(rule: StopRule) -> bool:
    """Whether the device knows all that ends a beam. If not, the beams wait for the host."""
    return not rule.has_strings and len(rule.stop_ids) <= MAX_STOP_IDS


def _continuations(ranking: np.ndarray) -> Iterator[tuple[int, int, float]]:
    """(beam, token, logprob), best first. They are converted in batches, since few are read."""
    flat = ranking.reshape(-1, 3)
    batch = 2 * len(ranking)
    for start in range(0, len(flat), batch):
        beams, tokens, bits = flat[start : start + batch].T
        yield from zip(beams.tolist(), tokens.tolist(), bits.view("f4").tolist(), strict=True)
