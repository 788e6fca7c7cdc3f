"""The Qwen-VL models: an image keeps its shape, and is resized to a whole number of tokens."""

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

MAX_ASPECT_RATIO = 200  # Qwen's own limit
# The keys of transformers' `size`. Whatever their names say, they are areas.
_EDGES = {"shortest_edge": "min_pixels", "longest_edge": "max_pixels"}
_OPTIONS = ("min_pixels", "max_pixels", "fps", "resized_height", "resized_width", "do_resize")


@dataclass(frozen=True)
class QwenProcessor(Processor):
    DEFAULTS: ClassVar[Mapping[str, Any]] = dict(
        image_mean=(0.48145466, 0.4578275, 0.40821073),
        image_std=(0.26862954, 0.26130258, 0.27577711),
        resample=Image.Resampling.BICUBIC,
    )
    EDGES: ClassVar[Mapping[str, str]] = _EDGES

    # Bounds on the area of an image or frame.
    min_pixels: int = 56 * 56
    max_pixels: int = 1280 * 28 * 28
    fps: float = 2.0
    # A size to take in place of the image's own, before it is rounded and bounded.
    resized_height: int | None = None
    resized_width: int | None = None
    do_resize: bool = True

    @classmethod
    def required_settings(cls, tower: VisionConfig) -> dict[str, Any]:
        return dict(
            patch_size=tower.patch_size,
            merge_size=tower.merge_size,
            temporal_patch_size=tower.frames_per_patch,
        )

    def with_settings(self, settings: Mapping[str, Any]) -> Self:
        size = settings.get("size") or {}
        options = {
            name: settings.get(name) or size.get(name) or size.get(edge)
            for edge, name in _EDGES.items()
        }
        return self.with_options(options)

    def with_options(self, options: Any) -> Self:
        given = read_options(options, _OPTIONS, self.EDGES)
        checked = {name: _checked(name, value) for name, value in given.items()}
        changed = dataclasses.replace(self, **checked)
        if (changed.resized_height is None) != (changed.resized_width is None):
            raise ValueError("mm_processor_kwargs: resized_height and resized_width go together")
        if changed.resized_height and not changed.do_resize:
            raise ValueError("mm_processor_kwargs: resized_height needs do_resize=True")
        if changed.min_pixels <= changed.max_pixels:
            return changed
        if "min_pixels" not in given:
            return dataclasses.replace(changed, min_pixels=changed.max_pixels)
        raise ValueError(
            f"mm_processor_kwargs: min_pixels={changed.min_pixels} is more than "
            f"max_pixels={changed.max_pixels}"
        )

    @property
    def max_span_length(self) -> int:
        return self._most_tokens(self.min_pixels, self.max_pixels)

    def _most_tokens(self, min_pixels: float, max_pixels: float) -> int:
        least = min_pixels / self.tower.token_size**2
        most = max_pixels / self.tower.token_size**2
        # Both bounds can be passed: a thin image keeps a whole row, and a small one is rounded up.
        thin = math.sqrt(most * MAX_ASPECT_RATIO)
        long_side = math.sqrt(least * MAX_ASPECT_RATIO) + 1
        short_side = math.sqrt(least / MAX_ASPECT_RATIO) + 1
        return int(max(most, thin, long_side * short_side))

    def expand(
        self, frames: Sequence[Image.Image], placeholder: int, codec: Codec | None, room: int
    ) -> Expansion:
        """One span for an image, or one for each pair of a video's frames."""
        tower = self.tower
        depth = tower.frames_per_patch
        height = self.resized_height or frames[0].height
        width = self.resized_width or frames[0].width
        rows, columns = self._grid(height, width, len(frames))
        spans = math.ceil(len(frames) / depth)
        span_length = rows * columns
        length = spans * span_length
        if length > room:
            raise ValueError(
                f"it takes {length} tokens, and max_model_len leaves room for {room}; "
                "lower max_pixels in mm_processor_kwargs"
            )

        def render() -> np.ndarray:
            size = (columns * tower.token_size, rows * tower.token_size)
            resized = [np.asarray(frame.resize(size, self.resample)) for frame in frames]
            if len(resized) > 1:  # A video's last frame is repeated to fill its span.
                resized += resized[-1:] * (-len(resized) % depth)
            return np.stack(resized).reshape(spans, -1, *resized[0].shape)

        positions = np.indices((spans, rows, columns)).reshape(3, -1)
        if tower.positions_per_second:  # Qwen2.5-VL counts time in seconds, and not in frames.
            step = np.float32(depth / self.fps) * np.float32(tower.positions_per_second)
            positions[0] = positions[0].astype(np.float32) * step
        offsets = list(range(0, length, span_length))
        return Expansion(np.full(length, placeholder), offsets, span_length, positions, render)

    def _grid(self, height: int, width: int, frames: int) -> tuple[int, int]:
        """Rows and columns of tokens, as transformers' `smart_resize` chooses them."""
        return self._fit(height, width, 1, self.min_pixels, self.max_pixels)

    def _fit(self, height: int, width: int, frames: int, least: int, most: int) -> tuple[int, int]:
        """The grid at which `frames` frames together have from `least` to `most` pixels."""
        if max(height, width) > MAX_ASPECT_RATIO * min(height, width):
            raise ValueError(
                f"it is {width}x{height}, and the model takes no side more than {MAX_ASPECT_RATIO} "
                "times the other; crop or pad it"
            )
        side = self.tower.token_size
        if not self.do_resize:
            if height % side or width % side:
                raise ValueError(
                    f"it is {width}x{height}, and do_resize=False needs multiples of {side}"
                )
            return height // side, width // side
        rows = round(height / side)
        columns = round(width / side)
        area = frames * rows * columns * side**2
        if area > most:
            shrink = math.sqrt(frames * height * width / most)
            rows = max(int(height / shrink / side), 1)
            columns = max(int(width / shrink / side), 1)
        elif area < least:
            grow = math.sqrt(least / (frames * height * width))
            rows = math.ceil(height * grow / side)
            columns = math.ceil(width * grow / side)
        return rows, columns


def _checked(name: str, value: Any) -> Any:
    if name == "do_resize":
        return checked_flag(name, value)
    if name != "fps":
        return int(checked_number(name, value, 1, 2**32))
    if isinstance(value, list | tuple) and len(value) == 1:
        (value,) = value  # the engine's own options may come from qwen-vl-utils too
    return checked_number(name, value, 0.001, 1000)
