from tests.core import fake


def test_a_reset_ends_a_request_whose_sequence_was_interrupted_while_finishing():
    engine = fake.FakeEngine()
    request = engine.add(engine.prompt([1, 2]), 4, n=2)
    request.sequences[0].finish_reason = "length"  # the first thing that `finish` does
    engine.scheduler.reset("error")
    assert request.finished
