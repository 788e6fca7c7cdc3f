import contextlib

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch

from jaxserve import LLM, EngineAsleepError, SamplingParams
from jaxserve.models.weights import arrays as foreign
from jaxserve.runtime.programs.weights import weight_programs
from tests.engines import ROOMY, assert_clean, id_prompt
from tests.tiny import make_checkpoint, reference_model
from tests.trainer.conftest import EMBEDDING, SCORED, VALUES, assert_serves, logprobs, run, stored


@contextlib.contextmanager
def compiling_nothing():
    """By JAX's own count, which also sees what is not one of our programs."""
    events = []

    def listen(event, seconds, **details):
        if event.endswith("backend_compile_duration"):
            events.append(details)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
    assert not events


def test_the_count_of_compilations_can_fail():
    with pytest.raises(AssertionError), compiling_nothing():
        jax.jit(lambda x: x + 1)(1)


SOURCES = {
    "numpy": np.array,
    "float64": lambda x: x.astype(np.float64),
    "jax": jax.device_put,
    "torch": lambda x: torch.nn.Parameter(torch.tensor(x)),
    "torch, strided": lambda x: torch.tensor(np.stack([x, x], axis=-1))[..., 0],
}


@pytest.mark.parametrize("source", SOURCES)
def test_an_update_is_a_copy_and_voids_the_cache(either_llm, old, new, source):
    llm, version = either_llm, assert_serves(either_llm, old).weight_version
    tensors = {name: SOURCES[source](x) for name, x in stored(new).items()}
    assert llm.load_weights(iter(tensors.items())) == version + 1
    for tensor in tensors.values():
        if isinstance(tensor, jax.Array):
            tensor.delete()
        else:
            (tensor if isinstance(tensor, np.ndarray) else tensor.detach())[...] = np.nan
    output = assert_serves(llm, new)
    assert (output.weight_version, output.num_cached_tokens) == (version + 1, 0)


@pytest.mark.parametrize("as_on_a_gpu", [False, True])
def test_sleep_and_updates_of_any_dtype_compile_nothing(old, new, as_on_a_gpu):
    tensors = stored(new)
    kinds = [np.float32, np.float16, ml_dtypes.bfloat16]
    sources = [{k: jax.device_put(x.astype(kind)) for k, x in tensors.items()} for kind in kinds]
    sources += [{k: torch.tensor(x).bfloat16() for k, x in tensors.items()}, tensors]
    weak = jnp.full(tensors[VALUES].shape, 0.5)
    with LLM(old, devices="cpu", dtype="bfloat16", **ROOMY) as llm:
        runner = llm._engine.runner
        if as_on_a_gpu:
            llm._engine.store.in_host_memory = False
            for program in weight_programs(runner.blueprint):
                # In place: no more is needed than the tensor itself, however large its leaf.
                memory = runner.executor.compiled((program.name, program.size)).memory_analysis()
                assert (memory.alias_size_in_bytes > 0) == program.rewrites
        run(llm)
        with compiling_nothing():
            for level, source in enumerate(sources):
                llm.sleep(1 + level % 2)
                llm.wake_up()
                llm.load_weights({VALUES: weak})
                llm.load_weights(source)
                run(llm)
                for name, found in llm.get_weights().items():
                    given = foreign.to_host(source[name], np.dtype(np.float32))
                    np.testing.assert_array_equal(found, given.astype(ml_dtypes.bfloat16))


@pytest.mark.parametrize(
    "name, tensor, message",
    [
        ("model.layers.9.mlp.up_proj.weight", np.zeros((96, 64)), "is not a weight"),
        (EMBEDDING, np.zeros(0), r"has shape \(0,\)"),
        (EMBEDDING, np.zeros((384, 64), np.int8), "is int8"),
        (EMBEDDING, torch.zeros((384, 64), device="meta"), "is sharded, sparse or empty"),
        (EMBEDDING, [[0.0]], "must be a JAX, NumPy or PyTorch array"),
    ],
)
def test_a_bad_tensor_is_named_and_never_served(llm, old, new, name, tensor, message):
    pairs = [(VALUES, stored(new)[VALUES]), (name, tensor)]
    version = run(llm).weight_version
    for update in (pairs, dict(pairs), iter(pairs[1:])):
        with pytest.raises(ValueError, match=f"{name}' {message}"):
            llm.load_weights(update)
    assert assert_serves(llm, old).weight_version == version

    # From an iterator, the good tensor is in before the bad one is seen.
    with pytest.raises(ValueError, match=name):
        llm.load_weights(stream := iter(pairs))
    llm.load_weights(stream)  # a retry, with nothing left to read
    with pytest.raises(EngineAsleepError, match="half updated"):
        run(llm)
    llm.load_weights({VALUES: stored(old)[VALUES]})
    assert_serves(llm, old)


def test_what_is_not_pairs_is_refused(llm):
    for weights in (None, [np.zeros(2)], (VALUES, np.zeros(2)), "/absent"):
        with pytest.raises(ValueError, match=r"^weights.*(pairs|not a folder)"):
            llm.load_weights(weights)


def test_a_write_that_fails_on_the_device_loses_its_whole_array(llm, new, monkeypatch):
    def fail(name, size, leaf, *rest):
        leaf.delete()
        raise RuntimeError("the device failed")

    monkeypatch.setattr(llm._engine.store, "in_host_memory", False)
    with monkeypatch.context() as patch, pytest.raises(RuntimeError):
        patch.setattr(llm._engine.runner.executor, "run", fail)
        llm.load_weights({VALUES: stored(new)[VALUES]})
    llm.load_weights({VALUES: stored(new)[VALUES]})
    with pytest.raises(EngineAsleepError, match=r"2 of the weights .*k_proj"):
        run(llm)
    llm.load_weights(new / "model.safetensors")
    assert_serves(llm, new)


def test_a_tied_output_layer_follows_the_embedding(tmp_path):
    old, new = (
        make_checkpoint(tmp_path / str(seed), seed=seed, tie_word_embeddings=True)
        for seed in (1, 2)
    )
    with LLM(old, devices="cpu", load_format="dummy", **ROOMY) as llm:
        llm.load_weights(reference_model(old).state_dict())  # has both names
        assert_serves(llm, old)
        llm.load_weights(reference_model(new).named_parameters())  # has the embedding alone
        assert_serves(llm, new)


def test_requests_under_way_go_on_with_the_new_weights_and_poison_nothing(llm, new):
    engine, params = llm._engine, SamplingParams(**vars(SCORED) | {"max_tokens": 12})
    started, waiting = engine.prepare([id_prompt(40), id_prompt(40, seed=1)], [params] * 2)
    engine.add([started])
    for _ in range(4):
        engine.step()
    engine.add([waiting])
    version = llm.load_weights(new)
    seen = len(started.sequences[0].output)
    while engine.busy:
        engine.step()
    assert (started.weight_version, waiting.weight_version) == (version - 1, version)
    assert_serves(llm, new)  # the same prompt as `started`, whose scores are the old weights'
    output = engine.output(started)
    tokens = output.prompt_token_ids + output.outputs[0].token_ids
    rescored = logprobs(run(llm, {"prompt_token_ids": tokens}))[: len(tokens) - 1]
    np.testing.assert_allclose(logprobs(output)[39 + seen :], rescored[39 + seen :], atol=1e-4)
    assert_clean(llm)


def test_an_image_is_encoded_again_after_an_update_and_after_sleep(tmp_path):
    old = make_checkpoint(tmp_path / "old", "qwen2_5_vl", seed=1)
    model = reference_model(make_checkpoint(tmp_path / "new", "qwen2_5_vl", seed=1))
    name = "model.visual.patch_embed.proj.weight"  # as transformers has it in memory
    changed = model.state_dict()[name].mul_(-1)
    model.save_pretrained(tmp_path / "new")
    image = np.random.default_rng(0).integers(0, 256, (168, 168, 3), np.uint8)
    text = "<|vision_start|><|image_pad|><|vision_end|>What is in this picture?"
    prompt = {"prompt": text, "multi_modal_data": {"image": image}}
    with LLM(tmp_path / "new", devices="cpu", **ROOMY) as fresh:
        expected = logprobs(run(fresh, prompt))
    with LLM(old, devices="cpu", **ROOMY) as llm:
        assert np.abs(logprobs(run(llm, prompt)) - expected).max() > 0.1
        with compiling_nothing():
            llm.load_weights({name: changed})
            np.testing.assert_array_equal(logprobs(run(llm, prompt)), expected)
            llm.sleep()
            llm.wake_up()
            np.testing.assert_array_equal(logprobs(run(llm, prompt)), expected)
