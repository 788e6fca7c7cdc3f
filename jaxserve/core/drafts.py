"""Which sequences check drafts in a step, and how many. The device makes the drafts."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from jaxserve.core.pages import PagePool
from jaxserve.core.request import Sequence
from jaxserve.core.step import Step

ACCEPTANCE_WINDOW = 16  # tokens over which a sequence's acceptance is averaged
MIN_CHANCE = 0.1  # A draft less likely to be accepted is not checked, even in place of padding.
# Steps for which sequences keep their shares of drafts, since a change replans attention's tiles.
RESHARE_EVERY = 8


@dataclass
class Drafter:
    most: int  # drafts for one sequence
    max_rows: int  # sequences and drafts together, in one step
    # A step is taken to cost this much for reading the weights, and one more for each token.
    step_cost: int
    _decided_for: tuple[int, int] = 0, 0  # the draws and tokens of the step that set the shares
    _age: int = 0  # steps since then

    def add_drafts(self, step: Step, pool: PagePool, sizes: tuple[int, ...]) -> None:
        """Fills a step that is otherwise complete. Drafts displace no token and preempt nothing."""
        room = min(step.budget, self.max_rows - step.chunk_count)
        if room <= 0:
            return
        self._age += 1
        shape = len(step.drawing), step.token_count
        if shape != self._decided_for or self._age == RESHARE_EVERY:
            self._decided_for = shape
            self._age = 0
            self._share_out(step.drawing, step.token_count, room, sizes)

        for draw, seq in enumerate(step.drawing[:]):
            if not seq.draft_share or not step.is_decoding(draw):
                continue
            assert seq.lease
            # Even if all drafts are right, a token must be left for the step planned meanwhile.
            generated = len(seq.output) + seq.in_flight + seq.drafts_in_flight
            count = min(seq.draft_share, room, seq.request.max_tokens - generated - 1)
            length = seq.computed + seq.drafts_in_flight + count
            if count <= 0 or (step.promised and pool.pages_for(length) > len(seq.lease.pages)):
                continue
            if pool.extend(seq.lease, length):
                step.add_drafts(draw, count)
                room -= count

    def _share_out(
        self, sequences: list[Sequence], tokens: int, room: int, sizes: tuple[int, ...]
    ) -> None:
        """Takes the likeliest drafts, up to the size of step that yields most for its cost."""
        rates = np.array([seq.acceptance if _can_draft(seq) else 0 for seq in sequences], float)
        chances = (rates[:, None] ** np.arange(1, self.most + 1)).ravel()
        order = np.argsort(-chances, kind="stable")
        worthwhile = min(room, int(np.count_nonzero(chances >= MIN_CHANCE)))
        gains = np.concatenate([[0], chances[order].cumsum()])
        options = {size: min(size - tokens, worthwhile) for size in sizes if size >= tokens}
        best = max(options, key=lambda n: (tokens + gains[options[n]]) / (self.step_cost + n))
        shares = np.bincount(order[: options[best]] // self.most, minlength=len(sequences))
        for seq, share in zip(sequences, shares.tolist(), strict=True):
            seq.draft_share = share


def _can_draft(seq: Sequence) -> bool:
    """Beams, grammars and logits processors need the host between any two tokens."""
    return not (seq.request.beams or seq.grammar or seq.request.params.logits_processors)


def note_drafts(seq: Sequence, token: int, drafts: list[int]) -> None:
    """Scores the last guess against the new token, checked or not, and keeps the next drafts."""
    if seq.drafts:
        seq.acceptance += ((token == seq.drafts[0]) - seq.acceptance) / ACCEPTANCE_WINDOW
    seq.drafts = drafts


def drafts_under_one_mask(seq: Sequence, count: int) -> int:
    """How many of its first `count` drafts leave the same tokens banned as its output does."""
    output = seq.output[:]
    for index, draft in enumerate(seq.drafts[:count]):
        output.append(draft)
        if seq.request.constraints.banned_after(output) != seq.banned:
            return index
    return count
