import pytest

from jaxserve.sampling_params import BeamSearchParams
from tests.core import fake


@pytest.mark.parametrize("width", [1, 2])
def test_beams_keep_a_step_from_before_their_preemption(width):
    engine = fake.FakeEngine()
    request = engine.add(engine.prompt([1]), 7, beam=BeamSearchParams(width, 7))
    while not (engine.in_flight and engine.in_flight[0].searches):
        engine.step()
    engine.scheduler.forget_pages()
    engine.step()
    assert [len(beam.output) for beam in request.sequences] == [1] * width
    engine.finish()
    assert fake.beams(request) == fake.expected_beams(request)


@pytest.mark.parametrize("width", [3, 8])  # 8 is more than the first step has tokens for
def test_beams_take_one_step_a_token_without_waiting_for_the_host(width):
    engine = fake.FakeEngine(pages=256)
    params = BeamSearchParams(width, 20, length_penalty=2.0, early_stopping="never")
    requests = [engine.add(engine.prompt([1] * n), 20, beam=params) for n in range(1, 6)]
    plans = iter(engine.step, None)
    assert len(list(plans)) == engine.scheduler.counts.steps <= 22 and not engine.busy
    assert engine.scheduler.counts.generated_tokens == 5 * width * 20
    for request in requests:
        assert fake.beams(request) == fake.expected_beams(request)


def test_a_search_with_stop_strings_waits_alone():
    engine = fake.FakeEngine(pages=256)
    params = BeamSearchParams(3, 30, length_penalty=2.0, early_stopping="never")
    search = engine.add(engine.prompt([1]), 30, beam=params, stop=["repeat"])
    sample = engine.add(engine.prompt([2]), 20, stop_ids=())
    for _ in range(21):
        engine.step()
    assert sample.finished and not search.finished
    engine.finish()
    assert fake.beams(search) == fake.expected_beams(search)


def test_a_search_may_be_wider_than_a_step():
    engine = fake.FakeEngine(sizes=(2,))
    request = engine.add(engine.prompt([1, 2, 3]), 6, beam=BeamSearchParams(5, 6))
    engine.finish()
    assert fake.beams(request) == fake.expected_beams(request)
