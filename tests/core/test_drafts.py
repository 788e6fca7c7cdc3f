"""Drafts are checked only where they pay."""

import pytest

from jaxserve.core.drafts import Drafter
from tests.core import fake

SIZES = (1, 16, 32, 64, 128, 192, 256)


def drafts_in_a_step(rates):
    engine = fake.FakeEngine(pages=2048, max_sequences=256, sizes=SIZES, drafts=4)
    request = engine.add(engine.prompt([1, 2]), 20, n=len(rates), stop_ids=())
    drafter, engine.scheduler.drafter = Drafter(4, 256, step_cost=220), None
    for _ in range(4):
        engine.step()
    engine.scheduler.drafter = drafter
    for seq, rate in zip(request.sequences, rates, strict=True):
        seq.acceptance = rate
    return engine.step().drafts.tolist()


@pytest.mark.parametrize(
    "rows, rate, each",
    [(1, 0.6, 4), (16, 0.6, 3), (16, 0.05, 0), (128, 0.6, 1), (128, 0.25, 0), (256, 0.9, 0)],
)
def test_drafts_follow_the_batch_size_and_the_acceptance(rows, rate, each):
    assert drafts_in_a_step([rate] * rows) == [each] * rows


def test_drafts_go_to_the_sequences_that_accept_them():
    assert drafts_in_a_step([0.9, 0, 0.2, 0.9]) == [4, 0, 1, 4]


def test_acceptance_is_learned_from_drafts_that_were_not_checked():
    engine = fake.FakeEngine(drafts=3)
    request = engine.add(engine.prompt([1, 2]), 100, stop_ids=())
    (seq,) = request.sequences
    seq.acceptance = 0
    engine.finish()
    assert seq.output == fake.expected_output(seq)
    assert engine.scheduler.counts.steps < 60
