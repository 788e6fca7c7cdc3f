"""How a checkpoint wants its images sized and scaled, read from its processor's JSON files."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from jaxserve.models.vision_spec import VisionConfig
from jaxserve.settings_files import (
    Check,
    Fields,
    dict_of,
    flag,
    integer,
    naming,
    number,
    one_or_list_of,
    optional,
    positive,
    read_json,
    section,
)
from jaxserve.vision.processor import Processor
from jaxserve.vision.qwen import QwenProcessor
from jaxserve.vision.qwen3_video import Qwen3VideoProcessor
from jaxserve.vision.smolvlm import SmolVLMProcessor

# For images, and for videos.
_PROCESSORS: dict[str, tuple[type[Processor], type[Processor]]] = {
    "qwen2_vl": (QwenProcessor, QwenProcessor),
    "qwen2_5_vl": (QwenProcessor, QwenProcessor),
    "qwen3_vl": (QwenProcessor, Qwen3VideoProcessor),
    "idefics3": (SmolVLMProcessor, SmolVLMProcessor),
}
_PIXELS = optional(integer(0, 2**31))


def _per_channel(inner: Check) -> Check:
    def check(field: str, value: Any) -> Any:
        if isinstance(value, list) and len(value) not in (1, 3):
            raise ValueError(f"{field} must have a number for each of 3 channels; got {value}")
        return optional(one_or_list_of(inner))(field, value)

    return check


_FIELDS: Fields = {
    "do_resize": optional(flag),
    "do_rescale": optional(flag),
    "do_normalize": optional(flag),
    "do_image_splitting": optional(flag),
    "cap_pixels_per_frame": optional(flag),
    "max_video_tokens": integer(1),
    "resample": integer(0, 5),  # Pillow's filters
    "rescale_factor": optional(positive()),
    "image_mean": _per_channel(number()),
    "image_std": _per_channel(positive()),
    "min_pixels": _PIXELS,
    "max_pixels": _PIXELS,
    "size": optional(dict_of(_PIXELS)),
    "max_image_size": dict_of(_PIXELS),
    "patch_size": integer(1),
    "merge_size": integer(1),
    "temporal_patch_size": integer(1),
}


@dataclass(frozen=True, eq=False)
class ImageConfig:
    tower: VisionConfig
    image: Processor
    video: Processor
    limits: Mapping[str, int]  # the most images, and videos, that a prompt may have
    gain: np.ndarray  # [3] float32; the tower takes `pixel * gain + offset`
    offset: np.ndarray

    @property
    def max_image_tokens(self) -> int:
        """The most that the tower is ever given at once."""
        processors = {"image": self.image, "video": self.video}
        in_use = [processors[kind] for kind in processors if self.limits.get(kind) != 0]
        return max((processor.max_span_length for processor in in_use), default=0)

    @classmethod
    def read(
        cls, folder: Path, tower: VisionConfig, options: Any, limits: Mapping[str, int]
    ) -> "ImageConfig":
        """The checkpoint's settings, with the engine's `mm_processor_kwargs` laid over them."""
        family, video_family = _PROCESSORS[tower.family]
        image_file, image = _read_settings(folder, "image_processor", "preprocessor_config.json")
        video_file, video = _read_settings(
            folder, "video_processor", "video_preprocessor_config.json"
        )
        settings = {**family.DEFAULTS, **image}
        with naming(image_file):
            _require(settings, dict(do_resize=True, **family.required_settings(tower)))
            gain, offset = _normalization(settings)
            for_images = family(tower, settings["resample"]).with_settings(image)
        with naming(video_file):
            for_videos = video_family(tower, settings["resample"]).with_settings(video or image)
        return cls(
            tower=tower,
            image=for_images.with_options(options),
            video=for_videos.with_options(options),
            limits=limits,
            gain=gain,
            offset=offset,
        )


def _read_settings(folder: Path, key: str, name: str) -> tuple[Path, dict[str, Any]]:
    """transformers 5 saves all processors in one file, and earlier versions each in its own."""
    shared = folder / "processor_config.json"
    settings = read_json(shared, {key: optional(section(_FIELDS))}).get(key)
    if settings:
        return shared, settings
    return folder / name, read_json(folder / name, _FIELDS)


def _require(settings: Mapping[str, Any], required: Mapping[str, Any]) -> None:
    for name, value in required.items():
        if settings.get(name, value) != value:
            raise ValueError(
                f"the image processor's {name}={settings[name]} is not supported; "
                f"this model needs {value}"
            )


def _normalization(settings: Mapping[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    """`(pixel * scale - mean) / std`, as a gain and an offset for each channel."""
    scale = settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1
    normalized = settings.get("do_normalize", True)
    mean = settings["image_mean"] if normalized else 0
    std = settings["image_std"] if normalized else 1
    for name, value in dict(rescale_factor=scale, image_mean=mean, image_std=std).items():
        if value is None:
            raise ValueError(f"{name} is in use, so it must not be null")
    mean = np.broadcast_to(mean, 3)
    std = np.broadcast_to(std, 3)
    return (scale / std).astype(np.float32), (-mean / std).astype(np.float32)
