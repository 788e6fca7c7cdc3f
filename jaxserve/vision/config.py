"""How a checkpoint wants its images sized and scaled, read from its processor's JSON files."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from jaxserve.files import read_json
from jaxserve.models.towers.config import VisionConfig
from jaxserve.vision.processor import Processor
from jaxserve.vision.qwen import QwenProcessor
from jaxserve.vision.smolvlm import SmolVLMProcessor

_PROCESSORS: dict[str, type[Processor]] = {
    "qwen2_vl": QwenProcessor,
    "qwen2_5_vl": QwenProcessor,
    "idefics3": SmolVLMProcessor,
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
        family = _PROCESSORS[tower.family]
        image = _read_settings(folder, "image_processor", "preprocessor_config.json")
        video = _read_settings(folder, "video_processor", "video_preprocessor_config.json")
        settings = {**family.DEFAULTS, **image}
        _require(settings, dict(do_resize=True, **family.required_settings(tower)))
        processor = family(tower, settings["resample"])
        gain, offset = _normalization(settings)
        return cls(
            tower=tower,
            image=processor.with_settings(image).with_options(options),
            video=processor.with_settings(video or image).with_options(options),
            limits=limits,
            gain=gain,
            offset=offset,
        )


def _read_settings(folder: Path, key: str, file: str) -> dict[str, Any]:
    """transformers 5 saves all processors in one file, and earlier versions each in its own."""
    return read_json(folder / "processor_config.json").get(key) or read_json(folder / file)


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
    mean = np.broadcast_to(settings["image_mean"] if normalized else 0, 3)
    std = np.broadcast_to(settings["image_std"] if normalized else 1, 3)
    return (scale / std).astype(np.float32), (-mean / std).astype(np.float32)
