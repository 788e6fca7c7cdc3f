"""A large batch keeps its order, and makes way for requests that come later."""

import pytest

from jaxserve.core.request import Batch
from jaxserve.sampling_params import BeamSearchParams
from tests.core import fake


def add_batch(engine, prompts, n, max_tokens, stop_ids=(), **options):
    batch = Batch()
    add = engine.scheduler.add

    def add_to_batch(request):
        request.batch = batch
        add(request)

    engine.scheduler.add = add_to_batch
    tokens = ([1 + index % 5, 2, 3] for index in range(prompts))
    requests = [
        engine.add(engine.prompt(t), max_tokens, n, stop_ids=stop_ids, **options) for t in tokens
    ]
    engine.scheduler.add = add
    return requests


def finish_rightly(engine, requests):
    engine.finish()
    for request in requests:
        if request.beams:
            assert fake.beams(request) == fake.expected_beams(request)
        else:
            assert all(seq.output == fake.expected_output(seq) for seq in request.sequences)
    scheduler = engine.scheduler
    assert (scheduler.request_count, scheduler.pool.available) == (0, scheduler.pool.total)


@pytest.mark.parametrize("overlap", [True, False])
@pytest.mark.parametrize("room", [dict(max_sequences=8), dict(pages=16)])
@pytest.mark.parametrize(
    "large",
    [
        dict(prompts=1, n=150, max_tokens=20),
        dict(prompts=150, n=1, max_tokens=20),
        dict(prompts=300, n=1, max_tokens=1),
        dict(prompts=50, n=2, max_tokens=8, stop_ids=(fake.EOS,), beam=BeamSearchParams(2, 8)),
    ],
)
def test_a_small_request_passes_a_large_one(large, room, overlap):
    engine = fake.FakeEngine(**room)
    requests = add_batch(engine, **large)
    for _ in range(3):
        engine.step(overlap)
    (small,) = add_batch(engine, 1, 1, 1)
    for _ in range(3):
        engine.step(overlap)
    assert small.finished and len(engine.scheduler.waiting) > 50
    finish_rightly(engine, [*requests, small])


def test_large_batches_share_the_engine_without_taking_turns_at_preempting():
    engine = fake.FakeEngine(max_sequences=12)
    first = add_batch(engine, 1, 120, 10)
    engine.step()
    second = add_batch(engine, 1, 120, 10)
    for _ in range(60):
        engine.step()
    assert all(request.unfinished < 100 for request in first + second)
    assert engine.scheduler.counts.preemptions <= 12
    finish_rightly(engine, first + second)


def test_a_large_batch_is_not_starved_by_small_ones():
    engine = fake.FakeEngine(max_sequences=4)
    (large,) = add_batch(engine, 1, 100, 3)
    for _ in range(1000):
        while engine.scheduler.request_count < 10:
            add_batch(engine, 1, 1, 3)
        engine.step()
    assert large.finished


@pytest.mark.parametrize("sizes", [[200], [40] * 5])
def test_one_batch_alone_and_modest_ones_start_in_order(sizes):
    engine = fake.FakeEngine(max_sequences=8)
    requests = [request for size in sizes for request in add_batch(engine, size, 1, 3)]
    started = {}
    while engine.busy:
        engine.step()
        started |= {seq.request: None for seq in engine.scheduler.running}
    assert list(started) == requests and engine.scheduler.counts.preemptions == 0
