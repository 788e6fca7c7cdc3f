"""Decides what each step computes, and owns the way in and the way out of every sequence."""

from __future__ import annotations

import itertools
import time
from collections import Counter, OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass

from jaxserve.core.adapters import Adapter, AdapterPool
from jaxserve.core.beam_steps import inherit, rank_when_complete
from jaxserve.core.budget import step_budget
from jaxserve.core.drafts import Drafter
from jaxserve.core.pages import PagePool
from jaxserve.core.prefix_cache import CachedPage
from jaxserve.core.prompt import Prompt
from jaxserve.core.recurrence import Recurrence
from jaxserve.core.request import Batch, Request, Sequence
from jaxserve.core.reuse import cached_pages, offer_pages, open_on_cache
from jaxserve.core.slots import SlotPool
from jaxserve.core.step import Step
from jaxserve.core.windows import WindowedPagePool

LARGE_BATCH = 64  # With more unfinished sequences than this, a batch makes way for later ones.


@dataclass
class Counts:
    preemptions: int = 0
    prompt_tokens_computed: int = 0
    prompt_tokens_cached: int = 0
    generated_tokens: int = 0
    steps: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0


class Scheduler:
    """First come, first served, under one token budget a step. Only a large batch makes way.

    The oldest sequence can take every page from younger ones, and nothing is accepted that would
    not fit an empty pool. So it always advances, and every request finishes.
    """

    def __init__(
        self,
        pool: PagePool,
        max_sequences: int,
        step_sizes: tuple[int, ...],  # in tokens, ascending; the device pads a step to the next
        prefix_caching: bool,
        max_adapters: int = 0,
        drafter: Drafter | None = None,
        recurrence: Recurrence | None = None,
    ) -> None:
        self.pool = pool
        self.slots = SlotPool(max_sequences)
        self.adapters = AdapterPool(max_adapters)
        self.max_sequences = max_sequences
        self.step_sizes = step_sizes
        self.prefix_caching = prefix_caching
        self.drafter = drafter
        self.recurrence = recurrence
        # Ordered sets, oldest first. The beams of one search stand together in one of them.
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.running: dict[Sequence, None] = {}
        self.counts = Counts()
        self._requests: dict[Request, None] = {}
        self._large: dict[Batch, None] = {}

    def add(self, request: Request) -> None:
        request.metrics.arrival_time = time.time()
        request.metrics.queued_ts = time.monotonic()
        self._requests[request] = None
        self.waiting.update(dict.fromkeys(request.sequences))
        request.batch.unfinished += len(request.sequences)
        if request.batch.unfinished > LARGE_BATCH:
            self._large[request.batch] = None

    def requests(self) -> list[Request]:
        return list(self._requests)

    @property
    def request_count(self) -> int:
        return len(self._requests)

    def audit(self) -> None:
        self.pool.audit(seq.lease for seq in self.running if seq.lease)
        self.slots.audit(seq.slot for seq in self.running if seq.slot is not None)
        if self.recurrence:
            self.recurrence.audit(self.running)

    # Planning

    def plan(self) -> Step:
        if self.recurrence:
            self.recurrence.before_step()
        if self._large and self.waiting:
            self._make_way()
        step = Step(step_budget(self.step_sizes, self.running, self._waiting_tokens()))
        if isinstance(self.pool, WindowedPagePool):
            self._slide_windows(self.pool, step)
        self._schedule_all(list(self.running), step)
        while self.waiting and step.budget and not step.preempted:
            group = _scheduled_together(next(iter(self.waiting)))
            adapter = group[0].prompt.adapter
            if adapter and not self._has_room_for(adapter):
                if group[0].request.has_let_pass:
                    break
                self._let_pass(group[0].request)
                continue
            if not self._can_admit(group, step.promised):
                break
            if adapter:
                self.adapters.place(adapter, self._running_adapters())
            for seq in group:
                self.running[seq] = None
                del self.waiting[seq]
            self._schedule_all(group, step)
        # A search that was preempted half way through this step still writes the pages it freed.
        if self.drafter and step.drawing and not step.preempted:
            self.drafter.add_drafts(step, self.pool, self.step_sizes)
        step.copies = self.pool.take_copies()
        if isinstance(self.pool, WindowedPagePool):
            step.frames = self.pool.frames
            step.frame_copies = self.pool.take_frame_copies()
        if self.recurrence and not step.is_empty:
            step.state_copies = self.recurrence.states.take_copies()
        self.counts.steps += not step.is_empty
        return step

    def _make_way(self) -> None:
        """A large batch that has half of the engine goes to the back of the queue.

        If the next in line does not fit, and holds far less, the batch's youngest give it room.
        """
        if next(iter(self._large)).unfinished == len(self.running) + len(self.waiting):
            return  # it is alone
        held = Counter([seq.request.batch for seq in self.running])
        large = max(self._large, key=held.__getitem__)
        others = (seq for seq in self.waiting if seq.request.batch is not large)
        others_wait = len(self.waiting) > large.unfinished - held[large]
        if 2 * held[large] < len(self.running) or not others_wait:
            return
        group = _scheduled_together(next(others))
        fair = 2 * (held[group[0].request.batch] + len(group))
        could_run = not group[0].in_flight and self._has_room_for(group[0].prompt.adapter)
        while held[large] > fair and could_run and not self._can_admit(group, 0):
            youngest = next(seq for seq in reversed(self.running) if seq.request.batch is large)
            leaving = _scheduled_together(youngest)
            self._preempt(leaving)
            held[large] -= len(leaving)
        if next(iter(self.waiting)).request.batch is large:
            for seq in [seq for seq in self.waiting if seq.request.batch is large]:
                self.waiting.move_to_end(seq)

    def _slide_windows(self, pool: WindowedPagePool, step: Step) -> None:
        # Forks come first, while the leader still holds the window at the end of its prompt.
        for seq in self.running:
            if seq.lease is None and seq.prompt.leader:
                self._open_lease(seq, step)
        for seq in self.running:
            if seq.lease:
                pool.slide(seq.lease, seq.computed)
                if seq.prompt.leader is seq.lease and not self._can_lead(seq):
                    self._choose_leader(seq.prompt)

    def _waiting_tokens(self) -> Iterator[int]:
        """About how many each has left to compute, of the sequences that have a slot to go to."""
        for seq in itertools.islice(self.waiting, self.max_sequences - len(self.running)):
            uncached = seq.length - len(self._cached_pages(seq)) * self.pool.page_size
            yield -(-uncached // seq.prompt.sequences)

    def _can_admit(self, group: list[Sequence], promised: int) -> bool:
        """Admission asks for all the pages of a prompt, so that it is not preempted half way."""
        first = group[0]
        if len(self.running) + len(group) > self.max_sequences:
            return False
        if first.in_flight:  # It was preempted, and that token is in a slot that it has lost.
            return False
        needed = sum(map(self._pages_past_fork, group))
        if first.prompt.leader is None:
            leased = sum(self.pool.is_leased(hit.page) for hit in self._cached_pages(first))
            needed += (first.prompt.length - 1) // self.pool.page_size - leased
        return needed + promised <= self.pool.available

    def _cached_pages(self, seq: Sequence) -> list[CachedPage]:
        return cached_pages(self.pool, seq) if self.prefix_caching else []

    def _pages_past_fork(self, seq: Sequence) -> int:
        return self.pool.pages_for(seq.length) - (seq.prompt.length - 1) // self.pool.page_size

    def _schedule_all(self, sequences: list[Sequence], step: Step) -> None:
        for seq in sequences:
            if step.budget and not (step.preempted and seq not in self.running):
                self._schedule(seq, step)

    def _schedule(self, seq: Sequence, step: Step) -> None:
        """Adds as much of the sequence to the step as is ready and fits."""
        request = seq.request
        prompt = seq.prompt
        generated = len(seq.output) + seq.in_flight
        if seq.in_flight and generated >= request.max_tokens:
            return
        if request.beams and not inherit(request, step):
            return
        if seq.lease is None:
            self._open_lease(seq, step)
        lease = seq.lease
        if lease is None:
            step.promised += self._pages_past_fork(seq)
            return

        length = prompt.length + generated
        start = seq.computed
        stop = length if length - start <= step.budget else start + step.budget
        if start < prompt.length - 1:
            step.unwritten.add(prompt)
            if prompt.sequences > 1 and not seq.output:
                # Wait before the last token, so that the others fork and all draw together.
                stop = min(stop, prompt.length - 1)
        if self.recurrence:
            stop = self.recurrence.chunk_stop(seq, stop)
        if stop <= start:
            return
        while not self.pool.extend(lease, stop + seq.drafts_in_flight):
            step.preempted = True
            self._preempt(_scheduled_together(next(reversed(self.running))))
            if seq.lease is None:
                return

        if seq.slot is None:
            self._take_slot(seq, step)
        step.add_chunk(seq, lease, stop, stop == length)
        seq.computed = stop
        if start < prompt.length:
            step.add_prompt_inputs(prompt, start, stop)
            self.counts.prompt_tokens_computed += min(stop, prompt.length) - start
        fills_a_page = stop >= (seq.offered_pages + 1) * self.pool.page_size
        if fills_a_page and self.prefix_caching and not seq.is_stale:
            offer_pages(self.pool, seq)
        if stop == length:
            if request.beams:
                rank_when_complete(request, step)
            else:
                seq.in_flight += 1

    def _open_lease(self, seq: Sequence, step: Step) -> None:
        """Gives a sequence its lease, unless it must wait for another to compute their prompt."""
        prompt = seq.prompt
        # A page is copied before the step that asks for it, so it must be written by then.
        if prompt.leader and (prompt.leader.length < prompt.length - 1 or prompt in step.unwritten):
            return
        if self.recurrence and self.recurrence.must_wait(seq):
            return
        if prompt.leader:
            seq.lease = self.pool.fork(prompt.leader, prompt.length - 1)
            seq.computed = prompt.length - 1
        else:
            seq.lease = open_on_cache(self.pool, seq, self._cached_pages(seq))
            prompt.leader = seq.lease if self._can_lead(seq) else None
            step.unwritten.add(prompt)
        if self.recurrence:
            self.recurrence.resume(seq, self.waiting)
        seq.borrowed = seq.lease.length
        seq.offered_pages = seq.lease.length // self.pool.page_size
        if seq.request.cached_tokens is None:
            seq.request.cached_tokens = seq.computed
            seq.request.metrics.scheduled_ts = time.monotonic()
            self.counts.prompt_tokens_cached += seq.computed

    def _take_slot(self, seq: Sequence, step: Step) -> None:
        seq.slot = self.slots.take()
        if self.recurrence and seq.state_source is not None:
            self.recurrence.states.copy(seq.state_source, seq.slot)
        seq.is_constrained = True
        seq.banned = None
        step.add_admission(seq, self.adapters.number(seq.prompt.adapter), bool(self.drafter))

    # Adapters

    def _running_adapters(self) -> Iterator[Adapter | None]:
        return (seq.prompt.adapter for seq in self.running)

    def _has_room_for(self, adapter: Adapter | None) -> bool:
        return adapter is None or self.adapters.has_room(adapter, self._running_adapters())

    def _let_pass(self, request: Request) -> None:
        """Those that need no other adapter go ahead. A request allows this once, so it is served.

        Without it, prompts that alternate between adapters would run one at a time.
        """
        request.has_let_pass = True
        for seq in [seq for seq in self.waiting if not self.adapters.holds(seq.prompt.adapter)]:
            self.waiting.move_to_end(seq)

    # Leaving

    def finish(self, seq: Sequence, reason: str, detail: int | str | None = None) -> None:
        seq.finish_reason = reason
        seq.stop_reason = detail
        if reason != "error":
            seq.grammar = None  # It may hold megabytes. One that failed is asked for its reason.
        request = seq.request
        request.metrics.num_generation_tokens += len(seq.output)
        request.unfinished -= 1
        request.batch.unfinished -= 1
        if request.batch.unfinished == LARGE_BATCH:
            self._large.pop(request.batch, None)
        self.waiting.pop(seq, None)
        if self.recurrence and reason != "error":
            self.recurrence.finish(seq, self.pool)
        self._release(seq)
        seq.prompt.sequences -= 1
        if not seq.prompt.sequences:
            seq.prompt.images = ()  # pixels are too large to wait for the garbage collector
            seq.prompt.adapter = None
        if request.finished:
            request.metrics.finished_ts = time.monotonic()
            self._requests.pop(request, None)

    def end(self, request: Request, reason: str, detail: str | None = None) -> None:
        """Ends whatever is left of a request, wherever it stands. Doing so twice is harmless."""
        for seq in request.sequences:
            if seq.finish_reason is None:
                self.finish(seq, reason, detail)

    def reset(self, reason: str, detail: str | None = None) -> None:
        """Ends every request and takes new pools, since an interrupt may have torn the old ones."""
        self.recurrence = self.recurrence and self.recurrence.emptied()
        for request in self.requests():
            request.prompt.leader = None
            for seq in request.sequences:
                seq.lease = None
                seq.slot = None
            self.end(request, reason, detail)
            request.unfinished = 0  # `finish` may have been cut off before it counted a sequence.
        self.running.clear()
        self.waiting.clear()
        self._requests.clear()
        self._large.clear()
        self.pool = self.pool.emptied()
        self.slots = SlotPool(self.max_sequences)
        self.adapters = AdapterPool(self.adapters.total)

    def forget_pages(self) -> None:
        """For when the contents of the pages are void. Running sequences will be recomputed."""
        self._preempt(list(self.running))
        self.clear_cache()

    def outdate_pages(self) -> None:
        """For new weights. Sequences that have drawn tokens keep their pages, to themselves."""
        starting = []
        for seq in self.running:
            if all(other.output and other.lease for other in _scheduled_together(seq)):
                seq.is_stale = True
                seq.prompt.leader = None
                if self.recurrence:
                    self.recurrence.forget(seq)
            else:
                starting.append(seq)
        self._preempt(starting)
        self.clear_cache()

    def clear_cache(self) -> None:
        self.pool.clear_cache()
        if self.recurrence:
            self.recurrence.states.clear()

    def _preempt(self, sequences: list[Sequence]) -> None:
        for seq in reversed(sequences):
            if seq.lease:
                self.counts.preemptions += 1
                seq.request.metrics.num_preemptions += 1
            # Queued first: after an interrupt, `reset` must find it in one queue or the other.
            self.waiting[seq] = None
            self.waiting.move_to_end(seq, last=False)
            self._release(seq)

    def _release(self, seq: Sequence) -> None:
        """The one way out, for finishing, aborting, failing and preempting alike."""
        self.running.pop(seq, None)
        if self.recurrence:
            self.recurrence.forget(seq)
        if seq.slot is not None:
            self.slots.give_back(seq.slot)
        lease = seq.lease
        seq.slot = None
        seq.lease = None
        seq.computed = 0
        seq.is_stale = False
        if seq.request.beams:
            seq.request.beams.forget_device_state()
        if lease is None:
            return
        self.pool.close(lease)
        if seq.prompt.leader is lease:
            self._choose_leader(seq.prompt)

    def _choose_leader(self, prompt: Prompt) -> None:
        """A sibling that holds the prompt takes over, so that later turns can still fork."""
        others = self.running if prompt.sequences > 1 else ()
        siblings = (other for other in others if other.prompt is prompt)
        prompt.leader = next((other.lease for other in siblings if self._can_lead(other)), None)

    def _can_lead(self, seq: Sequence) -> bool:
        if seq.lease is None or seq.is_stale:
            return False
        return self.pool.can_fork(seq.lease, seq.prompt.length - 1)


def _scheduled_together(seq: Sequence) -> list[Sequence]:
    """What is admitted and preempted as one: all the beams of a search, or a sample alone."""
    return seq.request.sequences if seq.request.beams else [seq]
