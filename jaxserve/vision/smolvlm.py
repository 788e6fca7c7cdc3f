"""How each model resizes an image or video into tiles, and the tokens that then stand for it.

The arithmetic, roundings included, must give the sizes that the model's own processor gives: a
trainer scores our rollouts with that.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image

from jaxserve.vision.config import MAX_ASPECT_RATIO, ImageConfig, Sizing

_BORDER = "<fake_token_around_image>"


@dataclass(frozen=True)
class Tiling:
    """The plan for one image or video. Only `render` touches its pixels."""

    tokens: np.ndarray  # [length]: what its placeholder expands to
    offsets: list[int]  # where each tile's run of placeholders starts among those
    tile_tokens: int
    positions: np.ndarray | None  # [3, length] time, row and column from 0, under M-RoPE
    render: Callable[[], np.ndarray]  # [tiles, frames, height, width, 3] uint8


def qwen_tiling(
    frames: Sequence[Image.Image], placeholder: int, config: ImageConfig, sizing: Sizing, room: int
) -> Tiling:
    """One tile for an image, or one for each pair of a video's frames, in at most `room` tokens."""
    tower = config.tower
    side, depth = tower.patch_size * tower.merge_size, tower.frames_per_patch
    rows, columns = _qwen_grid(frames[0].height, frames[0].width, side, sizing)
    tiles, length = math.ceil(len(frames) / depth), rows * columns
    if tiles * length > room:
        raise ValueError(
            f"it takes {tiles * length} tokens, and max_model_len leaves room for {room}; "
            "lower max_pixels in mm_processor_kwargs"
        )
    if length > config.max_image_tokens:
        raise ValueError(
            f"it takes {length} tokens, and the engine planned memory for "
            f"{config.max_image_tokens}; give the engine these mm_processor_kwargs when it starts"
        )

    def render() -> np.ndarray:
        size = (columns * side, rows * side)
        resized = [np.asarray(frame.resize(size, config.resample)) for frame in frames]
        if len(resized) > 1:
            resized += resized[-1:] * (-len(resized) % depth)
        return np.stack(resized).reshape(tiles, -1, *resized[0].shape)

    positions = np.indices((tiles, rows, columns)).reshape(3, -1)
    if tower.positions_per_second:  # Qwen2.5-VL counts time by the clock, and not in frames.
        step = np.float32(depth / sizing.fps) * np.float32(tower.positions_per_second)
        positions[0] = positions[0].astype(np.float32) * step
    tokens = np.full(tiles * length, placeholder)
    return Tiling(tokens, list(range(0, len(tokens), length)), length, positions, render)


def _qwen_grid(height: int, width: int, side: int, sizing: Sizing) -> tuple[int, int]:
    """Rows and columns of tokens: the nearest grid, scaled if its area is out of bounds."""
    if max(height, width) > MAX_ASPECT_RATIO * min(height, width):
        raise ValueError(
            f"it is {width}x{height}, and the model takes no side more than {MAX_ASPECT_RATIO} "
            "times the other; crop or pad it"
        )
    rows, columns = round(height / side), round(width / side)
    if rows * columns * side**2 > sizing.max_pixels:
        shrink = math.sqrt(height * width / sizing.max_pixels)
        return max(int(height / shrink / side), 1), max(int(width / shrink / side), 1)
    if rows * columns * side**2 < sizing.min_pixels:
        grow = math.sqrt(sizing.min_pixels / (height * width))
        return math.ceil(height * grow / side), math.ceil(width * grow / side)
    return rows, columns


def smolvlm_tiling(
    image: Image.Image, encode: Callable[[str], list[int]], config: ImageConfig, sizing: Sizing
) -> Tiling:
    """Square tiles, each labelled with its row and column, and last the whole image made small."""
    tower, side = config.tower, config.tower.tile_size
    assert side
    sizes = [_scaled(image.size, sizing.longest_edge, multiple=2)]
    if sizing.do_image_splitting:
        sizes.append(_scaled(sizes[0], math.ceil(max(sizes[0]) / side) * side, multiple=side))
    is_split = sizing.do_image_splitting and max(sizes[-1]) > side
    cells = list(np.ndindex(sizes[-1][1] // side, sizes[-1][0] // side)) if is_split else []

    def render() -> np.ndarray:
        whole = image
        for size in sizes:
            whole = whole.resize(size, config.resample)
        squares = [
            whole.crop((x * side, y * side, (x + 1) * side, (y + 1) * side)) for y, x in cells
        ]
        squares.append(whole.resize((side, side), config.resample))
        return np.stack([np.asarray(square) for square in squares])[:, None]

    labels = [
        ("\n" if y and not x else "") + f"{_BORDER}<row_{y + 1}_col_{x + 1}>" for y, x in cells
    ]
    labels.append(("\n\n" if cells else "") + f"{_BORDER}<global-img>")
    length = (side // (tower.patch_size * tower.merge_size)) ** 2
    tokens: list[int] = []
    offsets = []
    for label in labels:
        tokens += encode(label)
        offsets.append(len(tokens))
        tokens += [tower.image_token_id] * length
    return Tiling(np.array(tokens + encode(_BORDER)), offsets, length, None, render)


def _scaled(size: tuple[int, int], longest: int, multiple: int) -> tuple[int, int]:
    """The same shape with its longer side `longest`, and the other rounded up to a multiple."""
    width, height = size
    other = int(longest / (width / height) if width >= height else longest * (width / height))
    other = max(other + -other % multiple, 1)
    return (longest, other) if width >= height else (other, longest)
