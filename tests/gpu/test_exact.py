"""`batch_invariant=True` on a Hopper GPU: the same bits alone, in a crowd, scored and trained."""

import contextlib
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.shapes import random_llm, realistic_weights
from jaxserve import LLM
from tests.engines import DRAFTS, only_pages, preempting
from tests.exact.guarantees import (
    EXACT,
    assert_images_change_no_bit,
    bits,
    crowd_and_alone,
    gradient_error,
    nested_prompts,
    roll_out,
    sampled,
    scored,
    trained,
)
from tests.gpu import test_engine, test_families
from tests.tiny import make_checkpoint

pytestmark = pytest.mark.gpu

TOKENS = 40
SIZES = dict(max_model_len=8192, max_num_seqs=256, max_num_batched_tokens=1024)
PROMPTS = nested_prompts(256, system=600, longest=8192 - TOKENS)
SHORT_PROMPTS = nested_prompts(6, system=260, longest=450)


class Run(NamedTuple):
    llm: LLM
    weights: dict[str, Any]
    crowd: list[Any]  # the outputs of all the prompts at once


@pytest.fixture(scope="module", autouse=True)
def hopper():
    if jax.devices()[0].compute_capability != "9.0":
        pytest.skip("needs a Hopper GPU")


def smollm(**options):
    return LLM(test_engine.MODEL, gpu_memory_utilization=0.15, **SIZES | EXACT | options)


@pytest.fixture(scope="module", params=["smollm", "7b"])
def run(request):
    with contextlib.ExitStack() as stack:
        if request.param == "smollm":
            llm = stack.enter_context(smollm())
            weights = jax.device_put(llm.get_weights())
        else:
            llm = stack.enter_context(
                random_llm("7b", gpu_memory_utilization=0.3, **SIZES, **EXACT)
            )
            weights = realistic_weights(llm.model_config, jnp.bfloat16)
            llm.load_weights(weights)
        crowd = roll_out(llm, PROMPTS, TOKENS)
        assert np.isfinite(sampled(crowd)).all() and len(np.unique(sampled(crowd))) > len(crowd)
        yield Run(llm, weights, crowd)


def assert_same(found, wanted):
    """Says where logprobs first differ."""
    rows, tokens = np.nonzero(found != wanted)
    assert not len(rows), (
        f"{len(rows)} of {found.size} differ, first at row {rows[0]}, token {tokens[0]}, "
        f"by {abs(found - wanted)[rows[0], tokens[0]]:g}"
    )


@pytest.mark.parametrize("rows, n", [(1, 1), (2, 1), (7, 1), (33, 1), (100, 1), (1, 8), (32, 8)])
def test_a_batch_changes_no_bit(run, rows, n):
    run.llm.reset_prefix_cache()
    for _ in ("computed", "cached"):
        outputs = roll_out(run.llm, PROMPTS, TOKENS, range(rows), n=n)
        assert_same(sampled(outputs), sampled(run.crowd[:rows]))
        assert bits(outputs) == bits(run.crowd[:rows])
    assert outputs[0].num_cached_tokens


def test_preemption_changes_no_bit(run):
    run.llm.reset_prefix_cache()
    with only_pages(run.llm, 64), preempting(run.llm):
        outputs = roll_out(run.llm, PROMPTS, TOKENS, range(4, 36))
    assert_same(sampled(outputs), sampled(run.crowd[4:36]))


def test_scoring_gives_the_sampled_logprobs(run):
    assert_same(scored(run.llm, run.crowd), sampled(run.crowd))


def test_the_trainer_gives_the_sampled_logprobs(run):
    outputs = run.crowd[3:5]  # The first fills the whole context, and the second is padded.
    run.llm.sleep(level=2)
    try:
        config = run.llm.model_config
        logprobs, _ = trained(config, run.weights, outputs, learns="norm", batch_invariant=True)
    finally:
        run.llm.wake_up()
        run.llm.load_weights(run.weights)
    assert_same(logprobs, sampled(outputs))


def test_gradients_are_as_close_to_float32_as_those_of_plain_bfloat16():
    with smollm() as llm:
        texts = [{"prompt": f"{question} Answer:"} for question in test_engine.QUESTIONS]
        outputs = roll_out(llm, texts, TOKENS)
        weights = {name: np.float32(tensor) for name, tensor in llm.get_weights().items()}
    arguments = llm.model_config, weights, outputs
    _, reference = trained(*arguments, dtype=jnp.float32)
    plain, plain_gradients = trained(*arguments, dtype=jnp.bfloat16)
    exact, exact_gradients = trained(*arguments, dtype=jnp.bfloat16, batch_invariant=True)
    errors = [gradient_error(found, reference) for found in (exact_gradients, plain_gradients)]
    print(f"worst tensor's gradient: off by {errors[0]:.4f}, in plain bfloat16 by {errors[1]:.4f}")
    assert_same(exact, sampled(outputs))
    assert (plain != exact).any() and abs(plain - exact).mean() < 0.1
    assert errors[0] <= 1.5 * errors[1]


def test_another_engine_with_drafts_gives_the_same_bits():
    found = []
    other = dict(block_size=16, max_num_seqs=8, max_num_batched_tokens=64, **DRAFTS)
    for options in ({}, other):
        with smollm(**options) as llm:
            found.append(roll_out(llm, SHORT_PROMPTS, 200, allowed_token_ids=[504, 3575]))
    assert_same(*map(sampled, found))


@pytest.mark.parametrize(
    "family, options",
    [
        ("qwen3_vl", {}),
        ("qwen3_5", {}),
        ("qwen3_moe", {}),
        ("qwen3_moe", dict(quantization="fp8")),
        ("gemma3_text", dict(kv_cache_dtype="fp8")),
    ],
)
def test_other_families(tmp_path, family, options):
    folder = make_checkpoint(tmp_path, family, **test_families.SHAPES[family])
    with LLM(folder, **test_families.OPTIONS | dict(max_model_len=1024), **EXACT, **options) as llm:
        crowd, alone = crowd_and_alone(llm, SHORT_PROMPTS, TOKENS)
        assert_same(sampled(alone), sampled(crowd))
        assert_same(scored(llm, crowd), sampled(crowd))
        if llm.model_config.vision:
            assert_images_change_no_bit(llm)
        weights = llm.get_weights()
    pages = dict(kv_cache_dtype=options.get("kv_cache_dtype", "auto"))
    logprobs, _ = trained(llm.model_config, weights, crowd, batch_invariant=True, **pages)
    assert_same(logprobs, sampled(crowd))


def test_without_the_option_the_bits_differ():
    with LLM(test_engine.MODEL, **test_engine.OPTIONS) as llm:
        crowd, alone = crowd_and_alone(llm, SHORT_PROMPTS, TOKENS)
        assert bits(alone) != bits(crowd)
        assert (scored(llm, crowd, temperature=1) != sampled(crowd)).any()
