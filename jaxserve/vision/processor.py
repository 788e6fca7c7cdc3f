"""What each family's processor does: resize an image or video, and give the tokens that it takes.

The arithmetic, roundings included, must give the sizes that transformers' processor gives, because
a trainer scores our rollouts with that one.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np
from PIL import Image

from jaxserve.checks import is_number, refuse
from jaxserve.models.vision_spec import VisionConfig
from jaxserve.text.codec import Codec


@dataclass(frozen=True)
class Expansion:
    """What the placeholder of one image or video expands to. Only `render` touches its pixels.

    It has one or more spans. A span is a run of placeholders for what the tower encodes at once.
    """

    tokens: np.ndarray  # [length]
    span_offsets: list[int]  # among `tokens`
    span_length: int
    positions: np.ndarray | None  # [3, length] time, row and column from 0, under M-RoPE
    render: Callable[[], np.ndarray]  # [spans, frames, height, width, 3] uint8
    lead: str = ""  # goes before `tokens`, and is tokenized with the text that it follows
    markers: tuple[int, int] | None = None  # replaced too, if they stand around the placeholder

    @property
    def placeholders(self) -> int:
        return len(self.span_offsets) * self.span_length


@dataclass(frozen=True)
class Processor(ABC):
    """A family adds a field for each setting that `mm_processor_kwargs` may change."""

    # What transformers assumes for settings that the checkpoint leaves out.
    DEFAULTS: ClassVar[Mapping[str, Any]]

    tower: VisionConfig = field(repr=False)
    resample: int  # one of Pillow's filters

    @classmethod
    @abstractmethod
    def required_settings(cls, tower: VisionConfig) -> dict[str, Any]:
        """The values that a checkpoint's processor must have, to agree with its tower."""

    @abstractmethod
    def with_settings(self, settings: Mapping[str, Any]) -> Self:
        """A copy with the sizes that one of the checkpoint's JSON files states."""

    @abstractmethod
    def with_options(self, options: Any) -> Self:
        """A copy with `mm_processor_kwargs` checked and applied."""

    def with_metadata(self, metadata: Mapping[str, Any]) -> Self:
        """A copy for one video, in a family that needs more of its metadata than the rate."""
        return self

    @property
    @abstractmethod
    def max_span_length(self) -> int:
        """The most tokens that the tower can be given at once, whatever the image."""

    @abstractmethod
    def expand(
        self, frames: Sequence[Image.Image], placeholder: int, codec: Codec | None, room: int
    ) -> Expansion:
        """For a video, or an image as one frame. Refuses one of more than `room` tokens."""


def read_options(options: Any, names: Sequence[str], edges: Mapping[str, str]) -> dict[str, Any]:
    """The `mm_processor_kwargs` that are set, by field. Their values are yet to be checked.

    They may be any of `names`, and `size`, whose keys `edges` maps to fields.
    """
    if options is None:
        return {}
    if not isinstance(options, Mapping):
        raise ValueError(f"mm_processor_kwargs must be a dict; got {options!r}")
    given = {name: value for name, value in options.items() if value is not None}
    if given.pop("do_sample_frames", False):
        raise ValueError(
            "mm_processor_kwargs: do_sample_frames must be False, since every frame is used; "
            "sample the frames first"
        )
    for name in given:
        if name != "size" and name not in names:
            raise ValueError(
                f"mm_processor_kwargs: {name!r} is not an option of this model; "
                f"it takes size, {', '.join(names)}"
            )
    size = given.pop("size", {})
    if not isinstance(size, Mapping) or not size.keys() <= edges.keys():
        raise ValueError(f"mm_processor_kwargs: size must be a dict of {list(edges)}; got {size!r}")
    return {edges[edge]: value for edge, value in size.items()} | given


def checked_flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool):
        refuse(f"mm_processor_kwargs: {name}", value, "True or False")
    return value


def checked_number(name: str, value: Any, low: float, high: float) -> float:
    if not (is_number(value) and low <= value <= high):
        refuse(f"mm_processor_kwargs: {name}", value, f"a number from {low} to {high}")
    return float(value)
