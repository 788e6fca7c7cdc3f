"""What a sliding window gives back, and what the prefix cache can still resume from."""

import itertools

import pytest

from jaxserve.sampling_params import BeamSearchParams
from tests.core.fake import FakeEngine, expected_output

STEM = [1, 2, 3, 4, 5] * 8


def run(engine, tokens, max_tokens=2, n=1):
    request = engine.add(engine.prompt(tokens), max_tokens, n, stop_ids=())
    engine.finish()
    assert all(seq.output == expected_output(seq) for seq in request.sequences)
    return request


def windowed(**options):
    return FakeEngine(pages=200, page_size=2, sizes=(4,), window=4, **options)


def test_a_long_sequence_runs_in_a_few_frames():
    engine = windowed(max_sequences=1)
    assert engine.scheduler.pool.total_frames == 6
    run(engine, STEM * 5, max_tokens=100)
    assert engine.scheduler.counts.preemptions == 0


def test_the_next_turn_resumes_from_the_last_window():
    engine = windowed(max_sequences=1)
    answer = run(engine, STEM, max_tokens=11).sequences[0].output
    assert run(engine, [*STEM, *answer, 6]).cached_tokens == 48


def test_a_prefix_whose_frames_are_gone_is_computed_once_more_and_then_hits():
    engine = windowed(max_sequences=1)
    run(engine, STEM)
    assert [run(engine, STEM[:21]).cached_tokens for _ in range(2)] == [0, 20]


def test_samples_compute_their_prompt_once():
    engine = windowed(max_sequences=8, caching=False)
    run(engine, STEM, max_tokens=20, n=8)
    assert engine.scheduler.counts.prompt_tokens_computed == len(STEM) - 1 + 8


@pytest.mark.parametrize("window", [None, 4])
def test_a_search_that_is_preempted_in_mid_step_harms_no_other_sequence(window):
    for pages, length in itertools.product(range(8, 14), range(1, 6)):
        engine = FakeEngine(pages, page_size=2, caching=False, drafts=3, window=window)
        sample = engine.add(engine.prompt(STEM[:length]), 11, stop_ids=())
        beams = BeamSearchParams(2, 6)
        search = engine.add(engine.prompt([2, 1]), 6, beam=beams, stop_ids=())
        engine.finish()
        assert sample.sequences[0].output == expected_output(sample.sequences[0])
        assert search.finished
