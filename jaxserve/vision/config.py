"""How a checkpoint wants its images sized and scaled, read from its processor's JSON files."""

import dataclasses
import math
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from jaxserve.files import read_json
from jaxserve.models.towers.config import VisionConfig

MAX_ASPECT_RATIO = 200  # Qwen's own limit
MAX_LONGEST_EDGE = 4096  # SmolVLM's

_QWEN: dict[str, Any] = dict(
    image_mean=(0.48145466, 0.4578275, 0.40821073),
    image_std=(0.26862954, 0.26130258, 0.27577711),
    resample=3,  # Pillow's bicubic
)
_SMOLVLM = dict(image_mean=0.5, image_std=0.5, resample=1)  # Lanczos


@dataclass(frozen=True)
class Sizing:
    """The settings that `mm_processor_kwargs` may change."""

    # Qwen: bounds on the area of an image or frame, and how far apart in time frames are.
    min_pixels: int = 56 * 56
    max_pixels: int = 1280 * 28 * 28
    fps: float = 2.0
    # SmolVLM: the length that an image is scaled to, and whether it is then cut into tiles.
    longest_edge: int = 4 * 364
    do_image_splitting: bool = True

    def changed(self, options: Any, tower: VisionConfig) -> "Sizing":
        if not isinstance(options, Mapping | None):
            raise ValueError(f"mm_processor_kwargs must be a dict; got {options!r}")
        known = ("do_image_splitting",) if tower.tile_size else ("min_pixels", "max_pixels", "fps")
        for name in options or ():
            if name not in (*known, "size"):
                raise ValueError(
                    f"mm_processor_kwargs: {name!r} is not an option of this model; "
                    f"it takes size, {', '.join(known)}"
                )
        given = {name: value for name, value in (options or {}).items() if value is not None}
        given = _from_size(given.pop("size", {}), tower) | given
        checked = {name: _checked(name, value) for name, value in given.items()}
        sizing = dataclasses.replace(self, **checked)
        if sizing.min_pixels <= sizing.max_pixels:
            return sizing
        if "min_pixels" not in given:
            return dataclasses.replace(sizing, min_pixels=sizing.max_pixels)
        raise ValueError(
            f"mm_processor_kwargs: min_pixels={sizing.min_pixels} is more than "
            f"max_pixels={sizing.max_pixels}"
        )


@dataclass(frozen=True, eq=False)
class ImageConfig:
    tower: VisionConfig
    image: Sizing
    video: Sizing
    limits: Mapping[str, int]  # the most images, and videos, that a prompt may have
    resample: int
    gain: np.ndarray  # [3] float32; the tower takes `pixel * gain + offset`
    offset: np.ndarray
    max_image_tokens: int  # the most that the tower is ever given at once

    @classmethod
    def read(
        cls, folder: Path, tower: VisionConfig, options: Any, limits: Mapping[str, int]
    ) -> "ImageConfig":
        """The checkpoint's settings, with the engine's `mm_processor_kwargs` laid over them."""
        nested = read_json(folder / "processor_config.json")  # as transformers 5 saves them
        image = nested.get("image_processor") or read_json(folder / "preprocessor_config.json")
        video = nested.get("video_processor") or read_json(
            folder / "video_preprocessor_config.json"
        )
        stated: dict[str, Any] = (_SMOLVLM if tower.tile_size else _QWEN) | image
        _refuse_what_we_lack(stated, tower)
        sizings = {
            kind: _sizing(each, tower).changed(options, tower)
            for kind, each in (("image", image), ("video", video or image))
        }
        largest = [_most_tokens(sizings[kind], tower) for kind in sizings if limits.get(kind) != 0]

        scale = stated.get("rescale_factor", 1 / 255) if stated.get("do_rescale", True) else 1
        normalized = stated.get("do_normalize", True)
        mean, std = (stated["image_mean"], stated["image_std"]) if normalized else (0, 1)
        std = np.broadcast_to(std, 3)
        return cls(
            tower=tower,
            image=sizings["image"],
            video=sizings["video"],
            limits=limits,
            resample=stated["resample"],
            gain=(scale / std).astype(np.float32),
            offset=(-np.asarray(mean) / std).astype(np.float32),
            max_image_tokens=max(largest, default=0),
        )


def _sizing(stated: Mapping[str, Any], tower: VisionConfig) -> Sizing:
    size = stated.get("size") or {}
    if tower.tile_size:
        options = dict(size=size, do_image_splitting=stated.get("do_image_splitting"))
    else:
        options = {
            name: stated.get(name) or size.get(name) or size.get(edge)
            for name, edge in (("min_pixels", "shortest_edge"), ("max_pixels", "longest_edge"))
        }
    return Sizing().changed(options, tower)


def _from_size(size: Any, tower: VisionConfig) -> dict[str, Any]:
    """transformers' `size`. Whatever their names say, Qwen's two edges are areas."""
    names = {"shortest_edge": "min_pixels", "longest_edge": "max_pixels"}
    if tower.tile_size:
        names = {"longest_edge": "longest_edge"}
    if not isinstance(size, Mapping) or not size.keys() <= names.keys():
        raise ValueError(f"mm_processor_kwargs: size must be a dict of {list(names)}; got {size!r}")
    return {names[edge]: value for edge, value in size.items()}


def _checked(name: str, value: Any) -> Any:
    if name == "do_image_splitting":
        if not isinstance(value, bool):
            raise ValueError(f"mm_processor_kwargs: {name} must be True or False; got {value!r}")
        return value
    if name == "fps" and isinstance(value, list | tuple) and len(value) == 1:
        (value,) = value  # qwen-vl-utils gives one for each video
    low, high = {"fps": (0.001, 1000), "longest_edge": (1, MAX_LONGEST_EDGE)}.get(name, (1, 2**32))
    number: Any = value if isinstance(value, numbers.Real) else math.nan
    if isinstance(value, bool) or not low <= number <= high:
        raise ValueError(
            f"mm_processor_kwargs: {name} must be a number from {low} to {high}; got {value!r}"
        )
    return float(number) if name == "fps" else int(number)


def _most_tokens(sizing: Sizing, tower: VisionConfig) -> int:
    side = tower.patch_size * tower.merge_size
    if tower.tile_size:
        return (tower.tile_size // side) ** 2
    least, most = sizing.min_pixels / side**2, sizing.max_pixels / side**2
    # Both can overshoot: a thin image keeps a whole row, and a small one is rounded up.
    thin = math.sqrt(most * MAX_ASPECT_RATIO)
    enlarged = (math.sqrt(least * MAX_ASPECT_RATIO) + 1) * (math.sqrt(least / MAX_ASPECT_RATIO) + 1)
    return int(max(most, thin, enlarged))


def _refuse_what_we_lack(stated: Mapping[str, Any], tower: VisionConfig) -> None:
    expected: dict[str, Any] = dict(do_resize=True)
    if tower.tile_size:
        expected |= dict(max_image_size=dict(longest_edge=tower.tile_size))
    else:
        expected |= dict(
            patch_size=tower.patch_size,
            merge_size=tower.merge_size,
            temporal_patch_size=tower.frames_per_patch,
        )
    for name, value in expected.items():
        if stated.get(name, value) != value:
            raise ValueError(
                f"the image processor's {name}={stated[name]} is not supported; "
                f"this model needs {value}"
            )
