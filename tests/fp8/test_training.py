"""`token_logprobs` runs the engine's quantized model, with straight-through gradients."""

import jax
import numpy as np
import pytest

from jaxserve.training import token_logprobs
from tests.fp8.reference import FP8, gap, scored, torch_logprobs, wide
from tests.tiny import reference_model


@pytest.mark.parametrize("family", ["qwen2", wide("qwen3_moe")])
def test_logprobs_are_the_engines_and_gradients_pass_through_the_rounding(borrow, tiny, family):
    llm = borrow(tiny(family), **FP8)
    results = scored(llm)
    model = reference_model(tiny(family))
    weights = {name: x.detach().numpy() for name, x in model.named_parameters()}

    @jax.jit
    def run(tokens):
        def total(weights):
            logprobs = token_logprobs(llm.model_config, weights, tokens[None])[0, 1:]
            return logprobs.sum(), logprobs

        return jax.grad(total, has_aux=True)(weights)

    assert gap(results, lambda tokens: run(np.array(tokens))[1]) < 1e-3

    def gradient_error(tokens, **rounding):
        model.zero_grad()
        torch_logprobs(model, tokens, **rounding).sum().backward()
        found = run(np.array(tokens))[0]
        pairs = [(found[name], x.grad.numpy()) for name, x in model.named_parameters()]
        return max(np.linalg.norm(a - b) / (np.linalg.norm(b) + 1e-2) for a, b in pairs)

    assert np.median([gradient_error(tokens) for tokens, _ in results]) < 1e-3
    assert gradient_error(results[0][0], is_quantized=lambda _: False) > 1e-2
    model.zero_grad()
