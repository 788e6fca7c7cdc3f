"""After an update the engine has the weights that the caller has, or says why not."""

import contextlib
import json
import os
import shutil

import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

from jaxserve import LLM, EngineAsleepError
from tests.engines import ROOMY, assert_clean, id_prompt
from tests.interrupts import seeded
from tests.tiny import edit_json
from tests.trainer.conftest import EMBEDDING, VALUES, logprobs, run, stored

EXAMPLES = int(os.environ.get("INTERRUPT_EXAMPLES", 22))
HEAD = "lm_head.weight"
QUERIES = VALUES.replace("v_proj", "q_proj")
NORM = "model.norm.weight"
ALPHA = {"lora_alpha": 2}


def adapter(tensors, *names):
    """Under `ALPHA`, it adds 2 to each of these weights."""
    factors = {}
    for name in names:
        outputs, inputs = tensors[name].shape
        module = f"base_model.model.{name.removesuffix('.weight')}"
        factors[f"{module}.lora_A.weight"] = np.ones((2, inputs), np.float32)
        factors[f"{module}.lora_B.weight"] = np.ones((outputs, 2), np.float32)
    return factors


def copy_with(folder, target, tensors):
    shutil.copytree(folder, target)
    save_file(tensors, target / "model.safetensors")
    return target


def as_torch(array):
    import torch

    return torch.tensor(array)


@pytest.fixture(scope="module")
def tied_folder(old, tmp_path_factory):
    tensors = stored(old)
    del tensors[HEAD]
    folder = copy_with(old, tmp_path_factory.mktemp("tied") / "model", tensors)
    edit_json(folder / "config.json", tie_word_embeddings=True)
    return folder


@pytest.fixture
def tied(tied_folder):
    """It never generates, so it compiles nothing."""
    with LLM(tied_folder, devices="cpu", skip_tokenizer_init=True, **ROOMY) as llm:
        yield llm


@pytest.mark.parametrize("kind", [np.array, jax.device_put, as_torch])
@pytest.mark.parametrize("names", [(EMBEDDING, HEAD), (HEAD, EMBEDDING)])
def test_the_two_ends_of_a_tied_table_must_agree(tied, new, kind, names):
    table = stored(new)[EMBEDDING]
    apart = table.copy()
    apart[-1, -1] += 1
    agreeing = [(name, kind(table)) for name in names]
    diverged = [(names[0], kind(table)), (names[1], kind(apart))]

    def a_tensor_a_call(pairs):
        for pair in pairs:
            tied.load_weights([pair])

    before = tied.get_weights()
    with pytest.raises(ValueError, match="tie_word_embeddings"):
        tied.load_weights(diverged)
    np.testing.assert_equal(tied.get_weights(), before)

    for load in (lambda pairs: tied.load_weights(iter(pairs)), a_tensor_a_call):
        with pytest.raises(ValueError, match="tie_word_embeddings"):
            load(diverged)
        with pytest.raises(EngineAsleepError, match="half updated"):
            tied.get_weights()
        load(agreeing)
        load(agreeing)
        np.testing.assert_array_equal(tied.get_weights()[EMBEDDING], table)


def test_a_reused_buffer_neither_hides_a_diverged_head_nor_invents_one(tied, new):
    table = stored(new)[EMBEDDING]

    def through_one_buffer(head):
        buffer = as_torch(table)
        yield EMBEDDING, buffer
        buffer[...] = as_torch(head)
        yield HEAD, buffer

    with pytest.raises(ValueError, match="tie_word_embeddings"):
        tied.load_weights(through_one_buffer(-table))
    tied.load_weights(through_one_buffer(table))
    np.testing.assert_array_equal(tied.get_weights()[EMBEDDING], table)


def test_either_name_alone_sets_a_tied_table(tied, new):
    table = stored(new)[EMBEDDING]
    for scale, name in enumerate((EMBEDDING, HEAD, EMBEDDING), start=1):
        tied.load_weights({name: scale * table})
        np.testing.assert_array_equal(tied.get_weights()[EMBEDDING], scale * table)


def test_a_folder_that_is_tied_otherwise_than_the_engine_is_refused(llm, tied, tied_folder, new):
    for engine, folder in ((tied, new), (llm, tied_folder)):
        before = engine.get_weights()
        with pytest.raises(ValueError, match="tie_word_embeddings"):
            engine.load_weights(folder)
        np.testing.assert_equal(engine.get_weights(), before)


def test_files_are_checked_whole_before_anything_changes(llm, old, new, tmp_path):
    folder = copy_with(new, tmp_path / "bad", stored(new) | {NORM: np.ones(3, np.float32)})
    for path in (folder, folder / "model.safetensors"):
        with pytest.raises(ValueError, match=f"{NORM}' has shape"):
            llm.load_weights(path)
    np.testing.assert_equal(llm.get_weights(), stored(old))


def test_what_a_folder_leaves_as_it_was_is_reported(llm, old, new, tmp_path, caplog):
    llm.load_weights(new)
    assert not caplog.text
    folder = copy_with(old, tmp_path / "part", {VALUES: stored(old)[VALUES]})
    edit_json(folder / "config.json", rms_norm_eps=0.1)
    llm.load_weights(folder)
    assert f"lacks {EMBEDDING}" in caplog.text and "another config.json" in caplog.text


def test_an_update_takes_the_names_that_start_up_takes(llm, new):
    wrapped = {f"module._orig_mod.{name}": tensor for name, tensor in stored(new).items()}
    llm.load_weights(wrapped | {"module.v_head.summary.bias": np.zeros(1)})
    np.testing.assert_equal(llm.get_weights(), stored(new))


def test_an_adapter_is_added_to_the_base_weight_that_it_saved(llm, old, new):
    base = stored(old)
    saved = {"base_model.model.lm_head.base_layer.weight": stored(new)[HEAD]}
    factors = adapter(base, HEAD)
    for tensors in (saved | factors, factors | saved):
        llm.merge_lora({f"module.{name}": tensor for name, tensor in tensors.items()}, ALPHA)
        np.testing.assert_equal(llm.get_weights(), base | {HEAD: stored(new)[HEAD] + 2})
    llm.merge_lora(None)
    np.testing.assert_equal(llm.get_weights(), base)


def test_an_adapter_is_on_all_of_its_tensors_or_on_none(llm, old, new, caplog):
    base = stored(old)
    llm.merge_lora(adapter(base, VALUES, QUERIES), ALPHA)
    base[NORM] = stored(new)[NORM]
    llm.load_weights({NORM: base[NORM]})
    merged = {name: base[name] + 2 for name in (VALUES, QUERIES)}
    np.testing.assert_equal(llm.get_weights(), base | merged)

    base[VALUES] = stored(new)[VALUES]
    llm.load_weights({VALUES: base[VALUES]})
    np.testing.assert_equal(llm.get_weights(), base)
    assert "call merge_lora again" in caplog.text


@pytest.mark.parametrize(
    "changes, field",
    [
        ({"lora_alpha": "2"}, "lora_alpha"),
        ({"use_rslora": "false"}, "use_rslora"),
        ({"alpha_pattern": ["v_proj"]}, "alpha_pattern"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern"),
    ],
)
def test_a_bad_field_of_an_adapter_is_named_with_its_file(llm, old, tmp_path, changes, field):
    save_file(adapter(stored(old), VALUES), tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps(ALPHA | changes))
    with pytest.raises(ValueError, match=rf"adapter_config\.json: {field}"):
        llm.merge_lora(tmp_path)


def test_a_deeper_sleep_drops_the_hosts_copy(llm):
    llm.sleep(1)
    llm.sleep(2)
    assert not llm._engine.store._parked
    llm.wake_up()
    with pytest.raises(EngineAsleepError, match="missing"):
        run(llm)


def test_a_url_is_not_taken_for_a_folder(llm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for call in (llm.save_checkpoint, llm.load_weights, llm.merge_lora, LLM):
        with pytest.raises(ValueError, match="'gs://bucket/model' is a URL"):
            call("gs://bucket/model")
    assert not any(tmp_path.iterdir())


def test_an_interrupted_sleep_or_wake_loses_nothing(llm):
    def nap():
        llm.sleep()
        llm.wake_up(["weights"])
        llm.wake_up()

    def answer():
        return logprobs(run(llm, id_prompt(3)))

    expected = answer()
    for interrupts in seeded(nap, np.random.default_rng(0), EXAMPLES):
        interrupts.run(nap)
        llm.wake_up()
        np.testing.assert_allclose(answer(), expected, atol=1e-4)
        assert_clean(llm)


@pytest.mark.parametrize("call", ["load_weights", "merge_lora"])
def test_an_interrupted_update_is_never_served_and_can_be_repeated(llm, old, new, call):
    before = stored(old)
    if call == "load_weights":
        after = stored(new)
        arguments = [after]
    else:
        after = before | {name: before[name] + 2 for name in (VALUES, QUERIES)}
        arguments = [adapter(before, VALUES, QUERIES), ALPHA]

    def update():
        getattr(llm, call)(*arguments)

    for interrupts in seeded(update, np.random.default_rng(0), EXAMPLES):
        llm.load_weights(before)
        interrupts.run(update)
        with contextlib.suppress(EngineAsleepError):
            found = llm.get_weights()
            is_new = np.array_equal(found[VALUES], after[VALUES])
            np.testing.assert_equal(found, after if is_new else before)
        update()
        np.testing.assert_equal(llm.get_weights(), after)
