"""Qwen3-VL's videos: each pair of frames is an image, after its time as text.

<0.2 seconds><|vision_start|>...<|vision_end|><1.2 seconds><|vision_start|>...<|vision_end|>
"""

from __future__ import annotations

import dataclasses
import math
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from PIL import Image

from jaxserve.text.codec import Codec
from jaxserve.vision.processor import Expansion, checked_number
from jaxserve.vision.qwen import QwenProcessor

_EDGES = {"shortest_edge": "min_video_pixels", "longest_edge": "max_video_pixels"}


@dataclass(frozen=True)
class Qwen3VideoProcessor(QwenProcessor):
    """Here `size` bounds the pixels of all frames together, as it does in transformers."""

    EDGES: ClassVar[Mapping[str, str]] = _EDGES

    min_pixels: int = 1
    max_pixels: int = 2**32
    min_video_pixels: int = 128 * 32 * 32
    max_video_pixels: int = 768 * 32 * 32
    max_frame_tokens: int | None = None  # set by the checkpoint's `cap_pixels_per_frame`
    fps: float = 24.0  # what transformers assumes of a video without metadata
    frame_indices: tuple[float, ...] | None = None  # in the file that `fps` then describes

    def with_settings(self, settings: Mapping[str, Any]) -> Self:
        size = settings.get("size") or {}
        sized = self.with_options(
            dict(size={edge: size[edge] for edge in _EDGES if size.get(edge)})
        )
        if not settings.get("cap_pixels_per_frame"):
            return sized
        return dataclasses.replace(sized, max_frame_tokens=settings.get("max_video_tokens", 768))

    def with_metadata(self, metadata: Mapping[str, Any]) -> Self:
        indices = metadata.get("frames_indices")
        if indices is None:
            return self
        try:
            indices = tuple(float(index) for index in indices)
        except (TypeError, ValueError):
            raise ValueError(
                f"the metadata's frames_indices must be numbers; got {reprlib.repr(indices)}"
            ) from None
        fps = checked_number("fps", metadata.get("fps") or self.fps, 0.001, 10**6)
        return dataclasses.replace(self, fps=fps, frame_indices=indices)

    @property
    def max_span_length(self) -> int:
        depth = self.tower.frames_per_patch
        least, most = self._bounds(depth)  # The shortest video has the largest frames.
        return self._most_tokens(least / depth, most / depth)

    def expand(
        self, frames: Sequence[Image.Image], placeholder: int, codec: Codec | None, room: int
    ) -> Expansion:
        if codec is None:
            raise ValueError("this model labels a video with text; unset skip_tokenizer_init")
        plain = super().expand(frames, placeholder, codec, room)
        assert plain.positions is not None
        grid = plain.positions[:, : plain.span_length]
        start, end = self.tower.marker_token_ids[:2]
        labels = [f"<{time:.1f} seconds>" for time in self._times(len(frames))]

        tokens: list[int] = []
        offsets = []
        positions = []
        position = 0
        for index, label in enumerate(labels):
            text = codec.encode(label, add_special_tokens=False) if index else []
            tokens += [*text, start]
            offsets.append(len(tokens))
            tokens += [placeholder] * plain.span_length + [end]
            corner = position + len(text) + 1
            closing = corner + grid.max() + 1
            positions.append(np.tile(np.arange(position, corner), (3, 1)))
            positions.append(corner + grid)
            positions.append(np.full((3, 1), closing))
            position = closing + 1
        return dataclasses.replace(
            plain,
            tokens=np.array(tokens),
            span_offsets=offsets,
            positions=np.hstack(positions),
            lead=labels[0],
            markers=(start, end),
        )

    def _times(self, frames: int) -> list[float]:
        """For each span, the seconds midway between its first frame and its last."""
        indices = range(frames) if self.frame_indices is None else self.frame_indices
        if len(indices) != frames:
            raise ValueError(f"it has {frames} frames, and {len(indices)} frames_indices")
        seconds = [index / self.fps for index in indices]
        depth = self.tower.frames_per_patch
        spans = [seconds[first : first + depth] for first in range(0, frames, depth)]
        return [(span[0] + span[-1]) / 2 for span in spans]

    def _grid(self, height: int, width: int, frames: int) -> tuple[int, int]:
        side = self.tower.token_size
        if self.do_resize and min(height, width) < side:
            grow = side / min(height, width)
            height = int(height * grow)
            width = int(width * grow)
        return self._fit(height, width, self._padded(frames), *self._bounds(frames))

    def _bounds(self, frames: int) -> tuple[int, int]:
        """On the pixels of all frames together."""
        most = self.max_video_pixels
        if self.max_frame_tokens:
            each = min(self.max_frame_tokens * self.tower.token_size**2, most // frames)
            most = max(each, int(self.min_video_pixels * 1.05)) * frames
        most = min(most, self.max_pixels * self._padded(frames))
        least = max(self.min_video_pixels, self.min_pixels * self._padded(frames))
        return min(least, most), most

    def _padded(self, frames: int) -> int:
        depth = self.tower.frames_per_patch
        return math.ceil(frames / depth) * depth
