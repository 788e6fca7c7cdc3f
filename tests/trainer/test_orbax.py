import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import orbax.checkpoint as ocp
import pytest

from jaxserve import LLM, cli
from jaxserve.models.weights import orbax_format
from jaxserve.models.weights.checkpoint import Checkpoint
from jaxserve.text.codec import Codec
from tests.engines import ROOMY
from tests.tiny import edit_json, make_checkpoint
from tests.trainer.conftest import assert_serves, logprobs, run, stored

# Written once by `jaxserve convert --dtype bfloat16`. Never regenerate it: users have such files.
FORMAT_1 = Path(__file__).parent / "format_1"


def tensors(folder):
    return dict(Checkpoint.open(folder).tensors())


def test_format_1_is_still_read():
    with LLM(FORMAT_1, devices="cpu", load_format="orbax", **ROOMY) as llm:
        output = run(llm, "Hello world!")
    # transformers' float32 logprobs for the checkpoint that it was converted from
    expected = [-8.985, -12.4974, -12.177]
    np.testing.assert_allclose(logprobs(output)[: len(expected)], expected, atol=1e-3)


def test_a_converted_model_needs_nothing_else(old, tmp_path, monkeypatch):
    source = shutil.copytree(old, tmp_path / "source")
    edit_json(source / "generation_config.json", top_k=7)
    cli.main(["convert", str(source), str(tmp_path / "out")])
    shutil.rmtree(source)
    monkeypatch.setattr(orbax_format, "_BYTES_AT_ONCE", 100_000)
    with LLM(tmp_path / "out", devices="cpu", **ROOMY) as llm:
        assert_serves(llm, old)
        assert llm.get_default_sampling_params().top_k == 7
        assert llm.get_tokenizer().chat_template
    # It is plain orbax, for anyone's code to read.
    plain = ocp.PyTreeCheckpointer().restore(tmp_path / "out" / "weights-1")
    np.testing.assert_equal(plain, stored(old))


def test_a_vision_model_keeps_its_tower_and_its_image_settings(tmp_path):
    source, out = make_checkpoint(tmp_path / "source", "qwen2_vl"), tmp_path / "out"
    cli.main(["convert", str(source), str(out), "--dtype", "bfloat16"])
    rounded = {name: x.astype(ml_dtypes.bfloat16) for name, x in stored(source).items()}
    np.testing.assert_equal(tensors(out), rounded)
    name = "preprocessor_config.json"
    assert (out / name).read_bytes() == (source / name).read_bytes()


def test_a_tokenizer_is_saved_with_its_named_templates_and_nothing_else(old, tmp_path, monkeypatch):
    words, out = shutil.copytree(old, tmp_path / "words"), tmp_path / "out"
    (words / "token.txt").write_text("not the tokenizer's")
    (words / "chat_template.jinja").write_text("plain")
    (words / "additional_chat_templates").mkdir()
    (words / "additional_chat_templates" / "tool_use.jinja").write_text("{{ tools[0].id }}")
    monkeypatch.setenv("HOME", str(tmp_path))
    cli.main(["convert", str(old), str(out), "--tokenizer", "~/words"])
    for codec in (Codec.load("~/words"), Codec.load(out)):
        assert codec.render_chat([{"role": "user", "content": ""}], tools=[{"id": 7}]) == "7"
    assert not (out / "token.txt").exists()


def test_the_present_weights_are_saved_and_can_be_loaded(llm, old, new, tmp_path):
    llm.save_checkpoint(tmp_path)
    shutil.copytree(tmp_path / "weights-1", tmp_path / "weights-1-best")  # the user's own
    llm.load_weights(new)
    llm.save_checkpoint(tmp_path)
    assert {path.name for path in tmp_path.glob("weights*")} == {"weights-1-best", "weights-2"}
    llm.load_weights(old)
    llm.load_weights(tmp_path)
    assert_serves(llm, new)


@pytest.mark.parametrize("replacements", range(3))
def test_an_interrupted_save_leaves_the_previous_one(llm, old, new, tmp_path, replacements):
    llm.save_checkpoint(tmp_path)
    llm.load_weights(new)
    replace = Path.replace
    # Before any file is replaced, after the first, and just before the manifest.
    stop_at = ["config.json", "generation_config.json", "jaxserve.json"][replacements]

    def interrupted(draft, target):
        if Path(target).name == stop_at:
            raise KeyboardInterrupt
        return replace(draft, target)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "replace", interrupted)
        llm.save_checkpoint(tmp_path)
    np.testing.assert_equal(tensors(tmp_path), stored(old))
    llm.save_checkpoint(tmp_path)
    np.testing.assert_equal(tensors(tmp_path), stored(new))
    assert len(list(tmp_path.glob("weights*"))) == 1


def test_a_first_save_that_was_interrupted_can_be_repeated(llm, old, tmp_path, monkeypatch):
    def disk_full(self, path, *_):
        path.with_name(f"{path.name}.orbax-checkpoint-tmp").mkdir()
        raise OSError("no space left")

    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(ocp.Checkpointer, "save", disk_full)
        llm.save_checkpoint(tmp_path)
    with pytest.raises(ValueError, match="interrupted"):
        dict(orbax_format.tensors(tmp_path))
    llm.save_checkpoint(tmp_path)
    np.testing.assert_equal(tensors(tmp_path), stored(old))
    assert len(list(tmp_path.glob("weights*"))) == 1


def test_nothing_else_is_overwritten(llm, old, tmp_path):
    with pytest.raises(ValueError, match="not a jaxserve checkpoint"):
        llm.save_checkpoint(old)
    with pytest.raises(ValueError, match=r"another config\.json"):
        llm.save_checkpoint(shutil.copytree(FORMAT_1, tmp_path / "other"))


def test_what_cannot_be_read_is_explained(old, tmp_path):
    with pytest.raises(ValueError, match="jaxserve convert"):
        LLM(old, load_format="orbax")
    folder = shutil.copytree(FORMAT_1, tmp_path / "copy")
    for file in (folder / "weights-1").glob("*/d/*"):
        file.write_bytes(file.read_bytes()[:50])
    with pytest.raises(ValueError, match="damaged"):
        tensors(folder)
    edit_json(folder / "jaxserve.json", format=3)
    with pytest.raises(ValueError, match=r"format 3.*upgrade"):
        tensors(folder)
