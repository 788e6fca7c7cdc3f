"""Images and videos as qwen-vl-utils, datasets and trainers hand them over."""

import base64
import io

import numpy as np
import pytest

from jaxserve.models.families import read_config
from jaxserve.vision.config import ImageConfig
from jaxserve.vision.parts import pictures_in
from jaxserve.vision.prompts import VisionPrompts
from tests.vision.reference import IMAGE, VIDEO, noise

PHOTO = noise(112, 112)
CLIP = np.stack([np.asarray(noise(56, 56, seed)) for seed in range(6)])
CLIP[0] = CLIP[0] % 2  # a frame so dark that it would pass for floats from 0 to 1


@pytest.fixture
def seen(tmp_path):
    """All that the model gets of some pictures: ids, positions and pixels."""
    tower = read_config(dict(model_type="qwen2_5_vl", image_token_id=IMAGE, video_token_id=VIDEO))
    config = ImageConfig.read(tmp_path, tower.vision, dict(max_pixels=100 * 784), {})
    prompts = VisionPrompts(config, None, 10**6, 400)

    def build(options=None, count=1, **data):
        tokens = [IMAGE if "image" in data else VIDEO, 9] * count
        prompt = prompts.build(np.array(tokens), data, options)
        pixels = [span.payload.tobytes() for span in prompt.images]
        return prompt.tokens.tolist(), prompt.positions.tolist(), pixels

    return build


def in_a_part(**part):
    return pictures_in([{"role": "user", "content": [part]}])


def test_every_form_of_a_video_means_the_same(seen):
    import torch
    from transformers.video_utils import VideoMetadata

    plain = seen({"fps": 0.5}, video=CLIP)
    assert plain != seen(video=CLIP)
    floats = torch.tensor(CLIP).permute(0, 3, 1, 2).float()
    metadata = dict(fps=5.0, total_num_frames=60, frames_indices=list(range(0, 60, 10)))
    assert VideoMetadata(**metadata).sampled_fps == 0.5
    for options, video in [
        ({"fps": [0.5], "do_sample_frames": False}, [floats]),
        ({"fps": 0.5, "do_resize": False}, list(floats.bfloat16())),
        ({"fps": 0.5}, CLIP / 255),
        ({}, (floats, metadata)),
        ({}, [(list(CLIP), VideoMetadata(**metadata))]),
        ({"video_metadata": [metadata]}, CLIP),
    ]:
        assert seen(options, video=video) == plain
    assert seen(**in_a_part(type="video", video=list(CLIP), fps=0.5)) == plain


def test_each_video_has_its_own_rate(seen):
    each = seen({"fps": [0.5, 2]}, 2, video=[CLIP, CLIP])
    assert each == seen({}, 2, video=[(CLIP, {"fps": 0.5}), CLIP]) != seen({}, 2, video=[CLIP] * 2)


def test_every_form_of_an_image_means_the_same(seen, tmp_path):
    file = io.BytesIO()
    PHOTO.save(file, "PNG")
    path = tmp_path / "a.png"
    path.write_bytes(file.getvalue())
    encoded = base64.b64encode(file.getvalue()).decode()
    plain = seen(image=PHOTO)
    assert seen({"fps": [], "do_resize": False}, image=np.asarray(PHOTO, np.float32)) == plain
    for part in [
        dict(image=f"file://{path}", text=None),
        dict(image={"bytes": file.getvalue(), "path": None}),
        dict(url=f"data:image/png;base64,{encoded}"),
        dict(base64=encoded),
        dict(path=path),
    ]:
        assert seen(**in_a_part(type="image", **part)) == plain


def test_the_options_of_a_part_apply_to_its_picture(seen):
    small = seen({"max_pixels": 56 * 56}, image=PHOTO)
    assert small != seen(image=PHOTO)
    for options in (dict(max_pixels=56 * 56), dict(resized_height=50, resized_width=60)):
        assert seen(**in_a_part(type="image", image=PHOTO, **options)) == small


@pytest.mark.parametrize(
    "options, data, named",
    [
        ({}, in_a_part(type="video", video=CLIP, nframes=4), "nframes"),
        ({}, in_a_part(type="image", image=PHOTO, resized_height=56), "resized_width"),
        ({"do_sample_frames": True}, dict(video=CLIP), "do_sample_frames"),
        ({"fps": [1, 2]}, dict(video=CLIP), "2 entries for 1 videos"),
        ({"do_resize": False}, dict(image=noise(60, 56)), "multiples of 28"),
        ({}, dict(image=np.asarray(PHOTO) / 64 - 2), "normalized"),
        ({}, dict(video=(CLIP, dict(fps=1, frames_indices=[0], total_num_frames=0))), "metadata"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(seen, options, data, named):
    with pytest.raises(ValueError, match=named):
        seen(options, **data)
