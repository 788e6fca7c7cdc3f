"""Sizes, placeholders and settings: all that happens before the device."""

import gc
import json
import weakref

import numpy as np
import pytest
from PIL import Image
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from jaxserve.models.families import read_config
from jaxserve.models.weights.checkpoint import Checkpoint
from jaxserve.text.codec import Codec
from jaxserve.vision.config import ImageConfig
from jaxserve.vision.prompts import VisionPrompts
from tests.vision.reference import IMAGE, SMOLVLM, VIDEO, noise, prompt_with, smolvlm_inputs

TOWER = read_config(
    dict(model_type="qwen2_5_vl", image_token_id=IMAGE, video_token_id=VIDEO)
).vision
WIDE, TALL = noise(112, 56), noise(56, 140)  # 8 and 10 tokens


@pytest.fixture
def build(tmp_path):
    config = ImageConfig.read(tmp_path, TOWER, dict(max_pixels=100 * 784), dict(video=2))
    prompts = VisionPrompts(config, None, 10**6, 400)
    return lambda tokens, options=None, **data: prompts.build(np.array(tokens), data, options)


@pytest.mark.parametrize("least, most", [(3136, 602112), (3136, 7840), (200704, 200704)])
def test_qwen_sizes_are_those_of_transformers_and_within_the_plan(tmp_path, least, most):
    config = ImageConfig.read(tmp_path, TOWER, dict(min_pixels=least, max_pixels=most), {})
    sizes = np.exp(np.random.default_rng(0).uniform(0, 8.5, (400, 2))).astype(int).tolist()
    for width, height in [(1, 1), (26, 28), (200, 1), (20, 4000), (42, 70), *sizes]:
        if max(width, height) <= 200 * min(width, height):
            frames = [Image.new("1", (width, height))]
            expansion = config.image.expand(frames, IMAGE, None, 10**6)
            assert expansion.span_length <= config.max_image_tokens
            ours = tuple((expansion.positions.max(axis=1)[1:] + 1) * 28)
            assert ours == smart_resize(height, width, 28, least, most)


@pytest.mark.parametrize(
    "size, options",
    [
        ((400, 301), dict(size=dict(longest_edge=1100))),
        ((37, 900), {}),
        ((300, 200), dict(size=dict(longest_edge=512))),
        ((300, 200), dict(size=dict(longest_edge=700), do_image_splitting=False)),
    ],
)
def test_smolvlm_tiles_and_labels_are_those_of_transformers(size, options):
    checkpoint, codec = Checkpoint.open(SMOLVLM), Codec.load(SMOLVLM)
    config = ImageConfig.read(checkpoint.folder, checkpoint.config.vision, None, {})
    prompts = VisionPrompts(config, codec, 10**6, 8192)
    text, images = "User:<image><image>\nWhich?", [noise(*size), noise(20, 900)]
    expected = smolvlm_inputs(text, images, **options)
    expanded = expected["input_ids"][0].numpy()
    for tokens in (np.array(codec.encode(text)), expanded):
        prompt = prompts.build(tokens, dict(image=images), options)
        np.testing.assert_array_equal(prompt.tokens, expanded)
        pixels = np.concatenate([span.payload for span in prompt.images])
        ours = (pixels * config.gain + config.offset).transpose(0, 3, 1, 2)
        assert np.abs(ours - expected["pixel_values"][0].numpy()).max() < 1e-5


def test_placeholders_may_be_collapsed_expanded_or_some_of_each(build):
    collapsed = build(prompt_with(IMAGE, IMAGE), image=[WIDE, TALL])
    assert [(span.offset, span.length) for span in collapsed.images] == [(4, 8), (15, 10)]
    half = [*collapsed.tokens[:16], *collapsed.tokens[25:]]
    for tokens in (collapsed.tokens, half):
        again = build(tokens, image=[WIDE, TALL])
        assert again.fingerprint() == collapsed.fingerprint()
        np.testing.assert_array_equal(again.positions, collapsed.positions)


@pytest.mark.parametrize(
    "runs, images, counts",
    [
        ([7], [WIDE], "has 7 image .* expand to 8"),
        ([9], [WIDE], "has 9 image .* expand to 8"),
        ([1, 1], [WIDE], "has 2 image .* has 1 images"),
        ([8, 1], [WIDE], "has 9 image .* expand to 8"),
        ([10, 8], [WIDE, TALL], r"has 18 image .* \[8, 10\]"),
        ([], [WIDE], "has 0 image .* has 1 images"),
        ([1], [], "has 1 image .* has 0 images"),
    ],
)
def test_a_mismatch_gives_both_counts(build, runs, images, counts):
    tokens = [50] + [token for run in runs for token in [IMAGE] * run + [50]]
    with pytest.raises(ValueError, match=counts):
        build(tokens, image=images)


def test_a_video_is_a_list_or_an_array_of_frames(build):
    frames = [noise(56, 56, seed) for seed in range(3)]
    array = np.stack(frames)
    forms = (
        frames,
        [frames],
        array,
        [array],
        array[None],
        list(array),
        array.transpose(0, 3, 1, 2),
    )
    assert len({build(prompt_with(VIDEO), video=form).fingerprint() for form in forms}) == 1
    slower = build(prompt_with(VIDEO), dict(fps=0.5), video=frames)
    assert slower.fingerprint() != build(prompt_with(VIDEO), video=frames).fingerprint()


def test_repeats_share_their_pixels_until_the_last_prompt_goes(build):
    prompts = [build(prompt_with(IMAGE), image=WIDE.copy()) for _ in range(2)]
    assert np.shares_memory(*(prompt.images[0].payload for prompt in prompts))
    pixels = weakref.ref(prompts[0].images[0].payload.base)
    del prompts
    gc.collect()
    assert pixels() is None


@pytest.mark.parametrize(
    "options, data, message",
    [
        (None, dict(audio=[b""]), "'audio'"),
        (None, dict(image=[WIDE, b"?"]), r"\['image'\]\[1\]: the image cannot be read"),
        (None, dict(image=noise(402, 2)), "402x2"),
        (None, dict(image=Image.new("1", (1001, 1000))), "1001x1000"),
        (None, dict(video=[WIDE, TALL]), "of one size"),
        (None, dict(video="film.mp4"), "list or a 4-D array"),
        (None, dict(video=[[WIDE]] * 3), "limit_mm_per_prompt allows 2"),
        (None, dict(video=[WIDE] * 102), "408 tokens, and max_model_len leaves room for 400"),
        (dict(max_pixels=10**6), dict(image=noise(420, 420)), "225 tokens, and the engine planned"),
        (dict(max_pixels="9"), dict(image=WIDE), "max_pixels must be a number"),
        (dict(min_pixels=10**6), dict(image=WIDE), "min_pixels=1000000 is more than"),
        (dict(do_pad=False), dict(image=WIDE), "'do_pad' is not an option"),
    ],
)
def test_bad_input_is_named(build, options, data, message):
    with pytest.raises(ValueError, match=message):
        build(prompt_with(IMAGE), options, **data)


def test_processor_settings_are_read_in_both_layouts(tmp_path):
    published = dict(min_pixels=4000, max_pixels=50000, size=dict(longest_edge=9), image_std=2)
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(published))
    config = ImageConfig.read(tmp_path, TOWER, None, {})
    assert (config.image.min_pixels, config.video.max_pixels) == (4000, 50000)
    np.testing.assert_allclose(config.gain, 1 / 510)

    image, video = (dict(size=dict(shortest_edge=5000, longest_edge=n)) for n in (60000, 7000))
    saved = dict(image_processor=image, video_processor=video)
    (tmp_path / "processor_config.json").write_text(json.dumps(saved))
    config = ImageConfig.read(tmp_path, TOWER, dict(min_pixels=6000), {})
    assert (config.image.max_pixels, config.video.max_pixels) == (60000, 7000)
    assert config.image.min_pixels == 6000
