import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
import transformers

from jaxserve.models.weights.checkpoint import Checkpoint
from jaxserve.training import token_logprobs
from tests.tiny import make_checkpoint, reference_logprobs
from tests.trainer.conftest import VALUES, logprobs, run, stored

TOKENS = np.random.default_rng(0).integers(8, 384, (3, 21))


@pytest.mark.parametrize(
    "family, settings",
    [
        ("qwen2", {}),
        ("qwen3", dict(tie_word_embeddings=True)),
        ("gemma3_text", dict(sliding_window=5)),
    ],
)
def test_values_and_gradients_are_those_of_transformers(tmp_path, family, settings):
    folder = make_checkpoint(tmp_path, family, **settings)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ids, advantages = torch.tensor(TOKENS), np.random.default_rng(1).standard_normal((3, 20))
    expected = (model(ids).logits[:, :-1] / 0.7).log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]
    (expected * torch.tensor(advantages)).sum().backward()
    config = Checkpoint.open(folder).config

    def objective(weights):
        # The chunk divides neither the length nor the number of tokens.
        found = token_logprobs(config, weights, TOKENS, temperature=0.7, chunk_size=8)
        return (found[:, 1:] * advantages).sum(), found

    gradients, found = jax.jit(jax.grad(objective, has_aux=True))(stored(folder))
    np.testing.assert_allclose(found[:, 1:], expected.detach(), atol=1e-3)
    assert not found[:, 0].any()
    for name, parameter in model.named_parameters():
        np.testing.assert_allclose(gradients[name], parameter.grad, atol=2e-3, err_msg=name)


def test_it_agrees_with_the_engine_whatever_the_padding(llm):
    output = run(llm)
    tokens = output.prompt_token_ids + output.outputs[0].token_ids
    found = token_logprobs(llm.model_config, llm.get_weights(), np.array([[*tokens, 0, -1, 999]]))
    np.testing.assert_allclose(found[0, 1 : len(tokens)], logprobs(output), atol=1e-4)
    assert np.isfinite(found).all()


def test_a_vision_model_is_scored_on_text(tmp_path):
    folder = make_checkpoint(tmp_path, "qwen2_vl")
    found = token_logprobs(Checkpoint.open(folder).config, stored(folder), TOKENS[:1])
    expected = reference_logprobs(folder, TOKENS[0])[np.arange(20), TOKENS[0, 1:]]
    np.testing.assert_allclose(found[0, 1:], expected, atol=1e-3)


def test_the_backward_pass_never_holds_all_logits_or_all_scores(tmp_path):
    folder, length = make_checkpoint(tmp_path, vocab_size=16384), 2048
    config, tokens = Checkpoint.open(folder).config, np.zeros((1, length), np.int32)
    gradient = jax.grad(
        lambda weights: token_logprobs(config, weights, tokens, chunk_size=32).sum()
    )
    memory = jax.jit(gradient).lower(stored(folder)).compile().memory_analysis()
    logits, scores = 4 * length * config.vocab_size, 4 * config.num_heads * length**2
    assert memory.temp_size_in_bytes < min(logits, scores) / 2


def test_bad_arguments_are_named(llm):
    config, weights = llm.model_config, llm.get_weights()
    with pytest.raises(ValueError, match="tokens must be"):
        token_logprobs(config, weights, TOKENS[0])
    with pytest.raises(ValueError, match=f"{VALUES}' has shape"):
        token_logprobs(config, weights | {VALUES: jnp.zeros(3)}, TOKENS)
    del weights[VALUES]
    with pytest.raises(ValueError, match=f"lacks {VALUES}"):
        token_logprobs(config, weights, TOKENS)


def test_the_example_raises_the_reward(old, tmp_path, monkeypatch):
    """A random model cannot add, so its task is to write a space. Each step checks its ratio."""
    from examples import grpo

    monkeypatch.setattr(grpo, "reward", lambda answer, total: answer.count(" "))
    flags = "--steps 8 --questions 2 --learning-rate 0.01"
    rewards = grpo.main([str(old), *flags.split()])["held out"]
    assert rewards[-1] > rewards[0] + 2
