"""Checkpoints and their settings, as trainers write them and as people save them."""

import json
import re
import shutil
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
from safetensors.numpy import save_file

from jaxserve import SamplingParams
from jaxserve.models.families import FAMILIES, read_config
from jaxserve.models.weights import blueprint, orbax_format
from jaxserve.models.weights.checkpoint import Checkpoint
from jaxserve.models.weights.reader import Reader
from jaxserve.validation import check_sampling
from tests.tiny import edit_json

FORMAT_1 = Path(__file__).parents[1] / "trainer" / "format_1"
NORM = "model.norm.weight"
GENERATION = dict(do_sample=True, top_k=20, temperature=1, max_new_tokens=9, eos_token_id=[2, 3])
YARN = dict(type="yarn", factor=4, original_max_position_embeddings=512)


@pytest.fixture(scope="module")
def tensors():
    """Reading them shows that a checkpoint without checksums opens."""
    return dict(Checkpoint.open(FORMAT_1).tensors())


@pytest.fixture
def folder(tensors, tmp_path):
    shutil.copy(FORMAT_1 / "config.json", tmp_path)
    (tmp_path / "generation_config.json").write_text(json.dumps(GENERATION))
    save_file(tensors, tmp_path / "model.safetensors")
    return tmp_path


def read(model):
    checkpoint = Checkpoint.open(model)
    reader = Reader(blueprint.build(checkpoint.config, "float32"))
    found = {entry.part.name: entry.tensor for entry in reader.read(checkpoint.tensors())}
    reader.check_complete()
    return found


def with_floats(text):
    return json.dumps(json.loads(text, parse_int=float))


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: "\ufeff" + text,
        lambda text: json.dumps(json.loads(text), indent="\t").replace("\n", "\r\n"),
        lambda text: json.dumps(json.loads(text) | {"_note": {"größe": [None]}}),
        with_floats,
    ],
    ids=["a BOM", "CRLF", "extra keys", "whole floats"],
)
def test_settings_mean_the_same_however_they_were_saved(folder, resave):
    edit_json(folder / "config.json", rope_scaling=YARN)
    clean = Checkpoint.open(folder)
    for file in folder.glob("*.json"):
        file.write_bytes(resave(file.read_text()).encode())
    checkpoint = Checkpoint.open(folder)
    assert repr(checkpoint) == repr(clean)  # which tells 20 from 20.0
    check_sampling(SamplingParams(**checkpoint.sampling_defaults), 384, 20)


def leaves(settings, path=()):
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from leaves(value, (*path, key))
        yield (*path, key)


def replaced(settings, path, value):
    key, *rest = path
    return settings | {key: replaced(settings[key], rest, value) if rest else value}


@pytest.mark.parametrize("family", [family.model_type for family in FAMILIES.values()])
def test_every_field_that_a_family_reads_has_its_type_checked(family):
    import transformers

    config = json.loads(transformers.AutoConfig.for_model(family).to_json_string(use_diff=False))
    clean = repr(read_config(config))
    assert repr(read_config(json.loads(with_floats(json.dumps(config))))) == clean
    for path in leaves(config):
        for wrong in ("7", [["7"]], float("nan")):
            try:
                found = repr(read_config(replaced(config, path, wrong)))
            except ValueError as error:
                assert path[-1] in str(error)
            else:
                assert found == clean, path


@pytest.mark.parametrize(
    "file, field, value",
    [
        ("generation_config.json", "do_sample", "false"),
        ("generation_config.json", "top_k", 20.5),
        ("generation_config.json", "top_p", 1.5),
        ("generation_config.json", "temperature", "0.7"),
        ("generation_config.json", "eos_token_id", "</s>"),
        ("generation_config.json", "min_new_tokens", 10),
        ("config.json", "eos_token_id", [2, None]),
        ("config.json", "num_attention_heads", 0),
        ("config.json", "hidden_size", None),
        ("config.json", "vocab_size", True),
        ("config.json", "tie_word_embeddings", "false"),
        ("config.json", "architectures", "LlamaForCausalLM"),
        ("model.safetensors.index.json", "weight_map", ["model.safetensors"]),
        ("model.safetensors.index.json", "weight_map", {}),
    ],
)
def test_a_bad_field_is_named_with_its_file(folder, file, field, value):
    (folder / "model.safetensors").unlink()
    edit_json(folder / file, **{field: value})
    with pytest.raises(ValueError, match=re.escape(f"{folder / file}: {field}")):
        read(folder)


def test_a_wrapper_class_in_architectures_is_read_by_model_type():
    plain = read_config(dict(model_type="qwen2"))
    for name in ("FSDPQwen2ForCausalLM", "AutoModelForCausalLMWithValueHead"):
        assert read_config(dict(model_type="qwen2", architectures=[name])) == plain
    for other in (dict(model_type="diffllama"), dict(model_type="llama", auto_map={"A": "b.C"})):
        with pytest.raises(ValueError, match="DiffLlamaForCausalLM"):
            read_config(dict(architectures=["DiffLlamaForCausalLM"], **other))


@pytest.mark.parametrize(
    "rename",
    [
        lambda name: f"_orig_mod.{name}",
        lambda name: f"module._orig_mod.{name}",
        lambda name: f"pretrained_model.{name}",
        lambda name: name.replace(".mlp.", "._checkpoint_wrapped_module._fsdp_wrapped_module.mlp."),
    ],
)
def test_wrappers_in_names_and_a_value_head_are_left_out(folder, tensors, rename):
    saved = tensors | {"v_head.summary.weight": np.zeros((1, 4), np.float32)}
    save_file({rename(name): x for name, x in saved.items()}, folder / "model.safetensors")
    np.testing.assert_equal(read(folder), tensors)


def test_pickled_weights_are_refused_with_the_way_to_convert_them(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(ValueError, match=r"pytorch_model\.bin.*save_pretrained"):
        read(folder)


@pytest.fixture
def saved(folder, tensors):
    orbax_format.save(folder / "saved", Checkpoint.open(folder).settings(), tensors)
    return folder / "saved"


def test_a_flipped_bit_in_an_orbax_checkpoint_is_found(saved, tensors):
    np.testing.assert_equal(read(saved), tensors)
    manifest = (saved / "jaxserve.json").read_bytes()
    # Orbax compresses, so the bit is flipped before it writes, and the checksums are put back.
    flipped = tensors[NORM].copy()
    flipped.view(np.uint8)[0] ^= 1
    orbax_format.save(saved, Checkpoint.open(saved).settings(), tensors | {NORM: flipped})
    (saved / "jaxserve.json").write_bytes(manifest.replace(b"weights-1", b"weights-2"))
    with pytest.raises(ValueError, match=f"damaged.*{NORM}.*checksum"):
        read(saved)


def test_an_orbax_checkpoint_on_the_hub_is_fetched_whole(saved, tensors, tmp_path, monkeypatch):
    (saved / "trainer_state.json").write_text("{}")
    files = [file.relative_to(saved).as_posix() for file in saved.rglob("*") if file.is_file()]
    snapshot = tmp_path / "snapshot"

    def download(name, allow_patterns, ignore_patterns, **_):
        patterns = dict(allow_patterns=allow_patterns, ignore_patterns=ignore_patterns)
        for file in huggingface_hub.utils.filter_repo_objects(files, **patterns):
            (snapshot / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(saved / file, snapshot / file)
        return snapshot

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    np.testing.assert_equal(read("some/model"), tensors)
    assert not (snapshot / "trainer_state.json").exists()


def test_offline_the_cached_files_are_used_and_the_others_named(folder, monkeypatch, caplog):
    def download(*_, **__):
        raise huggingface_hub.errors.IncompleteSnapshotError("lacks tekken.json", str(folder))

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert read("some/model").keys() == read(folder).keys()
    assert "tekken.json" in caplog.text
