"""`token_logprobs` with images and with the exact forward pass: gradients, memory and refusals."""

import jax
import numpy as np
import pytest
import torch
import transformers

from jaxserve import training
from jaxserve.models.weights.checkpoint import Checkpoint
from jaxserve.ops.backend import Backend
from jaxserve.training import token_logprobs
from tests.engines import ROOMY
from tests.exact.guarantees import image_prompts
from tests.ops.kernels import lowers_for_cuda
from tests.tiny import make_checkpoint
from tests.trainer.conftest import stored
from tests.vision.reference import IMAGE, qwen3_inputs, qwen_inputs

ANSWER = [70, 71, 72, 73]


def transformers_inputs(folder, family, prompt):
    images = prompt["multi_modal_data"]["image"]
    if family == "qwen3_vl":
        text = transformers.AutoTokenizer.from_pretrained(folder).decode(prompt["prompt_token_ids"])
        return qwen3_inputs(folder, text, image=images)
    return qwen_inputs(folder, prompt["prompt_token_ids"], image=images)


@pytest.mark.wide
@pytest.mark.parametrize("family, exact", [("qwen2_5_vl", False), ("qwen3_vl", True)])
def test_values_and_gradients_with_images_are_those_of_transformers(
    borrow, tmp_path, family, exact
):
    folder = make_checkpoint(tmp_path, family)
    llm = borrow(folder, **ROOMY)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    prompts = image_prompts()[:3]
    tokens = np.zeros((3, 80), np.int32)
    expected = np.zeros(tokens.shape, np.float32)
    for row, prompt in enumerate(prompts):
        ids, inputs = transformers_inputs(folder, family, prompt)
        ids = torch.tensor([ids + ANSWER])
        inputs["mm_token_type_ids"] = (ids == IMAGE).int()
        table = model(input_ids=ids, **inputs).logits[0, :-1].log_softmax(-1)
        answer = table[range(-len(ANSWER), 0), ANSWER]
        answer.sum().backward()
        tokens[row, : ids.shape[1]] = ids[0]
        expected[row, ids.shape[1] - len(ANSWER) : ids.shape[1]] = answer.detach()

    def objective(weights, images):
        options = dict(images=images, batch_invariant=exact)
        found = token_logprobs(llm.model_config, weights, tokens, **options) * (expected != 0)
        return found.sum(), found

    weights = llm.get_weights()
    images = llm.batch_images(prompts, tokens.shape[1])
    gradients, found = jax.jit(jax.grad(objective, has_aux=True))(weights, images)
    np.testing.assert_allclose(found, expected, atol=1e-3)
    published = llm._engine.runner.blueprint.published_name
    for name, parameter in model.named_parameters():
        np.testing.assert_allclose(
            gradients[published(name)], parameter.grad, atol=2e-3, err_msg=name
        )

    with pytest.raises(ValueError, match="length must hold the longest prompt"):
        llm.batch_images(prompts, 20)
    with pytest.raises(ValueError, match="images is for tokens of"):
        token_logprobs(llm.model_config, weights, tokens[:2], images=images)


def test_a_model_without_a_tower_has_no_images(tiny_llm):
    with pytest.raises(ValueError, match="needs a model that takes images"):
        tiny_llm.batch_images(["one"], 8)


@pytest.mark.wide
def test_the_memory_of_a_step_is_linear_in_the_length(tiny_checkpoint):
    config = Checkpoint.open(tiny_checkpoint).config

    @jax.jit
    @jax.value_and_grad
    def step(weights, tokens):
        return token_logprobs(config, weights, tokens, chunk_size=64, batch_invariant=True).sum()

    def needs(length):
        lowered = step.lower(stored(tiny_checkpoint), np.zeros((1, length), np.int32))
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert needs(8192) < 4.5 * needs(2048)


@pytest.mark.wide
def test_a_step_with_the_hopper_kernels_lowers_for_cuda(tmp_path, monkeypatch):
    folder = make_checkpoint(tmp_path, "qwen3", head_dim=64, intermediate_size=128)
    config = Checkpoint.open(folder).config
    monkeypatch.setattr(training, "_exact_backend", lambda *_: Backend("hopper", 132, exact=True))

    def loss(weights, tokens):
        return token_logprobs(config, weights, tokens, dtype="bfloat16", batch_invariant=True).sum()

    assert lowers_for_cuda(jax.value_and_grad(loss), stored(folder), np.zeros((3, 101), np.int32))
