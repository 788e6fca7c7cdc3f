"""`batch_invariant=True` with Qwen3.5's recurrent layers, on a CPU."""

import numpy as np
import pytest

from jaxserve import LLM
from tests.engines import DRAFTS, only_pages, preempting
from tests.exact.guarantees import EXACT, TEMPERATURE, nested_prompts, roll_out, scored, trained
from tests.tiny import make_checkpoint, reference_logprobs

SIZES = dict(
    num_gpu_blocks_override=64, max_model_len=256, max_num_batched_tokens=50, max_num_seqs=4
)
PROMPTS = nested_prompts(5, system=70, longest=170)
TOKENS = 40


def draws(outputs):
    samples = [output.outputs[0] for output in outputs]
    return [sample.token_ids for sample in samples], [sample.logprobs.values for sample in samples]


@pytest.mark.wide
@pytest.mark.parametrize(
    ("family", "dtype", "options"),
    [
        ("qwen3_5_text", "float32", DRAFTS),
        ("qwen3_5_moe_text", "bfloat16", dict(kv_cache_dtype="fp8")),
    ],
)
def test_the_same_bits_alone_preempted_scored_and_trained(tmp_path, family, dtype, options):
    folder = make_checkpoint(tmp_path, family)
    with LLM(folder, devices="cpu", dtype=dtype, **SIZES, **EXACT, **options) as llm:
        with only_pages(llm, 10), preempting(llm):
            crowd = roll_out(llm, PROMPTS, TOKENS, n=2)
        llm.reset_prefix_cache()
        alone = [roll_out(llm, PROMPTS, TOKENS, [index])[0] for index in range(len(PROMPTS))]
        assert any(output.num_cached_tokens for output in alone)
        assert bool(llm.stats().drafted_tokens) == (options is DRAFTS)
        np.testing.assert_equal(draws(alone), draws(crowd))
        _, wanted = draws(crowd)
        np.testing.assert_array_equal(scored(llm, crowd), wanted)
        config = llm.model_config
        weights = {name: np.float32(tensor) for name, tensor in llm.get_weights().items()}

    if dtype == "float32":
        tokens = crowd[0].prompt_token_ids + crowd[0].outputs[0].token_ids
        table = reference_logprobs(folder, tokens)[-TOKENS - 1 : -1] / TEMPERATURE
        table -= np.logaddexp.reduce(table, axis=1, keepdims=True)
        np.testing.assert_allclose(wanted[0], table[range(TOKENS), tokens[-TOKENS:]], atol=1e-3)
    else:  # A trainer's weights lie between two values of the engine's dtype.
        weights = {name: tensor * np.float32(1.0005) for name, tensor in weights.items()}
    engine = dict(dtype=dtype, kv_cache_dtype=options.get("kv_cache_dtype", "auto"))
    logprobs, _ = trained(config, weights, crowd[1:3], batch_invariant=True, **engine)
    np.testing.assert_array_equal(logprobs, wanted[1:3])


def test_another_page_size_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"needs block_size=32 .* not block_size=16"):
        LLM(make_checkpoint(tmp_path, "qwen3_5_text"), devices="cpu", block_size=16, **EXACT)
