"""Decides what each step computes, and digests what it gave."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from jaxserve.core.bursts import Bursts
from jaxserve.core.pages import PagePool
from jaxserve.core.plan import NO_TOKEN_LEFT, Chunk, Plan, Result, Scoring
from jaxserve.core.prefix_cache import CachedPage
from jaxserve.core.request import Ending, Request, Sequence, ending, is_uneventful
from jaxserve.outputs import table_width


@dataclass
class Counts:
    preemptions: int = 0
    prompt_tokens_computed: int = 0
    prompt_tokens_cached: int = 0
    generated_tokens: int = 0
    steps: int = 0


class Scheduler:
    """First come, first served, under one token budget a step.

    The oldest sequence can take every page from younger ones, and nothing is accepted that would
    not fit an empty pool. So it always advances, and every request finishes.
    """

    def __init__(
        self,
        pool: PagePool,
        max_sequences: int,
        token_budget: int,
        prefix_caching: bool,
        bursts: Bursts,
    ) -> None:
        self.pool, self.max_sequences, self.bursts = pool, max_sequences, bursts
        self.token_budget, self.prefix_caching = token_budget, prefix_caching
        # Ordered sets, oldest first. The beams of one search stand together in one of them.
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.running: dict[Sequence, None] = {}
        self.counts = Counts()

    def add(self, request: Request) -> None:
        self.waiting.update(dict.fromkeys(request.sequences))

    def requests(self) -> list[Request]:
        return list(dict.fromkeys(seq.request for seq in (*self.running, *self.waiting)))

    def audit(self) -> None:
        self.pool.audit(seq.lease for seq in self.running if seq.lease)

    # Planning

    def plan(self) -> Plan:
        plan = Plan(self.token_budget)
        for seq in list(self.running):
            if plan.budget and seq in self.running:
                self._schedule(seq, plan)
        while self.waiting and plan.budget and not plan.preempted:
            unit = _unit(next(iter(self.waiting)))
            if not self._has_room(unit, plan):
                break
            for seq in unit:
                self.running[seq] = self.waiting.pop(seq)
            for seq in unit:
                if plan.budget and seq in self.running:
                    self._schedule(seq, plan)
        if self.bursts.suit(plan, self.running, self.pool):
            self.bursts.lengthen(plan, self.pool)
        plan.copies = self.pool.take_copies()
        self.counts.steps += bool(plan.chunks)
        return plan

    def _has_room(self, unit: list[Sequence], plan: Plan) -> bool:
        """Admission asks for all the pages of a prompt, lest it be preempted half way."""
        if len(self.running) + len(unit) > self.max_sequences:
            return False
        first = unit[0]
        needed = sum(map(self._pages_past_fork, unit))
        if not _has_leader(first):
            leased = sum(self.pool.is_leased(hit.page) for hit in self._cached_pages(first))
            needed += (first.prompt.length - 1) // self.pool.page_size - leased
        return needed + plan.promised <= self.pool.available

    def _pages_past_fork(self, seq: Sequence) -> int:
        return self.pool.pages_for(seq.length) - (seq.prompt.length - 1) // self.pool.page_size

    def _schedule(self, seq: Sequence, plan: Plan) -> None:
        """Adds as much of the sequence to the plan as is ready and fits."""
        if seq.in_flight and (seq.lockstep or seq.generated >= seq.request.max_tokens):
            return
        if seq.lease is None:
            self._start(seq, plan)
        lease, prompt = seq.lease, seq.prompt
        if lease is None:
            plan.promised += self._pages_past_fork(seq)
            return
        start, length, stored = seq.computed, seq.length, lease.length
        stop = min(length, start + plan.budget)
        if start < prompt.length - 1:
            plan.unwritten.add(prompt)
            if prompt.sequences > 1 and not seq.output:
                # Wait before the last token, so that the others fork and all draw in step.
                stop = min(stop, prompt.length - 1)
        if stop <= start:
            return
        while not self.pool.extend(lease, stop):
            plan.preempted = True
            self._preempt(_unit(next(reversed(self.running))))
            if seq.lease is None:
                return

        if start < prompt.length:
            self.counts.prompt_tokens_computed += min(stop, prompt.length) - start
            self._plan_scores(seq, min(stop + 1, prompt.length), plan)
        plan.chunks.append(Chunk(seq, start, stop, stored, lease.pages, seq.tokens(start, stop)))
        plan.budget -= stop - start
        seq.computed = stop
        if self.prefix_caching and stop >= (seq.listed + 1) * self.pool.page_size:
            self._list_pages(seq)
        if stop == length:
            seq.row = len(plan.draws)
            plan.draws.append(len(plan.chunks) - 1)
            plan.lockstep += seq.lockstep
            seq.in_flight += seq.request.beams is None

    def _start(self, seq: Sequence, plan: Plan) -> None:
        """Gives a sequence its lease, unless it must wait for another to compute their prompt."""
        prompt, leader, scores = seq.prompt, seq.prompt.leader, seq.prompt.scores
        if leader and leader.lease:
            # A page is copied before the step that asks for it, so it must be written by then.
            if leader.computed < prompt.length - 1 or prompt in plan.unwritten:
                return
            seq.lease = self.pool.fork(leader.lease, prompt.length - 1)
            seq.computed = prompt.length - 1
        else:
            hits = self._cached_pages(seq)
            seq.lease = self.pool.open(hit.page for hit in hits)
            seq.computed = seq.lease.length
            prompt.leader = seq
            plan.unwritten.add(prompt)
            if scores and scores.planned < prompt.length:
                for page, hit in enumerate(hits):
                    if scores.lacks(page) and hit.scores is not None:
                        scores.borrow(page, hit.scores)
                # Scoring a token takes the hidden state before it, which no page holds.
                seq.computed = min(seq.computed, scores.planned - 1)
        seq.listed = seq.lease.length // self.pool.page_size
        if seq.request.cached_tokens is None:
            seq.request.cached_tokens = seq.computed
            self.counts.prompt_tokens_cached += seq.computed

    def _plan_scores(self, seq: Sequence, stop: int, plan: Plan) -> None:
        scores = seq.prompt.scores
        if scores and (start := scores.planned) < stop:
            scoring = Scoring(len(plan.chunks), start, stop, scores.top, scores.plan(stop))
            plan.scorings.append(scoring)

    # The prefix cache

    def _cacheable(self, seq: Sequence) -> int:
        """The tokens that are known and here to stay. A beam's output is not."""
        return seq.prompt.length + (0 if seq.request.beams else len(seq.output))

    def _cached_pages(self, seq: Sequence) -> list[CachedPage]:
        """The longest run of cached pages that leaves the sequence a token to compute."""
        if not self.prefix_caching:
            return []
        size, scores, hits = self.pool.page_size, seq.prompt.scores, []
        seq.prompt.name_pages(size)
        if scores and scores.planned == seq.prompt.length:
            scores = None
        for page in range(min(self._cacheable(seq), seq.length - 1) // size):
            hit = self.pool.cache.get(seq.page_key(page, size))
            if hit is None or (scores and scores.lacks(page) and not scores.can_borrow(hit.scores)):
                break
            hits.append(hit)
        return hits

    def _list_pages(self, seq: Sequence) -> None:
        """Offers full pages to the cache as soon as they are planned.

        Each layer writes all its keys before it reads any, so a sequence admitted later in this
        same step can use them already.
        """
        assert seq.lease
        size, prompt = self.pool.page_size, seq.prompt
        for page in range(seq.listed, min(seq.computed, self._cacheable(seq)) // size):
            block = (
                prompt.scores.blocks[page] if prompt.scores and page < len(prompt.keys) else None
            )
            self.pool.cache.add(seq.page_key(page, size), seq.lease.pages[page], block)
            seq.listed = page + 1

    # Committing

    def commit(self, plan: Plan, result: Result) -> list[Request]:
        """Digests a step, and returns the requests that have news."""
        if result.scores is not None:
            # Also for requests that have ended: others may have borrowed their blocks.
            _scatter(result.scores, (v for scoring in plan.scorings for v in scoring.destinations))
        changed: dict[Request, None] = {}
        for row, index in enumerate(plan.draws):
            chunk = plan.chunks[index]
            seq, request = chunk.sequence, chunk.sequence.request
            if seq.finish_reason:
                continue
            if not request.beams:
                seq.in_flight -= plan.steps
                self._commit_tokens(seq, result, row)
            elif seq.lease and seq.lease.pages is chunk.pages:  # else it was preempted since
                self._commit_beam(seq, result, row)
            if row in result.errors and not seq.finish_reason:
                self.end(request, "error", result.errors[row])
            if not request.beams or request.finished:
                changed[request] = None
        return list(changed)

    def _commit_tokens(self, seq: Sequence, result: Result, row: int) -> None:
        request, tokens, output = seq.request, result.tokens[row], seq.output
        before = len(output)
        end: Ending | None = None
        if request.max_tokens == 0:
            end = ("length", None) if tokens else None
        elif is_uneventful(request, tokens, before):
            output += tokens
        else:
            for token in tokens:
                output.append(token)
                if end := ending(request, token, len(output), seq.text):
                    break
        kept = len(output) - before
        self.counts.generated_tokens += kept
        if (top := request.params.logprobs) is not None:
            assert result.logprobs is not None
            seq.logprobs += result.logprobs[row, :kept, : table_width(top)].tobytes()
        if end:
            self._finish(seq, *end)
        elif seq.grammar and kept:
            try:
                seq.grammar.accept(output[-1])
            except Exception as error:
                self.end(request, "error", f"structured_outputs failed: {error}")

    def _commit_beam(self, seq: Sequence, result: Result, row: int) -> None:
        request, search = seq.request, seq.request.beams
        assert search
        before = search.length
        if result.rankings is None:
            assert result.candidates is not None
            if row not in result.errors:
                search.report(request, self.pool, seq.index, result.candidates[row])
        elif seq.index == 0:
            rows = slice(row, row + search.width)
            steps = min(map(len, result.tokens[rows]))
            search.follow(request, self.pool, result.rankings[rows, :steps])
        self.counts.generated_tokens += search.width * (search.length - before)
        if search.is_over:
            self.end(request, *(("stop", None) if search.best else ("error", NO_TOKEN_LEFT)))

    # Leaving

    def end(self, request: Request, reason: str, detail: str | None = None) -> None:
        """Ends whatever is left of a request, wherever it stands. Doing so twice is harmless."""
        for seq in request.sequences:
            if seq.finish_reason is None:
                self._finish(seq, reason, detail)

    def reset(self, reason: str, detail: str | None = None) -> None:
        """Ends every request and takes a new pool, since an interrupt may have torn the old one."""
        for request in self.requests():
            for seq in request.sequences:
                seq.lease = None
            self.end(request, reason, detail)
        self.running.clear()
        self.waiting.clear()
        self.pool = PagePool(self.pool.total, self.pool.page_size)

    def forget_pages(self) -> None:
        """For when the contents of the pages are void. Running sequences will be recomputed."""
        self._preempt(list(self.running))
        self.pool.clear_cache()

    def _finish(self, seq: Sequence, reason: str, detail: int | str | None = None) -> None:
        seq.finish_reason, seq.stop_reason = reason, detail
        seq.request.unfinished -= 1
        self._release(seq)
        seq.prompt.sequences -= 1
        if not seq.prompt.sequences:
            seq.prompt.images = ()  # pixels are too large to wait for the garbage collector

    def _preempt(self, sequences: list[Sequence]) -> None:
        for seq in reversed(sequences):
            self.counts.preemptions += seq.lease is not None
            self._release(seq)
            self.waiting[seq] = None
            self.waiting.move_to_end(seq, last=False)

    def _release(self, seq: Sequence) -> None:
        """The one way out, for finishing, aborting, failing and preempting alike."""
        self.running.pop(seq, None)
        self.waiting.pop(seq, None)
        if seq.lease:
            self.pool.close(seq.lease)
        seq.lease, seq.computed = None, 0
        if seq.request.beams:
            seq.request.beams.reports.clear()
        if seq.prompt.leader is seq:
            # A sibling that holds the prompt takes over, so that later turns can still fork.
            others = self.running if seq.prompt.sequences > 1 else ()
            heirs = (other for other in others if other.prompt is seq.prompt and other.lease)
            seq.prompt.leader = next(heirs, None)


def _unit(seq: Sequence) -> list[Sequence]:
    """What is admitted and preempted together with this sequence."""
    return seq.request.sequences if seq.request.beams else [seq]


def _has_leader(seq: Sequence) -> bool:
    return seq.prompt.leader is not None and seq.prompt.leader.lease is not None


def _scatter(table: np.ndarray, destinations: Iterable[np.ndarray]) -> None:
    row = 0
    for destination in destinations:
        count, width = destination.shape
        destination[:] = table[row : row + count, :width]
        row += count
