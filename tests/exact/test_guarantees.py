"""`batch_invariant=True` from end to end, on a CPU: the same bits alone, scored and trained."""

import jax.numpy as jnp
import numpy as np
import pytest

from tests.engines import DRAFTS, only_pages, preempting
from tests.exact.guarantees import (
    EXACT,
    bits,
    gradient_error,
    nested_prompts,
    roll_out,
    sampled,
    scored,
    trained,
)
from tests.tiny import make_checkpoint, reference_logprobs

SIZES = dict(block_size=16, num_gpu_blocks_override=256, max_model_len=640)
SIZES |= dict(max_num_batched_tokens=64, max_num_seqs=16)
PROMPTS = nested_prompts(6, system=260, longest=545)
TOKENS = 12


def wide(*values):
    return pytest.param(*values, marks=pytest.mark.wide)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory, tiny_checkpoint):
    made = {"llama": tiny_checkpoint}

    def folder(family):
        if family not in made:
            made[family] = make_checkpoint(tmp_path_factory.mktemp(family), family)
        return made[family]

    return folder


def crowd_and_alone(llm, prompts=PROMPTS):
    crowd = roll_out(llm, prompts, TOKENS, n=2)
    llm.reset_prefix_cache()
    return crowd, [roll_out(llm, prompts, TOKENS, [index])[0] for index in range(len(prompts))]


@pytest.mark.parametrize(
    "family, dtype, options",
    [
        ("llama", "float32", {}),
        wide("qwen2", "bfloat16", dict(kv_cache_dtype="fp8")),
        wide("gemma3_text", "bfloat16", {}),
        wide("qwen3_moe", "float32", {}),
        wide("qwen3_moe", "bfloat16", {}),
        wide("qwen3_moe", "bfloat16", dict(quantization="fp8")),
    ],
)
def test_the_same_bits_alone_scored_and_trained(borrow, checkpoint, family, dtype, options):
    llm = borrow(checkpoint(family), dtype=dtype, **SIZES, **EXACT, **options)
    crowd, alone = crowd_and_alone(llm)
    assert list(map(bits, alone)) == list(map(bits, crowd))
    wanted = np.stack(list(map(sampled, crowd)))
    np.testing.assert_array_equal(scored(llm, crowd), wanted)

    # As a trainer has them: in float32, and between two values of the engine's dtype.
    weights = {name: np.float32(tensor) for name, tensor in llm.get_weights().items()}
    if dtype == "bfloat16":
        weights = {name: tensor * np.float32(1.0005) for name, tensor in weights.items()}
    pages = dict(kv_cache_dtype=options.get("kv_cache_dtype", "auto"))
    arguments = llm.model_config, weights, crowd[2:5]
    logprobs, gradients = trained(*arguments, dtype=dtype, batch_invariant=True, **pages)
    np.testing.assert_array_equal(logprobs, wanted[2:5])

    plain, reference = trained(*arguments, dtype=jnp.float32, **pages)
    assert (plain != logprobs).any()
    assert gradient_error(gradients, reference) < (1e-4 if dtype == "float32" else 1)


def test_the_bits_are_those_of_the_right_model(borrow, tiny_checkpoint):
    llm = borrow(tiny_checkpoint, dtype="float32", **SIZES, **EXACT)
    prompt = PROMPTS[0]["prompt_token_ids"]
    for temperature in (1, 0.5, 1):  # Cached pages keep scores, which must not cross over.
        (score,) = llm.score_continuations([prompt[:1]], [prompt[1:]], temperature=temperature)
        table = reference_logprobs(tiny_checkpoint, prompt)[:-1] / temperature
        table -= np.logaddexp.reduce(table, axis=1, keepdims=True)
        np.testing.assert_allclose(score.logprobs, table[range(len(table)), prompt[1:]], atol=1e-3)


def test_preemption_changes_no_bit(borrow, tiny_checkpoint):
    llm = borrow(tiny_checkpoint, dtype="float32", **SIZES, **EXACT)
    wanted = roll_out(llm, PROMPTS, 40)
    llm.reset_prefix_cache()
    with only_pages(llm, 42), preempting(llm):
        assert list(map(bits, roll_out(llm, PROMPTS, 40))) == list(map(bits, wanted))


@pytest.mark.wide
@pytest.mark.parametrize(
    "options",
    [dict(block_size=64, max_num_seqs=1, max_num_batched_tokens=100, max_model_len=999), DRAFTS],
    ids=["other sizes", "drafts"],
)
def test_another_engine_gives_the_same_bits(borrow, tiny_checkpoint, options):
    first = borrow(tiny_checkpoint, dtype="float32", **SIZES, **EXACT)
    second = borrow(tiny_checkpoint, dtype="float32", **SIZES | options, **EXACT)
    found, wanted = (roll_out(llm, PROMPTS, 40) for llm in (second, first))
    assert list(map(bits, found)) == list(map(bits, wanted))


def test_without_the_option_the_bits_differ(tiny_llm):
    crowd, alone = crowd_and_alone(tiny_llm)
    assert list(map(bits, alone)) != list(map(bits, crowd))
