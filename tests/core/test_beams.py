from jaxserve.sampling_params import BeamSearchParams
from tests.core import fake


def test_beams_ignore_a_report_on_a_step_that_the_search_has_left():
    engine = fake.FakeEngine()
    request = engine.add(engine.prompt([1]), 5, beam=BeamSearchParams(2, 5))
    steps = []
    while not request.sequences[0].output:
        engine.step()
        steps.append(engine.in_flight)
        engine.drain()
    for step in steps:
        engine.scheduler.commit(*step)
    assert [len(beam.output) for beam in request.sequences] == [1, 1]
    engine.finish()
    assert fake.beams(request) == fake.expected_beams(request)
