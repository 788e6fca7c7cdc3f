"""`kv_cache_dtype="fp8"`, against transformers with its keys and values rounded likewise."""

import types

import numpy as np
import pytest
import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from jaxserve import LLM, SamplingParams
from jaxserve.ops.attention import kv
from jaxserve.ops.backend import Backend
from jaxserve.training import token_logprobs
from tests.engines import ROOMY, id_prompt
from tests.tiny import make_checkpoint, reference_logprobs


def rounded_attention(module, query, key, value, *arguments, **options):
    key, value = (x.to(torch.float8_e4m3fn).to(x.dtype) for x in (key, value))
    return sdpa_attention_forward(module, query, key, value, *arguments, **options)


def rounded_logprobs(folder, tokens):
    transformers.AttentionInterface.register("fp8_pages", rounded_attention)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="fp8_pages"
    )
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0].log_softmax(-1).numpy()


@pytest.mark.parametrize("family", ["llama", pytest.param("qwen3_5_text", marks=pytest.mark.wide)])
def test_logprobs_are_those_of_rounded_keys_and_values(borrow, tmp_path, family):
    folder = make_checkpoint(tmp_path, family)
    llm = borrow(folder, kv_cache_dtype="fp8_e4m3", **ROOMY)
    # The second sample copies a page that is partly filled.
    params = SamplingParams(n=2, seed=0, max_tokens=8, ignore_eos=True, logprobs=0)
    (output,) = llm.generate(id_prompt(70), params, use_tqdm=False)
    rows = [output.prompt_token_ids + sample.token_ids for sample in output.outputs]
    trained = token_logprobs(
        llm.model_config, llm.get_weights(), np.array(rows), kv_cache_dtype="fp8"
    )
    for tokens, sample, in_trainer in zip(rows, output.outputs, trained, strict=True):
        own = range(69, 77), sample.token_ids
        rounded = rounded_logprobs(folder, tokens)[own]
        np.testing.assert_allclose(sample.logprobs.values, rounded, atol=1e-3)
        np.testing.assert_allclose(in_trainer[70:], rounded, atol=1e-3)
        assert abs(reference_logprobs(folder, tokens)[own] - rounded).max() > 0.01


def test_the_same_memory_holds_about_twice_the_pages(tiny_checkpoint):
    def pages(kind):
        sizes = dict(kv_cache_memory_bytes=2**22, max_model_len=64, dtype="bfloat16")
        with LLM(tiny_checkpoint, devices="cpu", kv_cache_dtype=kind, **sizes) as llm:
            return llm._engine.runner.geometry.pages

    assert 1.9 < pages("fp8") / pages("auto") <= 2  # A page also holds its tokens' ids.


def test_numbers_beyond_the_range_are_clipped():
    stored = kv.stored(np.float32([1e4, -np.inf, 0.3]), kv.FP8)
    assert np.float32(stored).tolist() == [448, -448, 0.3125]


@pytest.mark.parametrize(
    "option", [dict(kv_cache_dtype="fp8_e5m2"), dict(calculate_kv_scales=True)]
)
def test_other_kinds_of_pages_are_refused(tiny_checkpoint, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        LLM(tiny_checkpoint, devices="cpu", **option)


@pytest.mark.parametrize(
    "name, option", [("kv_cache_dtype", dict(page_dtype=kv.FP8)), ("batch_inv", dict(exact=True))]
)
def test_an_older_card_is_refused(name, option, monkeypatch):
    monkeypatch.setattr("jaxserve.ops.backend.has_triton", lambda: True)
    card = types.SimpleNamespace(platform="gpu", compute_capability="8.0", device_kind="A100")
    with pytest.raises(ValueError, match=name):
        Backend.choose("auto", card, "bfloat16", 128, 7, **option)
