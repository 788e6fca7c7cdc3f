"""Any order of arrivals, steps, aborts and resets leaves every answer and every page right."""

import os
from unittest import mock

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from jaxserve.sampling_params import BeamSearchParams
from tests.core import fake

EXAMPLES = int(os.environ.get("STATEFUL_EXAMPLES", 0))
SALTS = st.sampled_from(["", "", "", "other", *fake.ADAPTERS])
MODELS = [{}, {}, *({"snapshots": n} for n in (1, 4)), *({"window": n} for n in (1, 3, 6))]
PHRASES = st.sampled_from([(), (), ((3,),), ((1, 2), (4, 4), (5, 6, 1), (2, 3, 5))])


@st.composite
def token_lists(draw):
    """Mostly one long stem, so that prompts share prefixes of every length."""
    return [1] * draw(st.integers(0, 12)) + draw(
        st.lists(st.integers(1, 2), min_size=1, max_size=4)
    )


class Machine(RuleBasedStateMachine):
    @initialize(
        page_size=st.sampled_from([2, 4]),
        tokens=st.sampled_from([12, 16, 24, 40, 96]),
        max_sequences=st.sampled_from([1, 3, 5, 32]),
        budget=st.sampled_from([1, 2, 3, 7, 64]),
        caching=st.sampled_from([True, True, False]),
        large=st.sampled_from([1, 2, 64]),
        drafts=st.sampled_from([0, 1, 3]),
        model=st.sampled_from(MODELS),
    )
    def start(self, page_size, tokens, max_sequences, budget, caching, large, drafts, model):
        self.patch = mock.patch("jaxserve.core.scheduler.LARGE_BATCH", large)
        self.patch.start()
        self.engine = fake.FakeEngine(
            tokens // page_size, page_size, max_sequences, (budget,), caching, drafts, **model
        )
        self.scheduler, self.capacity, self.live = self.engine.scheduler, tokens, []

    @rule(
        tokens=token_lists(),
        top=st.none() | st.integers(0, fake.MAX_TOP),
        salt=SALTS,
        groups=st.lists(st.tuples(st.integers(1, 4), st.integers(0, 12)), min_size=1, max_size=3),
        phrases=PHRASES,
        min_tokens=st.sampled_from([0, 0, 3]),
        stop_ids=st.sampled_from([(), (fake.EOS,)]),
    )
    def add_equal_prompts(self, tokens, top, salt, groups, phrases, min_tokens, stop_ids):
        prompt = self.engine.prompt(tokens[: self.capacity], top, salt)
        for n, max_tokens in groups:
            max_tokens = min(max_tokens, max(1, self.capacity - prompt.length))
            options = dict(phrases=phrases, min_tokens=min_tokens)
            self.live.append(self.engine.add(prompt, max_tokens, n, None, stop_ids, **options))

    @precondition(lambda self: any(request.sequences[0].output for request in self.live))
    @rule(top=st.none() | st.just(1))
    def continue_an_answer(self, top):
        seq = next(request.sequences[0] for request in self.live if request.sequences[0].output)
        tokens = [*seq.prompt.tokens, *seq.output, 1][: self.capacity]
        self.live.append(self.engine.add(self.engine.prompt(tokens, top, seq.prompt.stamp), 1))

    @rule(
        tokens=token_lists(),
        width=st.integers(1, 4),
        max_tokens=st.integers(1, 8),
        stop=st.sampled_from([None, None, ["repeat"]]),
        salt=SALTS,
        phrases=PHRASES,
    )
    def add_beams(self, tokens, width, max_tokens, stop, salt, phrases):
        pool, width = self.scheduler.pool, min(width, self.scheduler.max_sequences)
        shared = (len(tokens) - 1) // pool.page_size
        for most in range(max_tokens, 0, -1):
            if shared + width * (pool.pages_for(len(tokens) + most - 1) - shared) <= pool.total:
                options = dict(beam=BeamSearchParams(width, most), stop=stop, phrases=phrases)
                prompt = self.engine.prompt(tokens, salt=salt)
                self.live.append(self.engine.add(prompt, most, **options))
                return

    @rule(overlaps=st.lists(st.sampled_from([True, True, False]), min_size=1, max_size=8))
    def step(self, overlaps):
        for overlap in overlaps:
            self.engine.step(overlap)
            self.all_is_accounted_for()

    @precondition(lambda self: self.live)
    @rule(index=st.integers(0, 8))
    def abort_twice(self, index):
        request = self.live[index % len(self.live)]
        self.scheduler.end(request, "abort")
        self.scheduler.end(request, "abort")
        assert request.finished

    @rule(wipe=st.booleans())
    def reset_the_cache(self, wipe):
        if wipe:
            self.scheduler.forget_pages()
            self.engine.device.cache[:] = None
            self.engine.device.states.clear()
            self.engine.device.framed.clear()
        else:
            self.scheduler.clear_cache()

    @invariant()
    def all_is_accounted_for(self):
        self.scheduler.audit()
        assert all(
            len(seq.lease.pages) <= self.scheduler.pool.pages_for(longest(seq))
            for seq in self.scheduler.running
            if seq.lease
        ), "a lease reaches past the end of its request"
        self.engine.check_cache()
        for request in self.live:
            if request.finished:
                check(request)
        self.live = [request for request in self.live if not request.finished]
        assert set(self.scheduler.requests()) == set(self.live)

    def teardown(self):
        if hasattr(self, "engine"):
            try:
                self.engine.finish()
            finally:
                self.patch.stop()
            self.all_is_accounted_for()
            assert not self.live and self.scheduler.pool.available == self.scheduler.pool.total


def longest(seq):
    return seq.prompt.length + max(seq.request.max_tokens - 1, 0)


def check(request):
    assert all(seq.lease is None and seq.slot is None for seq in request.sequences)
    if request.beams:
        if request.sequences[0].finish_reason != "abort":
            assert fake.beams(request) == fake.expected_beams(request)
        return
    prompt = request.prompt
    for seq in request.sequences:
        expected, aborted = fake.expected_output(seq), seq.finish_reason == "abort"
        assert seq.output == (expected[: len(seq.output)] if aborted else expected)
        if prompt.scores and (seq.output or not aborted):
            assert prompt.scores.table(prompt.length)[1:].tolist() == fake.expected_scores(prompt)


TestPagesAndScheduler = Machine.TestCase
# Seeded by default. Set STATEFUL_EXAMPLES for a longer search with fresh randomness.
TestPagesAndScheduler.settings = settings(
    max_examples=EXAMPLES or 150,
    derandomize=not EXAMPLES,
    stateful_step_count=30,
    deadline=None,
    database=None,
    report_multiple_bugs=False,
    suppress_health_check=list(HealthCheck),
)
