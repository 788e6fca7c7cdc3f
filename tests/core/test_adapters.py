"""Three adapters take turns in two places."""

import itertools

from tests.core import fake


def add(engine, name, max_tokens=6):
    return engine.add(engine.prompt([1, 2, 3], salt=name), max_tokens, stop_ids=())


def test_prompts_that_alternate_between_adapters_still_run_in_batches():
    engine = fake.FakeEngine(pages=256, sizes=(128,))
    requests = [add(engine, name) for name in [*fake.ADAPTERS, ""] * 10]
    engine.step()
    assert len(engine.scheduler.running) == 30
    engine.finish()
    assert engine.scheduler.counts.steps < 16
    for request in requests:
        assert request.sequences[0].output == fake.expected_output(request.sequences[0])


def test_a_steady_stream_for_other_adapters_cannot_starve_a_request():
    engine = fake.FakeEngine(pages=256)
    add(engine, "lora-a")
    add(engine, "lora-b")
    waiting = add(engine, "lora-c", max_tokens=1)
    for name in itertools.islice(itertools.cycle(["lora-a", "lora-b"]), 12):
        add(engine, name)
        engine.step()
    assert waiting.finished
