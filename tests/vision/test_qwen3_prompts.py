"""Qwen3-VL's prompts, against those of transformers' processor."""

import copy
import shutil

import numpy as np
import pytest
import torch

from jaxserve.models.weights.checkpoint import Checkpoint
from jaxserve.text.codec import Codec
from jaxserve.vision.config import ImageConfig
from jaxserve.vision.parts import WithOptions
from jaxserve.vision.prompts import VisionPrompts
from tests.tiny import edit_json, make_checkpoint, reference_model, save_tokenizer
from tests.vision.reference import noise, qwen3_inputs

IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
VIDEO = "<|vision_start|><|video_pad|><|vision_end|>"
METADATA = dict(fps=29.97, total_num_frames=400, frames_indices=[0, 15, 90, 200, 399])


def clip(width, height, frames):
    return [noise(width, height, seed) for seed in range(frames)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """As in Qwen's own tokenizer, "<" merges with a space or a full stop before it."""
    folder = make_checkpoint(tmp_path_factory.mktemp("qwen3_vl"), "qwen3_vl")
    save_tokenizer(folder, extra=" <0.< <1.<" * 20)
    return folder


def build(folder, prompt, options=None, **data):
    config = ImageConfig.read(folder, Checkpoint.open(folder).config.vision, None, {})
    codec = Codec.load(str(folder))
    tokens = codec.encode(prompt) if isinstance(prompt, str) else prompt
    return VisionPrompts(config, codec, 10**7, 2000).build(np.array(tokens), data, options)


def assert_same_prompt(folder, text, options, **data):
    tokens, inputs = qwen3_inputs(folder, text, **data, **copy.deepcopy(options))
    grids = {name: inputs.get(name) for name in ("image_grid_thw", "video_grid_thw")}
    model = reference_model(folder).model
    positions, _ = model.get_rope_index(
        torch.tensor([tokens]), inputs["mm_token_type_ids"], **grids
    )
    for prompt in (text, tokens):
        ours = build(folder, prompt, options, **data)
        assert ours.tokens.tolist() == tokens
        assert ours.positions.tolist() == positions[:, 0].tolist()


@pytest.mark.parametrize("before", ["", "one", "one ", "one.", "one!\n  ", "é。", "<|im_start|>"])
def test_the_first_time_is_tokenized_with_the_text_before_it(folder, before):
    assert len(Codec.load(str(folder)).encode(" <.<")) < 4
    assert_same_prompt(folder, f"{before}{VIDEO} two", {}, video=[clip(64, 64, 4)])


@pytest.mark.parametrize(
    "size, options",
    [
        ((100, 70, 5), dict(video_metadata=[METADATA])),
        ((400, 300, 7), {}),  # shrunk, by the pixels of all its frames
        ((20, 45, 2), {}),  # less than a token wide
        ((40, 40, 3), dict(size=dict(shortest_edge=40_000, longest_edge=60_000))),
        ((32, 32, 2), dict(do_resize=False)),  # one token: its expansion looks like a placeholder
    ],
)
def test_a_video_has_the_tokens_and_positions_of_transformers(folder, size, options):
    assert_same_prompt(folder, f"one {VIDEO} two", options, video=[clip(*size)])


def test_images_and_videos_mix(folder):
    data = dict(image=[noise(300, 200), noise(40, 90)], video=[clip(96, 64, 5), clip(64, 128, 2)])
    metadata = [METADATA, dict(fps=2, total_num_frames=9, frames_indices=[3, 8])]
    text = f"{IMAGE}{VIDEO}, <|video_pad|>{IMAGE}"
    assert_same_prompt(folder, text, dict(video_metadata=metadata), **data)


def test_a_checkpoint_may_cap_each_frame(folder, tmp_path):
    capped = shutil.copytree(folder, tmp_path / "capped")
    settings = dict(cap_pixels_per_frame=True, max_video_tokens=6)
    edit_json(capped / "video_preprocessor_config.json", **settings)
    video = [clip(400, 300, 3)]
    assert_same_prompt(capped, VIDEO, {}, video=video)
    assert build(capped, VIDEO, video=video).length < build(folder, VIDEO, video=video).length


def test_every_form_of_the_times_means_the_same(folder):
    frames = clip(64, 64, 4)
    metadata = dict(fps=5.0, total_num_frames=40, frames_indices=[0, 10, 20, 30])
    plain = build(folder, VIDEO, dict(fps=0.5), video=frames).tokens.tolist()
    assert "<5.0 seconds>" in Codec.load(str(folder)).decode(plain)
    for video in [(frames, metadata), WithOptions(frames, dict(video_metadata=metadata))]:
        assert build(folder, VIDEO, video=[video]).tokens.tolist() == plain
    with pytest.raises(ValueError, match="4 frames, and 5 frames_indices"):
        build(folder, VIDEO, video=[(frames, METADATA)])


def test_max_pixels_bounds_each_frame(folder):
    prompt = build(folder, VIDEO, dict(max_pixels=64 * 64), video=clip(128, 128, 4))
    assert [span.length for span in prompt.images] == [4, 4]
