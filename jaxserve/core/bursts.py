"""Lengthens a plan of plain decoding into a burst of several steps.

A sequence that ends part way draws a few tokens for nothing, which the scheduler discards.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from jaxserve.core.pages import PagePool
from jaxserve.core.plan import Chunk, Plan
from jaxserve.core.request import Sequence


@dataclass(frozen=True)
class Bursts:
    steps: int
    max_length: int  # that no sequence may run past

    def suit(self, plan: Plan, running: Iterable[Sequence], pool: PagePool) -> bool:
        if self.steps == 1 or plan.scorings or plan.preempted or plan.promised:
            return False
        if len(plan.draws) < len(plan.chunks) or not all(seq.request.plain for seq in running):
            return False
        if not all(map(self._can_go_on, plan.chunks)) or not _has_whole_searches(plan):
            return False
        pages = sum(pool.pages_for(c.start + self.steps) - len(c.pages) for c in plan.chunks)
        left = (c.sequence.request.max_tokens - _generated(c) for c in plan.chunks)
        return pages <= pool.available and any(2 * tokens > self.steps for tokens in left)

    def lengthen(self, plan: Plan, pool: PagePool) -> None:
        plan.steps = self.steps
        for chunk in plan.chunks:
            seq = chunk.sequence
            assert seq.lease
            seq.computed += self.steps - 1
            if not seq.request.beams:
                seq.in_flight += self.steps - 1
            pool.extend(seq.lease, seq.computed)

    def _can_go_on(self, chunk: Chunk) -> bool:
        seq, generated = chunk.sequence, _generated(chunk)
        return (
            chunk.start + 1 == chunk.stop > chunk.stored
            and chunk.start + self.steps <= self.max_length
            and (generated > 0 or not seq.prompt.ends_in_image)
            and seq.request.constraints.is_steady(generated, self.steps)
        )


def _generated(chunk: Chunk) -> int:
    return chunk.stop - chunk.sequence.prompt.length


def _has_whole_searches(plan: Plan) -> bool:
    """The device can rank a search's beams only if it has them all."""
    if not plan.lockstep:
        return True
    rows = Counter(chunk.sequence.request for chunk in plan.chunks)
    return all(count == request.beams.width for request, count in rows.items() if request.beams)
