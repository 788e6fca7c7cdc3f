"""Which tower each family has."""

from jaxserve.models.towers.qwen import QwenTower
from jaxserve.models.towers.qwen3 import Qwen3Tower
from jaxserve.models.towers.siglip import SiglipTower
from jaxserve.models.vision_spec import VisionConfig

Tower = QwenTower | Qwen3Tower | SiglipTower

_TOWERS: dict[str, type[Tower]] = {
    "qwen2_vl": QwenTower,
    "qwen2_5_vl": QwenTower,
    "qwen3_vl": Qwen3Tower,
    "idefics3": SiglipTower,
}


def build_tower(config: VisionConfig, text_width: int) -> Tower:
    return _TOWERS[config.family](config, text_width)
