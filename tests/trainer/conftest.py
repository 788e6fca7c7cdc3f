import numpy as np
import pytest
from safetensors.numpy import load_file

from jaxserve import LLM, SamplingParams
from tests.engines import ROOMY, id_prompt
from tests.tiny import make_checkpoint, reference_logprobs

SCORED = SamplingParams(temperature=0, max_tokens=4, ignore_eos=True, logprobs=0, prompt_logprobs=0)
VALUES = "model.layers.0.self_attn.v_proj.weight"
EMBEDDING = "model.embed_tokens.weight"


def stored(folder):
    return load_file(folder / "model.safetensors")


def run(llm, prompt=None):
    """The prompt is two and a half pages long, so that stale pages and scores would be reused."""
    return llm.generate(prompt or id_prompt(40), SCORED, use_tqdm=False)[0]


def logprobs(output):
    entries = [*output.prompt_logprobs[1:], *output.outputs[0].logprobs]
    return np.array([next(iter(entry.values())).logprob for entry in entries])


def assert_serves(llm, folder):
    """The engine gives the logprobs that transformers gives for the checkpoint in `folder`."""
    output = run(llm)
    tokens = output.prompt_token_ids + output.outputs[0].token_ids
    expected = reference_logprobs(folder, tokens)[np.arange(len(tokens) - 1), tokens[1:]]
    np.testing.assert_allclose(logprobs(output), expected, atol=1e-3)
    return output


def make_adapter(folder, **settings):
    """A PEFT model whose adapter is not the identity, as a fresh one would be."""
    import peft
    import torch
    import transformers

    torch.manual_seed(0)
    config = peft.LoraConfig(**dict(r=4, lora_alpha=8, target_modules="all-linear") | settings)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(folder), config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model


@pytest.fixture(scope="package")
def old(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("old"), "qwen2", seed=1)


@pytest.fixture(scope="package")
def new(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("new"), "qwen2", seed=2)


@pytest.fixture(scope="package")
def _engine(old):
    with LLM(old, devices="cpu", **ROOMY) as llm:
        yield llm


@pytest.fixture
def llm(_engine, old):
    """Awake, with the weights of `old`."""
    yield _engine
    _engine.wake_up()
    _engine.load_weights(old)


@pytest.fixture(params=["host", "programs"])
def either_llm(request, llm, monkeypatch):
    """Also with the weights handled as on a GPU: by compiled programs, and parked in JAX arrays."""
    monkeypatch.setattr(llm._engine.store, "in_host_memory", request.param == "host")
    return llm
