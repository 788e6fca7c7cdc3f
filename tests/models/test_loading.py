import shutil
import sys
import types

import huggingface_hub
import jax
import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

from jaxserve import LLM
from jaxserve.models.weights import blueprint as weights
from jaxserve.models.weights import hub, reader
from jaxserve.models.weights.checkpoint import Checkpoint
from jaxserve.models.weights.dummy import dummy_weights
from tests.models import dense
from tests.tiny import edit_json, make_checkpoint, reference_model

EMBEDDING = "model.embed_tokens.weight"
KEYS = "model.layers.1.self_attn.k_proj.weight"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("tied"), "qwen2", tie_word_embeddings=True)


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


@pytest.fixture
def tensors(original):
    return load_file(original / "model.safetensors")


@pytest.fixture
def blueprint(original):
    return weights.build(Checkpoint.open(original).config, "float32")


def assert_holds(blueprint, leaves, tensors):
    assert blueprint.parts.keys() == tensors.keys()
    for name, tensor in tensors.items():
        leaf, part = blueprint.parts[name]
        np.testing.assert_array_equal(part.cut_from(leaves[leaf]), tensor.astype(np.float32), name)


def test_sharded_bfloat16_files_load_unchanged(folder, tensors):
    model = reference_model(folder).bfloat16()
    (folder / "model.safetensors").unlink()
    model.save_pretrained(folder, max_shard_size="40KB")
    shards = sorted(folder.glob("model-*.safetensors"))
    assert len(shards) > 2
    rounded = {name: tensor.astype(ml_dtypes.bfloat16) for name, tensor in tensors.items()}
    assert_holds(*dense.load(folder), rounded)

    shards[1].unlink()
    with pytest.raises(ValueError, match=shards[1].name):
        dense.load(folder)


def test_a_weight_reaches_the_device_before_the_next_is_read(blueprint, tensors):
    before, counts = len(jax.live_arrays()), []

    def watched():
        for item in tensors.items():
            counts.append(len(jax.live_arrays()) - before)
            yield item

    leaves = reader.load(blueprint, watched())
    assert counts[-1] >= len(leaves) - 1


def test_a_tied_model_may_store_its_table_under_either_name_or_both(blueprint, tensors):
    spare = {"lm_head.weight": tensors[EMBEDDING], "model.rotary_emb.inv_freq": np.ones(8)}
    both = spare | tensors
    assert_holds(blueprint, reader.load(blueprint, both.items()), tensors)
    del both[EMBEDDING]
    assert_holds(blueprint, reader.load(blueprint, both.items()), tensors)


def test_an_untied_model_needs_its_output_layer(folder):
    edit_json(folder / "config.json", tie_word_embeddings=False)
    with pytest.raises(ValueError, match=r"lacks lm_head\.weight"):
        dense.load(folder)


@pytest.mark.parametrize(
    "spoil, message",
    [
        (lambda t: [item for item in t.items() if item[0] != KEYS], f"lacks {KEYS}"),
        (lambda t: [*t.items(), (KEYS, t[KEYS])], f"{KEYS}' is in the checkpoint twice"),
        (lambda t: [*t.items(), ("score.weight", t[KEYS])], "'score.weight' is not a weight"),
        (lambda t: (t | {KEYS: t[KEYS].T}).items(), rf"{KEYS}' has shape \(64, 32\).*\(32, 64\)"),
        (lambda t: (t | {KEYS: t[KEYS].astype(np.int8)}).items(), f"{KEYS}' is int8"),
        (lambda t: (t | {"lm_head.weight": -t[EMBEDDING]}).items(), "tie_word_embeddings"),
    ],
)
def test_a_bad_tensor_is_named(blueprint, tensors, spoil, message):
    with pytest.raises(ValueError, match=message):
        reader.load(blueprint, spoil(tensors))


@pytest.mark.parametrize("name", ["config.json", "model.safetensors"])
def test_a_damaged_or_missing_file_is_named(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:-20])
    with pytest.raises(ValueError, match=name):
        dense.load(folder)
    (folder / name).unlink()
    with pytest.raises(ValueError, match=f"has no {name}"):
        dense.load(folder)


def test_a_wrong_model_argument_is_explained(folder):
    for model in (folder / "absent", "./absent", "not/a/hub/name"):
        with pytest.raises(ValueError, match="is not a folder"):
            Checkpoint.open(model)
    with pytest.raises(ValueError, match="revision='v1'"):
        Checkpoint.open(folder, revision="v1")


def test_named_chat_templates_are_fetched_and_other_folders_are_not(folder, monkeypatch):
    wanted, fetched = ["config.json", "additional_chat_templates/tool_use.jinja"], []

    def download(name, allow_patterns, ignore_patterns, **_):
        files = [*wanted, "onnx/config.json", "model.safetensors"]
        patterns = dict(allow_patterns=allow_patterns, ignore_patterns=ignore_patterns)
        fetched.extend(huggingface_hub.utils.filter_repo_objects(files, **patterns))
        return folder

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    Checkpoint.open("some/model")
    assert fetched == wanted


def test_a_model_is_read_at_the_commit_that_serves_its_config(folder, tmp_path, monkeypatch):
    commit = "a" * 40

    def download_file(name, file, revision, cache_dir, token, **_):
        assert (name, revision, cache_dir, token) == ("some/model", "v1", "cache", "secret")
        return tmp_path / "snapshots" / commit / file

    def download(name, revision, **_):
        if revision != commit:
            raise huggingface_hub.errors.LocalEntryNotFoundError("the mirror lacks that commit")
        return folder

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_file)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert Checkpoint.open("some/model", "v1", hub.Access("cache", "secret")).folder == folder


def test_sampling_defaults_take_our_names(folder):
    assert Checkpoint.open(folder).sampling_defaults == {}
    edit_json(folder / "generation_config.json", do_sample=True, top_k=1, max_new_tokens=9)
    assert Checkpoint.open(folder).sampling_defaults == dict(top_k=1, max_tokens=9)


def test_dummy_weights_are_uniform_and_unrelated(blueprint):
    leaves = dummy_weights(blueprint)
    assert [(x.shape, x.dtype) for x in leaves] == [(x.shape, x.dtype) for x in blueprint.shapes]
    values = np.concatenate([np.ravel(leaf) for leaf in leaves])
    assert np.abs(values).max() <= 0.001001
    shares = np.histogram(values, bins=10, range=(-0.001, 0.001))[0] / len(values)
    np.testing.assert_allclose(shares, 0.1, atol=0.005)
    first, second = (
        np.ravel(layer.mixer.qkv.weight.get_value()) for layer in blueprint.bind(leaves).layers
    )
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.05
    assert abs(np.corrcoef(first[1:], first[:-1])[0, 1]) < 0.05


def test_weights_load_while_another_thread_is_importing_torch(tiny_checkpoint, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", types.ModuleType("torch"))
    with LLM(tiny_checkpoint, devices="cpu", dtype="bfloat16", skip_tokenizer_init=True) as llm:
        assert llm.get_weights()["model.norm.weight"].any()
