"""A tokenizer's and an image processor's settings, as people save them."""

import codecs
import json
import re
import shutil
from pathlib import Path

import pytest

from jaxserve.models.families import read_config
from jaxserve.text.codec import Codec
from jaxserve.vision.config import ImageConfig
from tests.tiny import edit_json

FORMAT_1 = Path(__file__).parents[1] / "trainer" / "format_1"
HELLO = [{"role": "user", "content": "Hello world! 123"}]
TOWER = read_config(dict(model_type="qwen2_vl")).vision
IMAGES = dict(min_pixels=3136, max_pixels=50176, resample=3, patch_size=14, image_std=[1, 2, 3])


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXSERVE_CACHE_GIB", "0")
    for file in FORMAT_1.glob("*.json"):
        shutil.copy(file, tmp_path)
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(IMAGES))
    return tmp_path


def read(folder):
    codec = Codec.load(folder)
    ids = codec.encode(codec.render_chat(HELLO))
    images = ImageConfig.read(folder, TOWER, None, {})
    return ids, codec.eos_token_id, type(codec.tokenizer), repr(images)


def test_a_bom_crlf_whole_floats_and_extra_keys_change_nothing(folder):
    clean = read(folder)
    for name in ("config.json", "preprocessor_config.json"):
        settings = json.loads((folder / name).read_text(), parse_int=float)
        (folder / name).write_text(json.dumps(settings))
    assert read(folder) == clean
    for name in ("config.json", "tokenizer_config.json", "preprocessor_config.json"):
        edit_json(folder / name, note={"größe": [None]})
    assert read(folder) == clean
    for file in folder.glob("*.json"):
        file.write_bytes(codecs.BOM_UTF8 + file.read_bytes().replace(b"\n", b"\r\n"))
    assert read(folder) == clean


@pytest.mark.parametrize(
    "file, field, value",
    [
        ("tokenizer_config.json", "add_bos_token", "false"),
        ("tokenizer_config.json", "eos_token", 2),
        ("tokenizer_config.json", "chat_template", ["{{ messages }}"]),
        ("preprocessor_config.json", "do_normalize", "false"),
        ("preprocessor_config.json", "max_pixels", "50176"),
        ("preprocessor_config.json", "size", 224),
        ("preprocessor_config.json", "image_mean", [0.5, 0.5]),
        ("preprocessor_config.json", "image_std", None),
        ("processor_config.json", "image_processor", {"resample": "bicubic"}),
    ],
)
def test_a_bad_field_is_named_with_its_file(folder, file, field, value):
    edit_json(folder / file, **{field: value})
    with pytest.raises(ValueError, match=re.escape(f"{folder / file}: {field}")):
        read(folder)


def test_a_tekken_json_does_not_call_for_mistral_common(folder, monkeypatch):
    from transformers.integrations.mistral import tokenizer as mistral

    edit_json(folder / "config.json", model_type="mistral", architectures=["MistralForCausalLM"])
    clean = read(folder)
    (folder / "tekken.json").write_text("{}")
    monkeypatch.setattr(mistral, "is_mistral_common_available", lambda: True)
    assert mistral.resolve_mistral_format(str(folder))[0]
    assert read(folder) == clean
