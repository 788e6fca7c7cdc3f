"""A device that keeps token ids in its pages, and a model whose every answer hashes its input.

Like the real one it sees only messages, and keeps its own page tables. A sequence that reads one
wrong entry draws other tokens than `expected_*` give, and the device says what it read.
"""

import itertools
import zlib
from collections import Counter
from dataclasses import dataclass

import numpy as np

from jaxserve.core.adapters import Adapter
from jaxserve.core.beams import BeamSearch
from jaxserve.core.commit import commit
from jaxserve.core.constraints import Constraints
from jaxserve.core.drafts import Drafter
from jaxserve.core.pages import PagePool
from jaxserve.core.plan import UNSEEN, Result
from jaxserve.core.prompt import Prompt, PromptScores
from jaxserve.core.recurrence import Recurrence
from jaxserve.core.request import Request
from jaxserve.core.sampling import mask_scratch, prepare_sampling
from jaxserve.core.scheduler import Scheduler
from jaxserve.core.states import StatePool
from jaxserve.core.windows import GIVEN_BACK, WindowedPagePool, frames_needed
from jaxserve.logprobs import table_width
from jaxserve.sampling_params import RequestOutputKind, SamplingParams

VOCAB, EOS, MAX_TOP, REJECTED = 7, 0, 2, -3
# These stand for adapters, where a salt is given. The engine has room for two.
ADAPTERS = {name: Adapter(name.encode(), np.zeros(1)) for name in ("lora-a", "lora-b", "lora-c")}


def digest(*values):
    return zlib.crc32(repr(values).encode())


def next_token(salt, history, key, allowed):
    return allowed[digest(salt, history, key) % len(allowed)]


def guesses(slot, history, count):
    """Right three times in four, but for what masks ban."""
    history = list(history)
    for _ in range(count):
        is_wrong = digest(history) % 4 == 0
        history.append((next_token(slot.salt, history, slot.key, range(VOCAB)) + is_wrong) % VOCAB)
    return history[len(history) - count :]


def score_row(salt, history_and_token):
    return digest(salt, history_and_token) % 2**30 + np.arange(table_width(MAX_TOP))


def next_logprobs(salt, history):
    return -np.random.default_rng(digest(salt, history)).random(VOCAB, np.float32) * 3


@dataclass(kw_only=True)
class Params(SamplingParams):
    salt: str = ""  # Pages are stamped with it, to show any that crosses from one salt to another.
    phrases: tuple = ()


@dataclass
class RepeatStop:
    """Stands for a stop string, which only the host can find: a token said twice running."""

    last: int | None = None

    def push(self, token, may_stop=True):
        repeats = token == self.last
        self.last = token
        return "repeat" if repeats and may_stop else None

    def copy(self):
        return RepeatStop(self.last)


@dataclass
class Slot:
    salt: str
    key: tuple
    table: dict
    adapter_number: int
    latest: int | None = None
    drafts: list | None = None
    accepted: int | None = None
    parent: int | None = None
    candidates: np.ndarray | None = None


class FakeDevice:
    """Runs a plan as the real one does: all copies at once, then all writes, then all reads."""

    def __init__(self, pages, page_size, drafts, is_recurrent, window):
        self.is_recurrent = is_recurrent
        self.states = {}  # by row: a salt, a history, and the least length that it can go back to
        self.page_size = page_size
        self.drafts = drafts
        self.slots = {}
        self.adapters = {}  # by number
        self.allowed = {}  # by slot; it outlives the sequence, as the device's mask does
        # Like a key, an entry depends on all the tokens up to it.
        self.cache = np.full((pages, page_size), None)
        self.window, self.frames, self.framed = window, {}, {}  # `framed` is by frame and offset

    def forward(self, plan):
        for new in plan.admissions:
            table = dict(enumerate(new.pages.tolist()))
            self.slots[new.slot] = Slot(new.params.salt, new.random_key, table, new.adapter_number)
            self.adapters[new.adapter_number] = new.adapter
        self._inherit(plan.inheritances)
        self.cache[list(plan.copies)] = self.cache[list(plan.copies.values())]
        self._copy_frames(plan.frame_copies)
        self.states |= {row: self.states.get(source) for row, source in plan.state_copies.items()}

        chunks = list(zip(*(field.tolist() for field in plan.chunks), strict=True))
        assert len({slot for slot, *_ in chunks}) == len(chunks), "two chunks in one slot"
        firsts = np.cumsum([0] + [stop - start for _, start, stop, _ in chunks])
        for chunk, (number, start, stop, stored) in enumerate(chunks):
            if plan.tokens[firsts[chunk]] == UNSEEN:
                accepted = self.slots[number].accepted
                chunks[chunk] = number, start + accepted, stop + accepted, stored
        tokens, written, histories = iter(plan.tokens.tolist()), set(), []
        for (number, start, stop, stored), pages in zip(chunks, plan.page_table, strict=True):
            slot = self.slots[number]
            assert stop > start
            assert self.adapters[slot.adapter_number] is ADAPTERS.get(slot.salt), "wrong adapter"
            history = list(self._entry(slot, start - 1)[1]) if start else []
            for position in range(start, stop):
                token = next(tokens)
                history.append([slot.latest, *slot.drafts][UNSEEN - token] if token < 0 else token)
                if position >= stored:
                    column, offset = divmod(position, self.page_size)
                    page = slot.table[column] = int(pages[column])
                    assert (page, offset) not in written, "two writes to one entry"
                    written.add((page, offset))
                    self.cache[page, offset] = slot.salt, history[:]
                    if self.window:
                        frame = self.frames[page] = int(plan.frames[page])
                        assert frame != GIVEN_BACK, "it wrote a page that has no frame"
                        self.framed[frame, offset] = self.cache[page, offset]
            histories.append(history)
            if self.is_recurrent:
                self._recur(number, history, start, stop - plan.drafts[len(histories) - 1])

        for chunk, (number, start, stop, _) in enumerate(chunks):
            pages, history = plan.page_table[chunk], histories[chunk]
            slot = self.slots[number]
            for position in range(stop):
                own = slot.salt, history[: position + 1]
                assert self._entry(slot, position) == own, "it read another's history"
                if self.window and position > start - self.window:
                    column, offset = divmod(position, self.page_size)
                    framed = self.framed[self.frames[slot.table[column]], offset]
                    assert framed == own, "it read a frame that was given back"
            for column in range(plan.shareable.get(chunk, -(-stop // self.page_size))):
                assert slot.table[column] == pages[column], "attention would share a wrong page"

        scores = []
        for chunk, offset, scored, *_ in plan.scorings:
            number, start, stop, *_ = chunks[chunk]
            assert offset >= 0 and start + offset + len(scored) <= stop, "no hidden state"
            for length, token in enumerate(scored.tolist(), start + offset + 1):
                scores.append(
                    score_row(self.slots[number].salt, [*histories[chunk][:length], token])
                )
        self.draws, lengths = [], [stop for _, _, stop, _ in chunks] - plan.drafts
        for chunk in plan.draws:
            history, length = histories[chunk], lengths[chunk]
            self.draws.append((chunks[chunk][0], history[:length], history[length : length + 1]))
            lengths[chunk] += 1
        return Result(scores=np.array(scores) if scores else None)

    def sample(self, result, sampling):
        for number, mask in zip(sampling.mask_slots, sampling.masks, strict=True):
            self.allowed[number] = [token for token in range(VOCAB) if mask[0] >> token & 1]
        result.drafts = [] if self.drafts else None
        accepted, ended = Counter(), set()
        for draw, (number, history, expected) in enumerate(self.draws):
            slot, allowed = self.slots[number], self.allowed.get(number, range(VOCAB))
            token = REJECTED
            if number not in ended:
                token = slot.latest = next_token(slot.salt, history, slot.key, allowed)
                slot.drafts = guesses(slot, [*history, token], self.drafts)
                slot.accepted = accepted[number]
                accepted[number] += 1
            if [token] != expected or draw in sampling.cuts:
                ended.add(number)
            slot.candidates = np.full(VOCAB, -np.inf, np.float32)
            slot.candidates[allowed] = next_logprobs(slot.salt, history)[allowed]
            result.tokens.append(token)
            if self.drafts:
                result.drafts.append(slot.drafts)
        if sampling.rankings:
            result.rankings = np.concatenate([self._rank(*search) for search in sampling.rankings])

    def _recur(self, number, history, start, certain):
        salt = self.slots[number].salt
        if start:
            stamp, held, least = self.states[number]
            assert (stamp, held[:start]) == (salt, history[:start]), "it took another's state"
            assert start >= least, "the state cannot go back so far"
        self.states[number] = salt, history, certain - certain % self.page_size

    def _copy_frames(self, copies):
        self.framed |= {
            (target, offset): self.framed.get((source, offset))
            for target, source in copies.items()
            for offset in range(self.page_size)
        }

    def _entry(self, slot, position):
        return self.cache[slot.table[position // self.page_size], position % self.page_size]

    def _rank(self, numbers, totals, stop_ids):
        ranked = [
            (beam, token, np.float32(total) + logprob)
            for beam, (number, total) in enumerate(zip(numbers, totals, strict=True))
            for token, logprob in enumerate(self.slots[number].candidates)
        ]
        ranked.sort(key=lambda continuation: -continuation[2])
        going = [c for c in ranked if c[1] not in stop_ids and c[2] > -np.inf] or ranked[:1]
        for number, (beam, token, _) in zip(
            numbers, going + going[:1] * len(numbers), strict=False
        ):
            self.slots[number].parent, self.slots[number].latest = numbers[beam], token
        rows = [(beam, token, logprob.view(np.int32)) for beam, token, logprob in ranked]
        return np.array(rows, np.int32).reshape(len(numbers), VOCAB, 3)

    def _inherit(self, inheritances):
        tables = {number: dict(slot.table) for number, slot in self.slots.items()}
        before, states, frame_copies = self.cache.copy(), dict(self.states), {}
        for number, parent, length in inheritances:
            slot = self.slots[number]
            parent = slot.parent if parent == UNSEEN else parent
            inherited = tables[parent]
            self.states[number] = states.get(parent)
            full, offset = divmod(length, self.page_size)
            slot.table |= {column: inherited[column] for column in range(full)}
            if offset:
                self.cache[slot.table[full]] = before[inherited[full]]
                if self.window:
                    frame_copies[self.frames[slot.table[full]]] = self.frames[inherited[full]]
        self._copy_frames(frame_copies)


class FakeEngine:
    def __init__(
        self,
        pages=64,
        page_size=4,
        max_sequences=64,
        sizes=(64,),
        caching=True,
        drafts=0,
        snapshots=None,
        window=None,
    ):
        """With a number of `snapshots`, the model is recurrent."""
        pool, recurrence = PagePool(pages, page_size), None
        if window:
            frames = frames_needed(page_size, window, max_sequences, sizes[-1], drafts)
            pool = WindowedPagePool(pages, page_size, min(frames, pages), window)
        if snapshots is not None:
            recurrence = Recurrence(StatePool(max_sequences, snapshots * caching), page_size)
        drafter = Drafter(drafts, max_sequences + 6, step_cost=100) if drafts else None
        self.scheduler = Scheduler(pool, max_sequences, sizes, caching, 2, drafter, recurrence)
        self.device = FakeDevice(pages, page_size, drafts, recurrence is not None, window)
        self.in_flight = None
        self.ids = itertools.count()

    def prompt(self, tokens, top=None, salt=""):
        adapter = ADAPTERS.get(salt)
        prompt = Prompt(np.array(tokens, np.int32), "" if adapter else salt, adapter=adapter)
        prompt.stamp = salt
        prompt.scores = None if top is None else PromptScores(top, self.device.page_size)
        return prompt

    def add(self, prompt, max_tokens, n=1, beam=None, stop_ids=(EOS,), **options):
        options.setdefault("output_kind", RequestOutputKind.FINAL_ONLY)
        params = Params(salt=prompt.stamp, **options)
        constraints = Constraints(
            VOCAB, stop_ids=stop_ids, min_tokens=params.min_tokens, phrases=params.phrases
        )
        request = Request(str(next(self.ids)), prompt, None, params, constraints, max_tokens)
        request.beams = beam and BeamSearch(beam)
        for _ in range(beam.beam_width if beam else n):
            request.add_sequence(int(request.id) % 2, RepeatStop() if params.stop else None, None)
        self.scheduler.add(request)
        return request

    @property
    def busy(self):
        return bool(self.scheduler.running or self.scheduler.waiting or self.in_flight)

    def step(self, overlap=True):
        """In the order of `Engine.step`. Returns the plan, if there was one."""
        scheduler = self.scheduler
        step = scheduler.plan()
        scheduler.audit()
        if step.is_empty:
            assert not self.busy or self.in_flight or step.preempted, "nothing advances"
            return self.drain()
        plan = step.to_plan()
        assert len(plan.tokens) <= scheduler.step_sizes[-1]
        assert len(plan.copies) <= len(plan.chunks.slots) <= scheduler.max_sequences
        assert len(plan.chunks.slots) + plan.drafts.sum() <= scheduler.max_sequences + 6
        result = self.device.forward(plan)
        self.drain()
        self.device.sample(
            result, prepare_sampling(step, mask_scratch(scheduler.max_sequences, VOCAB))
        )
        self.in_flight = step, result
        if not overlap:
            self.drain()
        return plan

    def check_cache(self):
        """Every listed page holds the prefix that it is listed under."""
        cache, size = self.scheduler.pool.cache, self.device.page_size
        for page in filter(cache.__contains__, range(len(self.device.cache))):
            salt, history = self.device.cache[page, -1]
            assert all(
                entry == (salt, history[: len(history) - size + offset + 1])
                for offset, entry in enumerate(self.device.cache[page])
            )
            prompt = self.prompt(history, salt=salt)
            prompt.name_pages(size)
            assert cache.get(prompt.keys[-1]).page == page

    def drain(self):
        previous, self.in_flight = self.in_flight, None
        if previous:
            commit(self.scheduler, *previous)

    def finish(self, overlap=True):
        for _ in range(5000):
            if not self.busy:
                return
            self.step(overlap)
        raise AssertionError("the requests never finish")


def expected_output(seq):
    request, output = seq.request, []
    params, stop_ids = request.params, request.constraints.stop_ids

    def is_allowed(token):
        said = (*output, token)
        too_early = token in stop_ids and len(output) < params.min_tokens
        return not too_early and all(said[-len(phrase) :] != phrase for phrase in params.phrases)

    while len(output) < request.max_tokens and not stop_ids & {*output}:
        history = seq.prompt.tokens.tolist() + output
        allowed = list(filter(is_allowed, range(VOCAB)))
        output.append(next_token(seq.prompt.stamp, history, seq.random_key, allowed))
    return output


def expected_scores(prompt):
    tokens = prompt.tokens.tolist()
    rows = [score_row(prompt.stamp, tokens[: end + 1]) for end in range(1, len(tokens))]
    return [row[: prompt.scores.width].tolist() for row in rows]


def expected_beams(request):
    """What the same search finds with an engine to itself, the host seeing every step first."""
    engine = FakeEngine(pages=256, page_size=2, caching=False)
    prompt = engine.prompt(request.prompt.tokens, salt=request.prompt.stamp)
    options = dict(stop=request.params.stop, phrases=request.params.phrases)
    alone = engine.add(prompt, request.max_tokens, beam=request.beams.params, **options)
    engine.finish(overlap=False)
    for beam in alone.beams.best:
        history = prompt.tokens.tolist()
        total = 0
        for token in beam.output:
            total += next_logprobs(prompt.stamp, history)[token]
            history.append(token)
        assert abs(total - beam.logprob) < 1e-4, "a beam's total is not that of its own tokens"
    return beams(alone)


def beams(request):
    return [(beam.output, beam.logprob) for beam in request.beams.best]
