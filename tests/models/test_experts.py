"""Models with experts, through the whole engine, against transformers."""

import base64
import io
import shutil

import jax
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

from jaxserve import LLM, BeamSearchParams, SamplingParams
from jaxserve.lora.request import LoRARequest
from jaxserve.models.families import read_config
from jaxserve.models.weights import reader
from jaxserve.models.weights.blueprint import build
from jaxserve.models.weights.checkpoint import Checkpoint
from jaxserve.training import token_logprobs
from tests.engines import id_prompt, preempting
from tests.models import dense
from tests.models.test_families import TIGHT, assert_serves, expected_logprobs, make_case
from tests.server.harness import Server, as_flags
from tests.tiny import edit_json, make_checkpoint, reference_logprobs, reference_model

OPTIONS = TIGHT | dict(enable_return_routed_experts=True, enable_sleep_mode=True)
TOKENS = id_prompt(40)["prompt_token_ids"]
EXPERTS = "model.layers.0.mlp.experts"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Layers 0 and 2 have experts, and layer 1 has none."""
    return make_checkpoint(tmp_path_factory.mktemp("experts"), "qwen3_moe")


@pytest.fixture
def llm(borrow, folder):
    return borrow(folder, **OPTIONS)


def stacked(folder):
    return {name: x.numpy() for name, x in reference_model(folder).state_dict().items()}


def expected_experts(folder, case, continuation):
    """[tokens - 1, layers, top_k], from transformers' routers."""
    model = reference_model(folder)
    layers = model.config.get_text_config().num_hidden_layers
    routed = np.zeros((len(case.tokens) + len(continuation), layers, 2), int)
    hooks = []
    for name, module in model.named_modules():
        if name.endswith(".mlp.gate"):
            own = routed[:, int(name.split(".")[-3])]
            hook = module.register_forward_hook(lambda _, x, y, own=own: np.copyto(own, y[2]))
            hooks.append(hook)
    expected_logprobs(folder, case, continuation)
    for hook in hooks:
        hook.remove()
    return routed[:-1]


def assert_routes(llm, folder, cases, **params):
    outputs = assert_serves(llm, folder, cases, **params)
    for case, output in zip(cases, outputs, strict=True):
        for sample in output.outputs:
            expected = expected_experts(folder, case, sample.token_ids)
            np.testing.assert_array_equal(sample.routed_experts, expected)
    return outputs


def test_in_chunks_and_then_forked_from_the_cache(llm, folder):
    case = make_case(folder)
    (cold,) = assert_routes(llm, folder, [case], max_tokens=30)
    assert len(np.unique(cold.outputs[0].routed_experts)) == 6
    llm.beam_search(case.prompt, BeamSearchParams(beam_width=3, max_tokens=16, ignore_eos=True))
    (warm,) = assert_routes(llm, folder, [case], n=4, max_tokens=16)
    assert warm.num_cached_tokens >= len(case.tokens) - 17


def test_under_preemption(llm, folder):
    with preempting(llm):
        assert_routes(
            llm, folder, [make_case(folder, seed) for seed in range(3)], n=2, max_tokens=40
        )


def test_a_sample_that_stops_early_or_draws_nothing(llm, folder):
    case = make_case(folder)
    (whole,) = llm.generate(case.prompt, SamplingParams(temperature=0, max_tokens=8))[0].outputs
    for ending in (
        dict(stop_token_ids=[whole.token_ids[3]]),
        dict(max_tokens=0, prompt_logprobs=0),
    ):
        (sample,) = llm.generate(case.prompt, SamplingParams(temperature=0, **ending))[0].outputs
        assert len(sample.token_ids) <= 4
        expected = whole.routed_experts[: len(case.tokens) + len(sample.token_ids) - 1]
        np.testing.assert_array_equal(sample.routed_experts, expected)


def test_updates_in_either_form_with_sleep_and_orbax(llm, folder, tmp_path):
    new = make_checkpoint(tmp_path / "new", "qwen3_moe", seed=1)
    singles = load_file(new / "model.safetensors")
    last = f"{EXPERTS}.5.up_proj.weight"
    held_back = {last: singles.pop(last)}
    case = make_case(folder)
    llm.sleep(level=2)
    llm.wake_up()
    for pair in singles.items():
        llm.load_weights([pair])
    with pytest.raises(RuntimeError, match=last):
        llm.generate(case.prompt)
    llm.load_weights(held_back)
    assert_routes(llm, new, [case])
    llm.save_checkpoint(tmp_path / "orbax")

    llm.sleep(level=2)
    llm.wake_up()
    llm.load_weights(reference_model(folder).state_dict())
    llm.sleep(level=1)
    llm.wake_up()
    assert_routes(llm, folder, [case])
    _, restored = dense.load(tmp_path / "orbax")
    jax.tree.map(np.testing.assert_array_equal, restored, dense.load(new)[1])


def test_with_every_token_sent_to_the_same_experts(llm, folder, tmp_path):
    # One large coordinate, which all tokens share, decides the routing.
    tensors = load_file(folder / "model.safetensors")
    tensors["model.embed_tokens.weight"][:, 0] = 30
    for layer in (0, 2):
        tensors[f"model.layers.{layer}.mlp.gate.weight"][:, 0] = [0, 1, 0, 0, 2, 0]
    skewed = shutil.copytree(folder, tmp_path / "skewed")
    save_file(tensors, skewed / "model.safetensors")
    llm.load_weights(skewed)
    try:
        (output,) = assert_routes(llm, skewed, [make_case(folder)])
    finally:
        llm.load_weights(folder)
    assert (output.outputs[0].routed_experts[:, ::2] == [4, 1]).all()


@pytest.mark.wide
def test_on_two_devices_with_adapters(folder, tmp_path):
    import peft

    torch.manual_seed(0)
    modules = ["q_proj", "k_proj", "v_proj", "o_proj"]
    config = peft.LoraConfig(r=2, target_modules=modules, init_lora_weights=False)
    adapted = peft.get_peft_model(type(reference_model(folder)).from_pretrained(folder), config)
    adapted.save_pretrained(tmp_path / "adapter")
    merged = shutil.copytree(folder, tmp_path / "merged")
    adapted.merge_and_unload().save_pretrained(merged)
    case = make_case(folder)
    with LLM(folder, devices="cpu", tensor_parallel_size=2, enable_lora=True, **OPTIONS) as llm:
        assert_routes(llm, folder, [case], n=2)
        executor = llm._engine.runner.executor
        assert "all-gather" not in executor.compiled(("forward", 16)).as_text()
        stacks = [leaf for leaf in executor.buffers["weights"] if leaf.ndim == 4]
        assert [x.addressable_data(0).size / x.size for x in stacks] == [0.5] * 4

        request = LoRARequest("a", 1, str(tmp_path / "adapter"))
        params = SamplingParams(max_tokens=4, ignore_eos=True, logprobs=0, seed=0)
        (sample,) = llm.generate(case.prompt, params, lora_request=request)[0].outputs
        expected = expected_logprobs(merged, case, sample.token_ids)[-4:]
        np.testing.assert_allclose(sample.logprobs.values, expected, atol=1e-3)
        llm.merge_lora(tmp_path / "adapter")
        assert_routes(llm, merged, [case])

        factors = {f"{EXPERTS}.0.up_proj.lora_{side}.weight": np.ones((2, 2)) for side in "AB"}
        with pytest.raises(ValueError, match=r"experts\.0\.up_proj.*adapts the experts"):
            llm.merge_lora(factors, dict(lora_alpha=1))


@pytest.mark.wide
def test_with_images_and_video(tmp_path):
    folder = make_checkpoint(tmp_path, "qwen3_vl_moe")
    # The published files have the stacks transposed.
    tensors = stacked(folder)
    published = {
        name: x.swapaxes(1, 2).copy() for name, x in tensors.items() if ".experts." in name
    }
    save_file(tensors | published, folder / "model.safetensors")
    with LLM(folder, devices="cpu", tensor_parallel_size=2, **OPTIONS) as llm:
        with preempting(llm):
            cases = [make_case(folder, seed) for seed in range(3)]
            assert_routes(llm, folder, cases, n=2, max_tokens=40)
        for form in (tensors, published):
            llm.load_weights(
                {name: np.zeros_like(x) for name, x in form.items() if name in published}
            )
            llm.load_weights(form)
            jax.tree.map(np.testing.assert_array_equal, llm.get_weights(), tensors)


def test_the_programs_that_write_each_form_on_a_gpu(llm, folder):
    runner = llm._engine.runner
    store = type(llm._engine.updates.store)(runner.blueprint, runner.executor)
    store.in_host_memory = False
    name = f"{EXPERTS}.gate_up_proj"
    expected = stacked(folder)[name]
    place = runner.blueprint.parts[name]
    store.write(*place, np.zeros_like(expected))
    store.write(*runner.blueprint.place(f"{EXPERTS}.3.up_proj.weight", (24, 64)), expected[3, 24:])
    found = store.read(*place)
    store.write(*place, expected)
    np.testing.assert_array_equal(found[3, 24:], expected[3, 24:])
    assert np.count_nonzero(found) == 24 * 64


def test_a_missing_or_repeated_expert_is_named(folder):
    blueprint = build(Checkpoint.open(folder).config, "float32")
    tensors = load_file(folder / "model.safetensors")
    name = f"{EXPERTS}.2.down_proj.weight"
    with pytest.raises(ValueError, match=f"{name}' is in the checkpoint twice"):
        reader.load(blueprint, [*stacked(folder).items(), (name, tensors[name])])
    del tensors[name]
    with pytest.raises(ValueError, match=f"lacks {name}$"):
        reader.load(blueprint, tensors.items())


def test_the_settings_of_the_routing(tmp_path):
    settings = dict(decoder_sparse_step=2, mlp_only_layers=[], norm_topk_prob=True)
    folder = make_checkpoint(tmp_path, "qwen3_moe", **settings)
    edit_json(folder / "config.json", num_local_experts=..., num_experts=6)  # as published
    expected = reference_logprobs(folder, TOKENS)
    np.testing.assert_allclose(dense.logprobs(folder, TOKENS), expected, atol=1e-3)


def test_refusals(tiny_checkpoint, folder):
    with pytest.raises(ValueError, match="enable_return_routed_experts=True needs experts"):
        LLM(tiny_checkpoint, devices="cpu", **OPTIONS)
    with pytest.raises(ValueError, match="num_experts_per_tok=8 must be at most num_experts=4"):
        read_config(dict(model_type="qwen3_moe", num_experts=4))
    config = Checkpoint.open(folder).config
    with pytest.raises(ValueError, match=r"routed_experts must be .* \(1, 39, 3, 2\)"):
        token_logprobs(config, {}, np.array([TOKENS]), routed_experts=np.zeros((39, 3, 2), int))


def test_gradients_with_a_replayed_routing(folder):
    config = Checkpoint.open(folder).config
    model = type(reference_model(folder)).from_pretrained(folder)
    tokens = np.array(TOKENS).reshape(2, 20)
    routed = np.random.default_rng(0).random((2, 20, 3, 6)).argsort()[..., :2]
    routed[1, 12:] = -1

    def replay(layer):
        def hook(module, inputs, outputs):
            logits, _, own = outputs
            given = torch.tensor(routed[:, :, layer].reshape(-1, 2))
            experts = torch.where(given < 0, own, given)
            return logits, logits.softmax(-1).gather(1, experts), experts

        return hook

    for layer in (0, 2):
        model.model.layers[layer].mlp.gate.register_forward_hook(replay(layer))
    ids = torch.tensor(tokens)
    expected = model(ids).logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0]
    expected.mean().backward()

    def loss(weights):
        found = token_logprobs(config, weights, tokens, routed_experts=routed[:, :-1])[:, 1:]
        return found.mean(), found

    gradients, found = jax.grad(loss, has_aux=True)(stacked(folder))
    np.testing.assert_allclose(found, expected.detach(), atol=1e-3)
    for name, weight in model.named_parameters():
        assert weight.grad.abs().max() > 1e-3
        np.testing.assert_allclose(gradients[name], weight.grad, atol=1e-4, err_msg=name)


def test_token_logprobs_from_a_tensor_for_each_expert(folder):
    weights = load_file(folder / "model.safetensors")
    found = token_logprobs(Checkpoint.open(folder).config, weights, np.array([TOKENS]))
    expected = reference_logprobs(folder, TOKENS)[np.arange(39), TOKENS[1:]]
    np.testing.assert_allclose(found[0, 1:], expected, atol=1e-3)


@pytest.mark.wide
def test_over_http(folder, tmp_path):
    case = make_case(folder)
    body = dict(model="m", prompt=case.tokens, max_tokens=4, seed=0, return_token_ids=True)
    flags = as_flags(OPTIONS).replace(" True", "") + " --enable-rl-routes"
    with Server(tmp_path, folder, flags) as server:
        samples = server.ok("/v1/completions", **body)["choices"]
        samples += server.ok("/rollouts", **body)["samples"]
    for sample in samples:
        found = np.load(io.BytesIO(base64.b64decode(sample["routed_experts"])))
        np.testing.assert_array_equal(found, expected_experts(folder, case, sample["token_ids"]))
