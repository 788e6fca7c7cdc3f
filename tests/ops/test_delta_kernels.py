"""Gated DeltaNet's Hopper kernels: lowered, interpreted, compiled, and on the card."""

import re

import jax
import numpy as np
import pytest

from jaxserve.ops.backend import Backend
from jaxserve.ops.delta.inputs import DeltaInputs
from jaxserve.ops.delta.whole import ExactDelta
from jaxserve.ops.norm import Norm
from tests.ops import test_attention_compiles as compiler
from tests.ops.delta_cases import Driver, Heads, Run, by_token, random_inputs, with_other_tokens
from tests.ops.kernels import interpreted, lowers_for_cuda, needs_interpreter, on_hopper

HOPPER = Backend("hopper", multiprocessors=132)
EXACT = Backend("hopper", multiprocessors=132, exact=True)
SMALL_CARD = Backend("hopper", multiprocessors=1)  # Even two runs are many, and share a worker.
QWEN_9B = Heads(16, 32)


def check(spec, driver, *runs):
    """Each token's error, against its size, is a few roundings to bfloat16."""
    sequences = {id(run.sequence): run.sequence for run in runs}
    references = {key: by_token(spec, sequence) for key, sequence in sequences.items()}
    for found, run in zip(driver.step(*runs), runs, strict=True):
        wanted = references[id(run.sequence)][run.start :][: run.count]
        errors = np.linalg.norm(found - wanted, axis=1) / np.linalg.norm(wanted, axis=1)
        assert errors.max() < 0.02, f"{run.count} tokens from {run.start} err by {errors}"


def check_every_kind_of_run(spec, backend, page, dtype="bfloat16"):
    first, second = (random_inputs(spec, 4 * page, dtype, seed) for seed in range(2))
    driver = Driver(spec, backend, page, dtype, tokens=3 * page + 8, rows=16)
    check(spec, driver, Run(2, second, 0, 1), Run(0, first, 0, 3 * page + 2, drafts=4))
    # Drafts completed a page, and the next token folds it.
    check(spec, driver, Run(0, first, 3 * page + 1, 1), Run(2, second, 1, page - 2))
    other = with_other_tokens(spec, first, 3 * page, seed=2)
    driver.copy(0, 1)
    check(spec, driver, Run(1, other, 3 * page, 6), Run(2, second, page - 1, 1))
    check(spec, driver, Run(1, other, 3 * page + 6, 1), Run(2, second, page, 1))


def check_drafts_that_are_taken_back(spec, backend, page):
    wrong = random_inputs(spec, 2 * page, "bfloat16")
    right = with_other_tokens(spec, wrong, page - 2, seed=1)
    driver = Driver(spec, backend, page, "bfloat16", tokens=page + 8, rows=2)
    check(spec, driver, Run(1, wrong, 0, page + 3, drafts=5))
    check(spec, driver, Run(1, right, page - 2, 1))
    check(spec, driver, Run(1, right, page - 1, 4, drafts=3))
    check(spec, driver, Run(1, right, page + 1, 1))


def check_same_bits(spec, backend, page, cuts):
    sequence, other = (random_inputs(spec, cuts[-1], "bfloat16", seed) for seed in range(2))
    alone = Driver(spec, backend, page, "bfloat16", tokens=cuts[-1], rows=1)
    (whole,) = alone.step(Run(0, sequence, 0, cuts[-1]))
    crowd = Driver(spec, backend, page, "bfloat16", tokens=cuts[-1] + 16, rows=16)
    for step, (start, stop) in enumerate(zip([0, *cuts], cuts, strict=False)):
        _, found = crowd.step(Run(3, other, step, 1), Run(1, sequence, start, stop - start))
        np.testing.assert_array_equal(found, whole[start:stop])


def arguments(spec, driver):
    return driver.arguments([Run(0, random_inputs(spec, 1, "bfloat16"), 0, 1)])


def test_both_kernels_lower_for_cuda():
    driver = Driver(QWEN_9B, HOPPER, 32, "bfloat16", tokens=64, rows=64, states=1)
    assert lowers_for_cuda(driver.program, *arguments(QWEN_9B, driver))


@pytest.mark.wide
def test_the_trainer_s_exact_form_lowers_for_cuda():
    def mix(arrays, scale):
        return ExactDelta(50, EXACT)(DeltaInputs(*arrays, Norm(scale, 1e-6)), None)

    *arrays, norm = random_inputs(QWEN_9B, 100, "bfloat16")
    assert lowers_for_cuda(mix, arrays, norm.scale)


@needs_interpreter
def test_both_kernels_in_the_interpreter(capsys):
    with interpreted():
        check_every_kind_of_run(Heads(4, 4), SMALL_CARD, page=16)
    assert "RACE DETECTED" not in capsys.readouterr().out


@needs_interpreter
def test_drafts_in_the_interpreter_with_two_values_for_a_key():
    with interpreted(detect_races=False):
        check_drafts_that_are_taken_back(Heads(4, 8), SMALL_CARD, page=16)


@needs_interpreter
def test_exact_bits_in_the_interpreter():
    with interpreted(detect_races=False):
        check_same_bits(Heads(1, 1), EXACT, page=32, cuts=[31, 32, 40])


@compiler.pytestmark
@pytest.mark.parametrize(
    ("spec", "page", "tokens", "rows", "kernels"),
    [
        (QWEN_9B, 32, 1, 1, 3),
        (QWEN_9B, 32, 8192, 256, 3),
        (Heads(16, 48), 64, 256, 256, 3),
        (Heads(2, 8), 16, 256, 256, 2),  # The rings' kernel takes key heads in fours.
    ],
)
def test_the_kernels_compile_and_no_state_is_copied(spec, page, tokens, rows, kernels):
    driver = Driver(spec, HOPPER, page, "bfloat16", tokens, rows, states=1)
    *others, cache = jax.eval_shape(lambda *given: given, *arguments(spec, driver))
    cache = tuple(buffer.update(shape=(4000, *buffer.shape[1:])) for buffer in cache)
    card = compiler.CARDS["sm_90"]
    compiled = compiler.compile_on(driver.program, (*others, cache), *card, donated=3)
    assert not re.search(r"\[4000,\S* copy\(", compiled.as_text())
    assert compiled.as_text().count('custom_call_target="mosaic_gpu') == kernels


@on_hopper
@pytest.mark.parametrize(
    ("spec", "page", "dtype"),
    [(QWEN_9B, 32, "bfloat16"), (Heads(16, 48), 64, "float16"), (Heads(2, 2), 16, "bfloat16")],
)
def test_on_the_card(spec, page, dtype):
    check_every_kind_of_run(spec, SMALL_CARD, page, dtype)


@on_hopper
def test_drafts_on_the_card():
    check_drafts_that_are_taken_back(QWEN_9B, SMALL_CARD, page=32)


@on_hopper
def test_a_crowd_on_the_card():
    """Every place in a page, and more runs than there are thread blocks for a head."""
    sequence = random_inputs(QWEN_9B, 104, "bfloat16")
    driver = Driver(QWEN_9B, HOPPER, 32, "bfloat16", tokens=5120, rows=128, states=100)
    check(QWEN_9B, driver, *(Run(row, sequence, 0, row + 1) for row in range(100)))
    for step in range(1, 4):
        check(QWEN_9B, driver, *(Run(row, sequence, row + step, 1) for row in range(100)))


@on_hopper
def test_on_the_card_only_exact_bits_repeat():
    cuts = [*range(1, 70), 100, 333, 334, 500]
    check_same_bits(QWEN_9B, EXACT, 32, cuts)
    with pytest.raises(AssertionError):
        check_same_bits(QWEN_9B, HOPPER, 32, cuts)
