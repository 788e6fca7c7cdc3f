"""SmolVLM: an image is cut into square tiles, each labelled with text, and then shown whole."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from PIL import Image

from jaxserve.models.vision_spec import VisionConfig
from jaxserve.text.codec import Codec
from jaxserve.vision.processor import (
    Expansion,
    Processor,
    checked_flag,
    checked_number,
    read_options,
)

MAX_LONGEST_EDGE = 4096  # SmolVLM's own limit
_BORDER = "<fake_token_around_image>"

Size = tuple[int, int]  # width and height


@dataclass(frozen=True)
class SmolVLMProcessor(Processor):
    DEFAULTS: ClassVar[Mapping[str, Any]] = dict(
        image_mean=0.5, image_std=0.5, resample=Image.Resampling.LANCZOS
    )

    longest_edge: int = 4 * 364  # the length that an image is scaled to
    do_image_splitting: bool = True  # whether it is then cut into tiles
    do_resize: bool = True  # whether it is scaled at all

    @classmethod
    def required_settings(cls, tower: VisionConfig) -> dict[str, Any]:
        return dict(max_image_size=dict(longest_edge=tower.tile_size))

    def with_settings(self, settings: Mapping[str, Any]) -> Self:
        size = settings.get("size") or {}
        splitting = settings.get("do_image_splitting")
        return self.with_options(dict(size=size, do_image_splitting=splitting))

    def with_options(self, options: Any) -> Self:
        names = ("do_image_splitting", "do_resize")
        given = read_options(options, names, {"longest_edge": "longest_edge"})
        checked = {name: _checked(name, value) for name, value in given.items()}
        return dataclasses.replace(self, **checked)

    @property
    def max_span_length(self) -> int:
        assert self.tower.fixed_tokens is not None
        return self.tower.fixed_tokens

    def expand(
        self, frames: Sequence[Image.Image], placeholder: int, codec: Codec | None, room: int
    ) -> Expansion:
        """A span for each tile, and last one for the whole image at the size of a tile."""
        if codec is None:
            raise ValueError("this model labels an image with text; unset skip_tokenizer_init")
        (image,) = frames
        side = self.tower.tile_size
        assert side is not None

        # transformers resizes twice, and the pixels would differ if we did it once.
        sizes = [
            _scaled(image.size, self.longest_edge, multiple=2) if self.do_resize else image.size
        ]
        tiles: list[tuple[int, ...]] = []  # row and column
        if self.do_image_splitting:
            longest = math.ceil(max(sizes[0]) / side) * side
            width, height = _scaled(sizes[0], longest, multiple=side)
            sizes.append((width, height))
            if longest > side:
                tiles = list(np.ndindex(height // side, width // side))

        def render() -> np.ndarray:
            whole = image
            for size in sizes:
                whole = whole.resize(size, self.resample)
            squares = [
                whole.crop((column * side, row * side, (column + 1) * side, (row + 1) * side))
                for row, column in tiles
            ]
            squares.append(whole.resize((side, side), self.resample))
            return np.stack([np.asarray(square) for square in squares])[:, None]

        tokens: list[int] = []
        offsets = []
        for label in _labels(tiles):
            tokens += codec.encode(label, add_special_tokens=False)
            offsets.append(len(tokens))
            tokens += [placeholder] * self.max_span_length
        tokens += codec.encode(_BORDER, add_special_tokens=False)
        if len(tokens) > room:
            raise ValueError(
                f"it takes {len(tokens)} tokens, and max_model_len leaves room for "
                f"{room}; lower size or unset do_image_splitting in mm_processor_kwargs"
            )
        return Expansion(np.array(tokens), offsets, self.max_span_length, None, render)


def _labels(tiles: Sequence[tuple[int, ...]]) -> list[str]:
    """The text before each tile, and before the whole image."""
    labels = []
    for row, column in tiles:
        newline = "\n" if row > 0 and column == 0 else ""
        labels.append(f"{newline}{_BORDER}<row_{row + 1}_col_{column + 1}>")
    gap = "\n\n" if tiles else ""
    return [*labels, f"{gap}{_BORDER}<global-img>"]


def _scaled(size: Size, longest: int, multiple: int) -> Size:
    """The same shape with its longer side `longest`, and the other rounded up to a multiple."""
    width, height = size
    ratio = width / height
    other = int(longest / ratio if width >= height else longest * ratio)
    other = max(other + -other % multiple, 1)
    return (longest, other) if width >= height else (other, longest)


def _checked(name: str, value: Any) -> Any:
    if name == "longest_edge":
        return int(checked_number(name, value, 1, MAX_LONGEST_EDGE))
    return checked_flag(name, value)
