"""Prompts that arrive beside decoding sequences neither stall a stream nor pad a step."""

import pytest

from jaxserve.sampling_params import RequestOutputKind
from tests.core import fake

SIZES = (16, 512, 640, 1024, 4096)


def step_sizes_after_arrivals(kind, lengths):
    engine = fake.FakeEngine(pages=1024, page_size=16, sizes=SIZES, caching=False)
    engine.add(engine.prompt([1]), 50, stop_ids=(), output_kind=kind)
    engine.step()
    for length in lengths:
        engine.add(engine.prompt([2] * length), 1)
    return [len(engine.step().tokens) for _ in range(3)]


@pytest.mark.parametrize("kind", [RequestOutputKind.DELTA, RequestOutputKind.CUMULATIVE])
def test_a_long_prompt_is_spread_over_short_steps_beside_a_stream(kind):
    assert step_sizes_after_arrivals(kind, [1500]) == [640, 640, 223]


@pytest.mark.parametrize(
    "length, sizes", [(1000, [1001, 1, 1]), (1500, [1024, 478, 1]), (100, [101, 1, 1])]
)
def test_without_a_stream_a_prompt_is_cut_only_to_save_padding(length, sizes):
    assert step_sizes_after_arrivals(RequestOutputKind.FINAL_ONLY, [length]) == sizes


def test_a_long_queue_gets_longer_steps():
    assert step_sizes_after_arrivals(RequestOutputKind.DELTA, [200] * 15)[0] == 1024
