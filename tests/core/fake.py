"""A device that keeps token ids in its pages, and a model whose every answer hashes its input.

A sequence that reads one wrong slot draws other tokens than `expected_*` give, and the device says
which slot it was.
"""

import itertools
import zlib
from dataclasses import replace

import numpy as np

from jaxserve.core.beams import BeamSearch
from jaxserve.core.bursts import Bursts
from jaxserve.core.constraints import Constraints
from jaxserve.core.pages import PagePool
from jaxserve.core.plan import Result
from jaxserve.core.prompt import Prompt, PromptScores
from jaxserve.core.request import Request
from jaxserve.core.scheduler import Scheduler
from jaxserve.outputs import table_width
from jaxserve.sampling_params import SamplingParams

VOCAB, EOS, MAX_TOP = 7, 0, 2


def digest(*values):
    return zlib.crc32(repr(values).encode())


def next_token(salt, history, key):
    return digest(salt, history, key) % VOCAB


def score_row(salt, history_and_token):
    return digest(salt, history_and_token) % 2**30 + np.arange(table_width(MAX_TOP))


def candidates(salt, history):
    """[VOCAB, 2]: (logprob bits, token), best first."""
    logprobs = -np.random.default_rng(digest(salt, history)).random(VOCAB, np.float32) * 3
    order = np.argsort(-logprobs)
    return np.stack([logprobs[order].view(np.int32), order.astype(np.int32)], axis=1)


def rank(totals, reports, stops):
    """[width, 2, 3]: (beam, token, logprob bits) of the best, and of the best that go on."""
    ranked = sorted(
        (
            (beam, token, np.float32(total) + bits.view(np.float32))
            for beam, total in enumerate(totals)
            for bits, token in reports[beam]
        ),
        key=lambda continuation: -continuation[2],
    )
    going = [c for c in ranked if c[1] not in stops and c[2] > -np.inf]
    going += [(*going[0][:2], np.float32("-inf"))] * len(totals)
    pairs = list(zip(ranked, going, strict=False))[: len(totals)]
    return np.array([[(b, t, p.view(np.int32)) for b, t, p in pair] for pair in pairs], np.int32)


class FakeDevice:
    """Runs a plan as the real one does: all copies at once, then all writes, then all reads."""

    def __init__(self, pages, page_size):
        self.page_size, self.drawn = page_size, []
        # Like a key, a slot depends on all the tokens up to it.
        self.slots = np.full((pages, page_size), None)

    def run(self, plan):
        self.slots[list(plan.copies)] = self.slots[list(plan.copies.values())]
        return self._step(plan) if plan.steps == 1 else self._burst(plan)

    def _burst(self, plan):
        assert plan.draws == list(range(len(plan.chunks)))
        chunks, tokens, rankings = plan.chunks, [], []
        searches = [chunk.sequence.request.beams for chunk in chunks]
        indices = [chunk.sequence.index for chunk in chunks]
        totals = [s and s.logprobs[i] for s, i in zip(searches, indices, strict=True)]
        for _ in range(plan.steps):
            result = self._step(replace(plan, chunks=chunks))
            tokens.append(list(self.drawn))
            rankings.append(np.zeros((len(chunks), 2, 3), np.int32))
            chunks = [
                replace(c, start=c.start + 1, stop=c.stop + 1, tokens=[-1 - row], pages=c.pages[:])
                for row, c in enumerate(chunks)
            ]
            for first, search in enumerate(searches):
                if search and indices[first] == 0:
                    rows = slice(first, first + search.width)
                    stops = chunks[first].sequence.request.constraints.stop_ids
                    rankings[-1][rows] = ranking = rank(
                        totals[rows], result.candidates[rows], stops
                    )
                    parents, self.drawn[rows], bits = ranking[:, 1].T.tolist()
                    totals[rows] = np.int32(bits).view(np.float32)
                    self._inherit(chunks[rows], parents)
        return Result(np.transpose(tokens).tolist(), rankings=np.stack(rankings, axis=1))

    def _inherit(self, beams, parents):
        full, offset = divmod(beams[0].start, self.page_size)
        tables = [beam.pages for beam in beams]
        if offset:
            own = np.array([table[full] for table in tables])
            self.slots[own] = self.slots[own[parents]]
        for beam, parent in zip(beams, parents, strict=True):
            beam.pages = tables[parent][:full] + beam.pages[full:]

    def _step(self, plan):
        histories, written = [self._history(chunk) for chunk in plan.chunks], set()
        for chunk, history in zip(plan.chunks, histories, strict=True):
            for position in range(max(chunk.start, chunk.stored), chunk.stop):
                slot = self._slot(chunk, position)
                assert slot not in written, "two writes to one slot"
                written.add(slot)
                self.slots[slot] = chunk.sequence.prompt.salt, history[: position + 1]
        for chunk, history in zip(plan.chunks, histories, strict=True):
            for position in range(chunk.stop):
                own = chunk.sequence.prompt.salt, history[: position + 1]
                assert self.slots[self._slot(chunk, position)] == own, "it read another's history"
        return self._result(plan, histories)

    def _slot(self, chunk, position):
        return chunk.pages[position // self.page_size], position % self.page_size

    def _history(self, chunk):
        seq = chunk.sequence
        assert len(chunk.tokens) == chunk.stop - chunk.start > 0
        given = [token if token >= 0 else self.drawn[-1 - token] for token in chunk.tokens]
        known = [*seq.prompt.tokens.tolist(), *seq.output]
        if len(known) < chunk.start or (len(known) == chunk.start and seq.request.beams):
            # A burst has run ahead of the host.
            known = self.slots[self._slot(chunk, chunk.start - 1)][1]
        return known[: chunk.start] + given

    def _result(self, plan, histories):
        scores = []
        for scoring in plan.scorings:
            chunk = plan.chunks[scoring.chunk]
            assert chunk.start < scoring.start and scoring.stop <= chunk.stop + 1, "no hidden state"
            prompt = chunk.sequence.prompt
            for position in range(scoring.start, scoring.stop):
                scores.append(score_row(prompt.salt, prompt.tokens[: position + 1].tolist()))
        rows = [(plan.chunks[index].sequence, histories[index]) for index in plan.draws]
        tokens = [next_token(seq.prompt.salt, history, seq.random_key) for seq, history in rows]
        self.drawn = tokens or self.drawn
        return Result(
            [[token] for token in tokens],
            candidates=np.array([candidates(seq.prompt.salt, history) for seq, history in rows]),
            scores=np.array(scores) if scores else None,
        )


class FakeEngine:
    def __init__(self, pages=64, page_size=4, max_sequences=64, budget=64, caching=True, burst=1):
        pool = PagePool(pages, page_size)
        bursts = Bursts(burst, pages * page_size)
        self.scheduler = Scheduler(pool, max_sequences, budget, caching, bursts)
        self.device, self.in_flight = FakeDevice(pages, page_size), None
        self.ids = itertools.count()

    def prompt(self, tokens, top=None, salt=""):
        prompt = Prompt(np.array(tokens, np.int32), salt)
        prompt.scores = None if top is None else PromptScores(top, self.device.page_size)
        return prompt

    def add(self, prompt, max_tokens, n=1, beam=None, stop_ids=(EOS,), lockstep=False):
        params = SamplingParams(stop_token_ids=[], logits_processors=[None] * lockstep)
        constraints = Constraints(VOCAB, stop_ids=stop_ids)
        request = Request(str(next(self.ids)), prompt, None, params, constraints, max_tokens)
        request.beams = beam and BeamSearch(beam)
        request.plain = not lockstep
        for _ in range(beam.beam_width if beam else n):
            request.add_sequence(int(request.id) % 2, None, None)
        self.scheduler.add(request)
        return request

    @property
    def busy(self):
        return bool(self.scheduler.running or self.scheduler.waiting or self.in_flight)

    def step(self, overlap=True):
        scheduler = self.scheduler
        plan, previous = scheduler.plan(), self.in_flight
        scheduler.audit()
        assert sum(len(chunk.tokens) for chunk in plan.chunks) <= scheduler.token_budget
        assert len(plan.copies) <= len(plan.chunks) <= scheduler.max_sequences
        self.in_flight = (plan, self.device.run(plan)) if plan.chunks else None
        assert not self.busy or previous or plan.chunks or plan.preempted, "nothing advances"
        if previous:
            scheduler.commit(*previous)
        if not overlap:
            self.drain()

    def check_cache(self):
        """Every listed page holds the prefix that it is listed under."""
        cache, size = self.scheduler.pool.cache, self.device.page_size
        for page in filter(cache.__contains__, range(len(self.device.slots))):
            salt, history = self.device.slots[page, -1]
            assert all(
                slot == (salt, history[: len(history) - size + offset + 1])
                for offset, slot in enumerate(self.device.slots[page])
            )
            prompt = self.prompt(history, salt=salt)
            prompt.name_pages(size)
            assert cache.get(prompt.keys[-1]).page == page

    def drain(self):
        previous, self.in_flight = self.in_flight, None
        if previous:
            self.scheduler.commit(*previous)

    def finish(self, overlap=True):
        for _ in range(5000):
            if not self.busy:
                return
            self.step(overlap)
        raise AssertionError("the requests never finish")


def expected_output(seq):
    request, output = seq.request, []
    while len(output) < request.max_tokens and not request.constraints.stop_ids & {*output}:
        history = seq.prompt.tokens.tolist() + output
        output.append(next_token(seq.prompt.salt, history, seq.random_key))
    return output


def expected_scores(prompt):
    tokens = prompt.tokens.tolist()
    rows = [score_row(prompt.salt, tokens[: end + 1]) for end in range(1, len(tokens))]
    return [row[: prompt.scores.width].tolist() for row in rows]


def expected_beams(request):
    """What the same search finds with an engine to itself, one step at a time."""
    engine = FakeEngine(pages=256, page_size=2, caching=False)
    prompt = engine.prompt(request.prompt.tokens, salt=request.prompt.salt)
    alone = engine.add(prompt, request.max_tokens, beam=request.beams.params)
    engine.finish(overlap=False)
    return beams(alone)


def beams(request):
    return [(beam.output, beam.logprob) for beam in request.beams.best]
