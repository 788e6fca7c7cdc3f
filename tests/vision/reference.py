"""What transformers makes of a prompt with pictures, and pictures to ask about."""

import importlib
import json
from unittest import mock

import numpy as np
import torch
from PIL import Image, ImageDraw
from transformers import AutoTokenizer
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.idefics3.processing_idefics3 import Idefics3Processor
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from tests.tiny import SPECIAL_TOKENS, reference_logprobs

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
START, END, PAD, IMAGE, VIDEO = range(SPECIAL_TOKENS.index("<|vision_start|>"), len(SPECIAL_TOKENS))


def noise(width, height, seed=0):
    rng = np.random.default_rng([width, height, seed])
    return Image.fromarray(rng.integers(0, 256, (height, width, 3), np.uint8))


def red_circle():
    image = Image.new("RGB", (400, 300), "white")
    ImageDraw.Draw(image).ellipse((100, 50, 300, 250), fill="red")
    return image


def prompt_with(*placeholders):
    """Text around and between pictures."""
    tokens = [40, 41, 42]
    for index, placeholder in enumerate(placeholders):
        tokens += [START, placeholder, END, 50 + index]
    return [*tokens, 60, 61]


def qwen_inputs(folder, tokens, image=(), video=(), fps=2.0, **sizing):
    """The expanded tokens, and the model's other inputs. The processor proper needs torchvision."""
    stated = json.loads((folder / "preprocessor_config.json").read_text()) | sizing
    processor = Qwen2VLImageProcessorPil(
        min_pixels=stated["min_pixels"], max_pixels=stated["max_pixels"]
    )
    inputs, grids = {}, {IMAGE: [], VIDEO: []}
    if image:
        inputs |= processor(images=list(image), return_tensors="pt")
        grids[IMAGE] = inputs["image_grid_thw"].tolist()
    films = []
    for frames in video:
        frames = [*frames, *frames[-1:] * (len(frames) % 2)]
        stills = processor(images=frames, return_tensors="pt")
        # The image processor doubles each frame; a video has two different ones in their place.
        pairs = stills["pixel_values"].reshape(len(frames) // 2, 2, -1, 3, 2, 14 * 14)[..., 0, :]
        films.append(pairs.permute(0, 2, 3, 1, 4).reshape(-1, 3 * 2 * 14 * 14))
        grids[VIDEO].append([len(frames) // 2, *stills["image_grid_thw"][0, 1:].tolist()])
    if video:
        inputs["pixel_values_videos"] = torch.cat(films)
        inputs["video_grid_thw"] = torch.tensor(grids[VIDEO])
        inputs["second_per_grid_ts"] = torch.tensor([2 / fps] * len(video))
    expanded = []
    for token in tokens:
        expanded += [token] * (int(np.prod(grids[token].pop(0))) // 4 if token in grids else 1)
    return expanded, inputs


def qwen_logprobs(folder, tokens, continuation=(), **pictures):
    """The expanded prompt, and the distribution after each of its and the continuation's tokens."""
    expanded, inputs = qwen_inputs(folder, tokens, **pictures)
    kinds = [{IMAGE: 1, VIDEO: 2}.get(token, 0) for token in expanded] + [0] * len(continuation)
    inputs["mm_token_type_ids"] = torch.tensor([kinds])
    return expanded, reference_logprobs(folder, [*expanded, *continuation], **inputs)


def qwen3_inputs(folder, text, image=(), video=(), **options):
    """All of transformers' Qwen3-VL processor, with Pillow where it would call torchvision."""
    package = "transformers.models.qwen3_vl"
    videos = importlib.import_module(f"{package}.video_processing_qwen3_vl")
    whole = importlib.import_module(f"{package}.processing_qwen3_vl").Qwen3VLProcessor

    def channels_first(self, videos, **_):
        return [torch.tensor(np.array(frames)).permute(0, 3, 1, 2) for frames in videos]

    def resize(self, image, size, **_):
        (frames,) = image.permute(0, 1, 3, 4, 2).numpy()
        shape = size.width, size.height
        return channels_first(self, [[Image.fromarray(x).resize(shape) for x in frames]])[0][None]

    with (
        mock.patch.object(whole, "check_argument_for_proper_class"),
        mock.patch.multiple(
            videos.BaseVideoProcessor,
            _prepare_input_videos=channels_first,
            resize=resize,
            rescale_and_normalize=lambda self, pixels, *_: pixels / 127.5 - 1,
        ),
    ):
        stated = json.loads((folder / "video_preprocessor_config.json").read_text())
        processor = whole(
            Qwen2VLImageProcessorPil.from_pretrained(folder),
            AutoTokenizer.from_pretrained(folder),
            videos.Qwen3VLVideoProcessor(**stated, do_sample_frames=False),
        )
        clips = [np.array(frames) for frames in video] or None
        inputs = processor(
            text=text, images=list(image) or None, videos=clips, return_tensors="pt", **options
        )
    del inputs["attention_mask"]
    return inputs.pop("input_ids")[0].tolist(), dict(inputs)


def smolvlm_inputs(text, images, **options):
    image_processor = Idefics3ImageProcessorPil.from_pretrained(SMOLVLM, **options)
    tokenizer = AutoTokenizer.from_pretrained(SMOLVLM)
    processor = Idefics3Processor(image_processor, tokenizer, image_seq_len=64)
    return processor(text=text, images=[images], return_tensors="pt")
