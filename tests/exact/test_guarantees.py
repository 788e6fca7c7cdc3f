"""`batch_invariant=True` from end to end, on a CPU: the same bits alone, scored and trained."""

import jax.numpy as jnp
import numpy as np
import pytest

from jaxserve import LLM, BeamSearchParams, SamplingParams
from jaxserve.config import EngineConfig
from tests.engines import DRAFTS, id_prompt, only_pages, preempting
from tests.exact.guarantees import (
    EXACT,
    FILTERS,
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
from tests.tiny import make_checkpoint, reference_logprobs

SIZES = dict(block_size=16, num_gpu_blocks_override=256, max_model_len=640)
SIZES |= dict(max_num_batched_tokens=64, max_num_seqs=16)
PROMPTS = nested_prompts(6, system=260, longest=545)
TOKENS = 12


def wide(*values):
    return pytest.param(*values, marks=pytest.mark.wide)


@pytest.fixture
def llm(borrow, tiny_checkpoint):
    return borrow(tiny_checkpoint, dtype="float32", **SIZES, **EXACT)


# float32 shows a sum in another order, and bfloat16 a rounding that was skipped.
@pytest.mark.parametrize(
    "family, dtype, options, tolerance",
    [
        ("llama", "float32", {}, 1e-4),
        wide("qwen2", "bfloat16", dict(kv_cache_dtype="fp8"), None),
        wide("gemma3_text", "bfloat16", {}, 0.04),
        wide("qwen3_moe", "float32", {}, 1e-4),
        wide("qwen3_moe", "bfloat16", dict(quantization="fp8"), None),
    ],
)
def test_the_same_bits_alone_scored_and_trained(
    borrow, tiny_checkpoint, tmp_path, family, dtype, options, tolerance
):
    folder = tiny_checkpoint if family == "llama" else make_checkpoint(tmp_path, family)
    llm = borrow(folder, dtype=dtype, **SIZES, **EXACT, **options)
    crowd, alone = crowd_and_alone(llm, PROMPTS, TOKENS)
    assert bits(alone) == bits(crowd)
    np.testing.assert_array_equal(scored(llm, crowd), sampled(crowd))

    # As a trainer has them: in float32, and between two values of the engine's dtype.
    weights = {name: np.float32(tensor) for name, tensor in llm.get_weights().items()}
    if dtype == "bfloat16":
        weights = {name: tensor * np.float32(1.0005) for name, tensor in weights.items()}
    pages = dict(kv_cache_dtype=options.get("kv_cache_dtype", "auto"))
    arguments = llm.model_config, weights, crowd[2:5]
    logprobs, gradients = trained(*arguments, dtype=dtype, batch_invariant=True, **pages)
    np.testing.assert_array_equal(logprobs, sampled(crowd[2:5]))

    if tolerance:
        plain, reference = trained(*arguments, dtype=jnp.float32, **pages)
        assert (plain != logprobs).any()
        assert gradient_error(gradients, reference) < tolerance


def test_without_the_option_the_bits_differ(tiny_llm):
    crowd, alone = crowd_and_alone(tiny_llm, PROMPTS, TOKENS)
    assert bits(alone) != bits(crowd)
    gaps = abs(scored(tiny_llm, crowd, temperature=1) - sampled(crowd))
    assert 0 < gaps.max() < 1e-3


def test_the_bits_are_those_of_the_right_model(llm, tiny_checkpoint):
    prompt = PROMPTS[0]["prompt_token_ids"]
    for temperature in (1, 0.5, 1):  # Cached pages keep scores, which must not cross over.
        (score,) = llm.score_continuations([prompt[:1]], [prompt[1:]], temperature=temperature)
        table = reference_logprobs(tiny_checkpoint, prompt)[:-1] / temperature
        table -= np.logaddexp.reduce(table, axis=1, keepdims=True)
        np.testing.assert_allclose(score.logprobs, table[range(len(table)), prompt[1:]], atol=1e-3)


def test_preemption_changes_no_bit(llm):
    wanted = roll_out(llm, PROMPTS, 40)
    llm.reset_prefix_cache()
    with only_pages(llm, 42), preempting(llm):
        assert bits(roll_out(llm, PROMPTS, 40)) == bits(wanted)


@pytest.mark.wide
def test_the_options_of_other_requests_change_no_bit(borrow, tiny_checkpoint):
    """They switch on stages of the sampler. Processed logprobs show whatever those do to a row."""
    options = SIZES | EXACT | dict(logprobs_mode="processed_logprobs")
    llm = borrow(tiny_checkpoint, dtype="float32", **options)
    others = [
        dict(temperature=0),
        dict(logprobs=5, top_k=100),
        dict(logit_bias={9: 2.0}, bad_words=["the"], presence_penalty=0.3),
        dict(logits_processors=[lambda _, logits: -logits], top_k=200, top_p=0.8),
    ]
    common = dict(seed=0, max_tokens=TOKENS, ignore_eos=True, logprobs=0, temperature=0.7)
    params = [SamplingParams(**common | own) for own in FILTERS + others]
    prompts = [id_prompt(9, seed) for seed in range(len(params))]
    crowd = llm.generate(prompts, params, False)
    alone = [llm.generate(*pair, False)[0] for pair in zip(prompts, params, strict=True)]
    assert bits(alone) == bits(crowd)
    np.testing.assert_array_equal(scored(llm, crowd[:1]), sampled(crowd[:1]))
    np.testing.assert_array_equal(scored(llm, crowd[4:5], temperature=0), sampled(crowd[4:5]))


@pytest.mark.wide
def test_beams_have_the_same_bits_in_a_crowd(llm):
    crowd = llm.beam_search(PROMPTS[:4], BeamSearchParams(3, 8))
    llm.reset_prefix_cache()
    (alone,) = llm.beam_search(PROMPTS[1:2], BeamSearchParams(3, 8))
    found, wanted = ([(b.tokens, b.cum_logprob) for b in o.sequences] for o in (alone, crowd[1]))
    assert found == wanted


@pytest.mark.wide
def test_an_engine_of_other_sizes_gives_the_same_bits(llm, borrow, tiny_checkpoint):
    sizes = dict(block_size=64, max_num_seqs=1, max_num_batched_tokens=100, max_model_len=999)
    other = borrow(tiny_checkpoint, dtype="float32", **SIZES | sizes, **EXACT)
    assert bits(roll_out(other, PROMPTS, TOKENS)) == bits(roll_out(llm, PROMPTS, TOKENS))


@pytest.mark.wide
def test_speculation_changes_no_bit(llm, borrow, tiny_checkpoint):
    drafting = borrow(tiny_checkpoint, dtype="float32", **SIZES, **EXACT, **DRAFTS)
    # With two tokens to choose from, many drafts are right. Some answers cross position 256.
    prompts = nested_prompts(4, system=210, longest=250)
    found, steps = [], []
    for engine in (llm, drafting):
        before = engine.stats().steps
        found.append(bits(roll_out(engine, prompts, 60, allowed_token_ids=[20, 21])))
        steps.append(engine.stats().steps - before)
    assert found[0] == found[1]
    assert steps[1] < steps[0]


@pytest.mark.wide
def test_images_change_no_bit(borrow, tmp_path):
    folder = make_checkpoint(tmp_path, "qwen3_vl")
    assert_images_change_no_bit(borrow(folder, dtype="float32", **SIZES, **EXACT))


@pytest.mark.parametrize("other", [dict(enable_lora=True), dict(tensor_parallel_size=2)])
def test_options_that_round_by_the_batch_are_refused(tiny_checkpoint, other):
    with pytest.raises(ValueError, match=f"batch_invariant=True .* with {next(iter(other))}"):
        LLM(tiny_checkpoint, devices="cpu", batch_invariant=True, **other)


def test_vllm_s_variable_sets_the_default(monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    assert EngineConfig.from_options("model").batch_invariant
    assert not EngineConfig.from_options("model", batch_invariant=False).batch_invariant


@pytest.mark.parametrize("temperature", [0.5, -1, float("nan"), "1", True])
def test_a_temperature_that_cannot_be_scored_is_refused(tiny_llm, temperature):
    cause = "needs logprobs_mode" if temperature == 0.5 else "temperature must be"
    with pytest.raises(ValueError, match=cause):
        tiny_llm.score_continuations([[9]], [[10]], temperature=temperature)
