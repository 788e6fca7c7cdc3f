"""Adapters made by PEFT, and the logprobs that PEFT gives with them, unmerged and in float32."""

import copy

import numpy as np

from jaxserve import LoRARequest, SamplingParams
from tests.tiny import reference_model

# The engine's masks need a top-k. This one drops so little that the logprobs are the model's own.
SCORED = SamplingParams(
    top_k=383, max_tokens=8, ignore_eos=True, seed=0, logprobs=0, prompt_logprobs=0
)


class Adapted:
    """A saved adapter that is not the identity, as a fresh one would be. Its seed is its id."""

    def __init__(self, base, folder, seed, spread=0.1, **settings):
        import peft
        import torch

        torch.manual_seed(seed)
        config = peft.LoraConfig(**dict(r=4, lora_alpha=8, target_modules="all-linear") | settings)
        self.model = peft.get_peft_model(copy.deepcopy(reference_model(base)), config)
        for parameter in self.model.parameters():
            if parameter.requires_grad:
                parameter.data += spread * torch.randn_like(parameter)
        self.model.save_pretrained(folder)
        self.request = LoRARequest(f"adapter-{seed}", seed, str(folder))


def token_logprobs(model, tokens, **inputs):
    """Of each token after the first."""
    import torch

    ids = torch.tensor([tokens])
    with torch.no_grad():
        table = model(input_ids=ids, **inputs).logits[0, :-1].float().log_softmax(-1)
    return table.gather(1, ids[0, 1:, None])[:, 0].numpy()


def found_logprobs(output, sample):
    return np.concatenate([output.prompt_logprobs.values[1:], sample.logprobs.values])


def assert_matches(model, output):
    for sample in output.outputs:
        expected = token_logprobs(model, output.prompt_token_ids + sample.token_ids)
        np.testing.assert_allclose(found_logprobs(output, sample), expected, atol=1e-3)
