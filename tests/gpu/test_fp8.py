"""FP8 weights through whole engines on a GPU."""

import logging

import jax
import numpy as np
import pytest

from jaxserve import LLM, SamplingParams
from tests.fp8.reference import held_bits, publish, qwen_settings, stored, torch_logprobs
from tests.fp8.test_formats import is_weight
from tests.gpu import test_engine, test_families
from tests.tiny import make_checkpoint, reference_model
from tests.trainer.test_updates import compiling_nothing

pytestmark = pytest.mark.gpu

PARAMS = SamplingParams(seed=0, max_tokens=100, ignore_eos=True, logprobs=0, prompt_logprobs=0)
SMALL_EXPERTS = test_families.SHAPES["qwen3_moe"] | dict(num_experts=16, num_hidden_layers=2)


def assert_as_close_as_pytorch(llm, folder, **rounding):
    """Two implementations round few values alike, so each is compared with the unrounded model."""
    model = reference_model(folder)
    # A lone sequence decodes with a kernel of its own.
    for prompts in (test_engine.QUESTIONS[:1], test_engine.QUESTIONS[1:4]):
        ours = []
        theirs = []
        for output in llm.generate(prompts, PARAMS, use_tqdm=False):
            (sample,) = output.outputs
            tokens = output.prompt_token_ids + sample.token_ids
            exact = np.array(torch_logprobs(model, tokens, lambda _: False).tolist())
            ours += [*np.append(output.prompt_logprobs.values[1:], sample.logprobs.values) - exact]
            theirs += [*torch_logprobs(model, tokens, **rounding).tolist() - exact]
        error, allowed = np.abs(ours).mean(), np.abs(theirs).mean()
        print(f"{len(prompts)} prompts: off by {error:.4f}, PyTorch in FP8 by {allowed:.4f}")
        assert error < 1.5 * allowed


def test_real_weights(caplog):
    caplog.set_level(logging.INFO, "jaxserve")
    with LLM(test_engine.MODEL, quantization="fp8", **test_families.OPTIONS) as llm:
        on_hopper = jax.devices()[0].compute_capability == "9.0"
        assert ("the hopper kernels multiply them" in caplog.text) == on_hopper
        assert_as_close_as_pytorch(llm, test_engine.MODEL)


def test_experts_in_qwens_format(tmp_path):
    original = make_checkpoint(tmp_path / "original", "qwen3_moe", **SMALL_EXPERTS)
    folder, plain = publish(original, tmp_path, qwen_settings([128, 128]), (128, 128), is_weight)
    with LLM(folder, **test_families.OPTIONS) as llm:
        assert_as_close_as_pytorch(llm, plain, round_weights=False)


def test_an_update_gives_the_bits_of_a_fresh_engine_and_of_the_host(tmp_path):
    import torch

    folder = make_checkpoint(tmp_path, "qwen3_moe", **SMALL_EXPERTS)
    options = dict(test_families.OPTIONS, quantization="fp8")
    with LLM(folder, devices="cpu", **options) as on_host:
        wanted = held_bits(on_host)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tensors = stored(folder)
    from_torch = {name: torch.tensor(x).to(device, torch.bfloat16) for name, x in tensors.items()}
    with LLM(folder, **options) as llm:
        assert held_bits(llm) == wanted
        for source in (from_torch, jax.device_put(tensors)):
            llm.sleep(2)
            llm.wake_up()
            with compiling_nothing():
                llm.load_weights(source)
            assert held_bits(llm) == wanted
        llm.sleep(1)
        llm.wake_up()
        assert held_bits(llm) == wanted
