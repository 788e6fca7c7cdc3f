"""`quantization="fp8"` with the engine's other features, against FP8 as PyTorch computes it."""

import logging
import math

import jax
import ml_dtypes
import numpy as np
import pytest
import torch

from jaxserve import LLM, SamplingParams
from jaxserve.ops.fp8.quantized import FP8 as E4M3
from tests.engine.test_speculation import COMMON, accepting
from tests.engines import DRAFTS, id_prompt
from tests.fp8.reference import (
    FP8,
    assert_matches,
    gap,
    held_bits,
    is_product,
    rounded,
    scored,
    stored,
    torch_logprobs,
    wide,
)
from tests.lora.reference import Adapted
from tests.tiny import make_checkpoint, reference_model
from tests.trainer.test_updates import compiling_nothing
from tests.vision import reference as pictures
from tests.vision import test_engine as vision


@pytest.mark.parametrize("family", ["qwen2", wide("gemma3_text"), wide("qwen3_5_moe_text")])
def test_logprobs_are_those_of_the_rounded_model(borrow, tiny, family):
    assert_matches(scored(borrow(tiny(family), **FP8)), tiny(family))


def test_get_weights_gives_the_rounded_values_which_load_back_unchanged(borrow, tiny):
    llm = borrow(tiny(), **FP8)
    weights = llm.get_weights()
    for name, tensor in stored(tiny()).items():
        is_rounded = is_product(name) and name.endswith("weight")
        expected = rounded(torch.tensor(tensor)).numpy() if is_rounded else tensor
        np.testing.assert_array_equal(weights[name], expected, strict=True)
    before = scored(llm)
    llm.load_weights(weights)
    assert scored(llm) == before


@pytest.mark.parametrize(
    ("family", "devices", "as_on_a_gpu"),
    [("qwen2", 1, True), wide("qwen2", 1, False), wide("qwen3_moe", 2, True)],
)
def test_updates_give_the_bits_of_a_fresh_engine_and_compile_nothing(
    tiny, family, devices, as_on_a_gpu
):
    options = dict(FP8, devices="cpu", dtype="bfloat16", tensor_parallel_size=devices)
    with LLM(tiny(family, 1), **options) as fresh:
        wanted = held_bits(fresh), scored(fresh)
    tensors = stored(tiny(family, 1))
    with LLM(tiny(family), **options) as llm:
        engine = llm._engine
        engine.store.in_host_memory = not as_on_a_gpu
        sources = [
            {name: torch.tensor(x).bfloat16() for name, x in tensors.items()},
            jax.device_put(tensors, engine.runner.executor.sharding),  # float32, cast on the device
        ]
        assert held_bits(llm) != wanted[0] and scored(llm) != wanted[1]
        llm.load_weights(sources[0])  # A CPU compiles a program at its first use.
        llm.load_weights(sources[1])
        llm.sleep(2)
        llm.wake_up()
        with compiling_nothing():
            for source in sources:
                llm.sleep(2)
                llm.wake_up()
                llm.load_weights(source)
                assert (held_bits(llm), scored(llm)) == wanted
            held = jax.tree.leaves(engine.store.leaves)
            llm.sleep(1)
            assert all(array.is_deleted() for array in held)
            llm.wake_up()
            assert (held_bits(llm), scored(llm)) == wanted


def test_the_plan_and_the_log_count_what_is_held(tiny, caplog):
    with caplog.at_level(logging.INFO, "jaxserve"), LLM(tiny(), devices="cpu", **FP8) as llm:
        claimed = llm.memory_plan.claims["weights"]
        held = jax.tree.leaves(llm._engine.store.leaves)
        assert sum(array.dtype == E4M3 for array in held) == 8
    expected = 0
    for name, tensor in stored(tiny()).items():
        is_rounded = is_product(name) and name.endswith("weight")
        expected += tensor.size + 4 * len(tensor) if is_rounded else tensor.nbytes
    assert claimed == expected
    assert "8 weights are in FP8" in caplog.text and "Plain XLA" in caplog.text


@pytest.mark.wide
def test_tensor_parallelism(borrow, tiny):
    llm = borrow(tiny(), tensor_parallel_size=4, **FP8)  # Four must repeat the two KV heads.
    assert_matches(scored(llm), tiny())


@pytest.mark.wide
def test_an_unmerged_adapter_is_added_to_the_rounded_weight(borrow, tiny, tmp_path):
    adapter = Adapted(tiny(), tmp_path, seed=1)
    llm = borrow(tiny(), enable_lora=True, max_lora_rank=4, **FP8)
    assert_matches(scored(llm), tiny())

    # The adapter reads the rounded input, and is not rounded itself.
    model = reference_model(tiny())
    merged = dict(adapter.model.merge_and_unload().named_parameters())
    changes = {name: merged[name] - weight for name, weight in model.named_parameters()}
    results = scored(llm, lora_request=adapter.request)
    assert gap(results, lambda tokens: torch_logprobs(model, tokens, changes=changes)) < 1e-3
    assert gap(results, lambda tokens: torch_logprobs(model, tokens)) > 0.1


def test_an_adapter_is_not_merged_into_rounded_weights(borrow, tiny):
    module = "model.layers.0.mlp.up_proj"
    shapes = {f"{module}.lora_A.weight": (2, 64), f"{module}.lora_B.weight": (96, 2)}
    adapter = {name: np.ones(shape, np.float32) for name, shape in shapes.items()}
    with pytest.raises(ValueError, match=r"merge_lora cannot change .* FP8; use enable_lora"):
        borrow(tiny(), **FP8).merge_lora(adapter, {"lora_alpha": 2})


@pytest.mark.wide
def test_right_drafts_change_nothing(borrow, tiny):
    drafting = borrow(tiny(), **FP8, **DRAFTS)
    params = SamplingParams(**COMMON)
    with accepting(drafting):
        (found,) = drafting.generate(id_prompt(9), params)[0].outputs
    (wanted,) = borrow(tiny(), **FP8).generate(id_prompt(9), params)[0].outputs
    assert found.token_ids == wanted.token_ids
    assert np.median(np.abs(found.logprobs.values - wanted.logprobs.values)) < 1e-4


@pytest.mark.wide
def test_a_picture_goes_through_an_unrounded_tower(tmp_path):
    folder = make_checkpoint(tmp_path, "qwen2_5_vl")
    model = reference_model(folder)
    params = SamplingParams(max_tokens=1, prompt_logprobs=0)
    gaps = []
    with LLM(folder, devices="cpu", **FP8) as llm:
        for seed in range(5):
            prompt = vision.request([pictures.noise(56, 56, seed)])
            (output,) = llm.generate(prompt, params, use_tqdm=False)
            given = prompt["prompt_token_ids"], prompt["multi_modal_data"]["image"]
            tokens, inputs = pictures.qwen_inputs(folder, *given)
            inputs["mm_token_type_ids"] = (torch.tensor([tokens]) == pictures.IMAGE).int()
            found = output.prompt_logprobs.values[-1]
            with_fp8 = torch_logprobs(model, tokens, **inputs)[-1].item()
            without = torch_logprobs(model, tokens, lambda _: False, **inputs)[-1].item()
            gaps.append([abs(found - with_fp8), abs(found - without)])
    near, far = np.median(gaps, axis=0)
    assert near < 1e-3 and far > 1e-2


def test_random_weights_are_quantized_too(tiny):
    with LLM(tiny(), devices="cpu", load_format="dummy", dtype="bfloat16", **FP8) as llm:
        weight = llm.get_weights()["model.layers.0.mlp.up_proj.weight"]
    assert weight.dtype == ml_dtypes.bfloat16
    values = torch.tensor(weight.astype(np.float32))
    assert torch.equal(rounded(values), values)
    assert math.isclose(values.std(), 0.001 / 3**0.5, rel_tol=0.05)
