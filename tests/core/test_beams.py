import pytest

from jaxserve.sampling_params import BeamSearchParams
from tests.core import fake


@pytest.mark.parametrize("burst", [1, 3])
@pytest.mark.parametrize("width", [1, 2])
def test_beams_ignore_a_step_from_before_their_preemption(burst, width):
    engine = fake.FakeEngine(burst=burst)
    request = engine.add(engine.prompt([1]), 7, beam=BeamSearchParams(width, 7))
    engine.step()
    assert engine.in_flight[0].draws
    engine.scheduler.forget_pages()
    engine.step()
    assert request.beams.length == 0
    engine.finish()
    assert fake.beams(request) == fake.expected_beams(request)


@pytest.mark.parametrize("burst", [2, 5, 9])
@pytest.mark.parametrize("width", [3, 8])  # 8 is more than the first step has tokens for
def test_bursts_find_the_same_beams_in_fewer_steps(burst, width):
    engine = fake.FakeEngine(pages=256, burst=burst)
    params = BeamSearchParams(width, 20, length_penalty=2.0, early_stopping="never")
    requests = [engine.add(engine.prompt([1] * n), 20, beam=params) for n in range(1, 6)]
    engine.finish(overlap=False)
    assert engine.scheduler.counts.steps <= 3 + 20 // burst
    assert engine.scheduler.counts.generated_tokens == 5 * width * 20
    for request in requests:
        assert fake.beams(request) == fake.expected_beams(request)
