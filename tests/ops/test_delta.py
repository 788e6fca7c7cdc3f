"""Gated DeltaNet in XLA, against the rule applied token by token, and its contract of runs."""

import jax
import numpy as np
import pytest

from jaxserve.ops.backend import XLA, Backend
from jaxserve.ops.delta.runs import MOST_UNCERTAIN
from jaxserve.ops.delta.whole import WholeDelta
from tests.ops.delta_cases import SMALL, Driver, Run, by_token, random_inputs, with_other_tokens

PAGE = 16


@pytest.fixture(scope="module")
def driver():
    return Driver(SMALL, XLA, PAGE, "float32", tokens=192, rows=3)


def assert_right(found, run):
    wanted = by_token(SMALL, run.sequence)[run.start :][: run.count]
    np.testing.assert_allclose(found, wanted, atol=2e-4)


def test_runs_of_any_length_with_drafts_that_are_taken_back(driver):
    rng = np.random.default_rng(0)
    sequences = [random_inputs(SMALL, 200, "float32", seed) for seed in range(3)]
    starts = [0, 0, 0]
    for step in range(40):
        runs = []
        for state in rng.permutation(3)[: rng.integers(1, 4)]:
            drafts = rng.choice([0, 0, 3, MOST_UNCERTAIN])
            count = rng.choice([1, 1, 2, 7, PAGE, 45]) + drafts
            start = starts[state] if starts[state] + count <= 200 else 0
            runs.append(Run(state, sequences[state], start, count, drafts))
        for found, run in zip(driver.step(*runs), runs, strict=True):
            assert_right(found, run)
            end = run.start + run.count
            earliest = (end - run.drafts) // PAGE * PAGE
            start = rng.choice([earliest, end, end, rng.integers(earliest, end + 1)])
            starts[run.state] = start
            sequences[run.state] = with_other_tokens(SMALL, run.sequence, start, step + 3)


def test_a_copy_resumes_from_its_page_start_after_the_longest_run_of_drafts(driver):
    sequence = random_inputs(SMALL, 80, "float32")
    driver.step(Run(0, sequence, 0, 3 * PAGE - 1 + MOST_UNCERTAIN, MOST_UNCERTAIN))
    driver.copy(0, 3)
    fork = Run(3, with_other_tokens(SMALL, sequence, 2 * PAGE, 1), 2 * PAGE, 20)
    original = Run(0, sequence, 3 * PAGE + 5, 1)
    for found, run in zip(driver.step(fork, original), (fork, original), strict=True):
        assert_right(found, run)


def test_a_matrix_is_written_only_when_a_page_is_complete_and_certain(driver):
    sequence = random_inputs(SMALL, 40, "float32")
    driver.step(Run(1, sequence, 0, PAGE))
    before = [np.array(buffer) for buffer in driver.cache]
    driver.step(Run(1, sequence, PAGE, PAGE + 2, drafts=3))
    np.testing.assert_array_equal(driver.cache[0], before[0])
    driver.step(Run(1, sequence, 2 * PAGE - 1, 1))
    assert not np.array_equal(driver.cache[0][1], before[0][1])
    for buffer, old in zip(driver.cache, before, strict=True):  # Padding names state 0.
        np.testing.assert_array_equal(np.delete(buffer, 1, axis=0), np.delete(old, 1, axis=0))


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.wide)])
def test_exact_bits_depend_on_neither_batch_nor_chunking(dtype):
    exact = Backend(exact=True)
    sequence, other = (random_inputs(SMALL, 50, dtype, seed) for seed in range(2))
    alone = Driver(SMALL, exact, PAGE, dtype, tokens=1, rows=1)
    singly = [alone.step(Run(0, sequence, start, 1))[0] for start in range(50)]
    crowd = Driver(SMALL, exact, PAGE, dtype, tokens=64, rows=4)
    first = crowd.step(Run(0, other, 0, 5), Run(2, sequence, 0, 37))[1]
    second = crowd.step(Run(2, sequence, 37, 13), Run(0, other, 5, 30))[0]
    np.testing.assert_array_equal(np.concatenate(singly), np.concatenate([first, second]))


def test_whole_sequences_even_of_one_repeated_token():
    varied = random_inputs(SMALL, 150, "float32")
    # Equal keys, at full strength and with no decay, give the worst triangular system.
    logits = np.zeros_like(varied.logits) + np.float32([[9], [-9]])
    repeated = varied._replace(projected=varied.projected[:1].repeat(150, axis=0), logits=logits)
    both = varied._replace(
        projected=np.concatenate([varied.projected, repeated.projected]),
        logits=np.concatenate([varied.logits, repeated.logits]),
    )
    found, _ = jax.jit(lambda: WholeDelta(150)(both, None))()
    wanted = np.concatenate([by_token(SMALL, varied), by_token(SMALL, repeated)])
    np.testing.assert_allclose(found, wanted, atol=2e-4)
