"""The shape of a vision tower, read from config.json."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

_ACTIVATIONS = ("gelu", "gelu_pytorch_tanh", "quick_gelu", "silu")


@dataclass(frozen=True)
class VisionConfig:
    family: str  # "qwen2_vl", "qwen2_5_vl" or "idefics3"
    hidden_size: int
    intermediate_size: int
    num_layers: int
    num_heads: int
    activation: str
    patch_size: int
    merge_size: int  # a square of this many patches a side becomes one token
    image_token_id: int
    norm_eps: float = 1e-6

    # Qwen
    frames_per_patch: int = 1
    rope_theta: float = 10000.0
    video_token_id: int | None = None
    marker_token_ids: tuple[int, ...] = ()  # start, end and padding

    # Qwen2.5-VL
    window_size: int | None = None  # in tokens a side
    full_attention_layers: tuple[int, ...] = ()
    positions_per_second: float | None = None

    # SmolVLM
    tile_size: int | None = None  # in pixels a side

    def __post_init__(self) -> None:
        known = ("silu",) if self.family == "qwen2_5_vl" else _ACTIVATIONS
        if self.activation not in known:
            raise ValueError(f"vision_config.hidden_act={self.activation!r} is not one of {known}")

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_heads

    @property
    def patches_per_token(self) -> int:
        return self.merge_size**2

    @property
    def reserved_token_ids(self) -> tuple[int, ...]:
        """The tokens that stand for an image or frame one, and so should never be sampled."""
        ids = (self.image_token_id, self.video_token_id, *self.marker_token_ids)
        return tuple(sorted({i for i in ids if i is not None}))

    @classmethod
    def from_dict(cls, family: str, config: Mapping[str, Any]) -> "VisionConfig":
        tower = config.get("vision_config") or {}
        for field in ("in_channels", "in_chans", "num_channels"):
            if tower.get(field, 3) != 3:
                raise ValueError(f"vision_config.{field}={tower[field]} is not supported, only 3")
        if family == "idefics3":
            return cls._siglip(config, tower)
        return cls._qwen(family, config, tower)

    @classmethod
    def _siglip(cls, config: Mapping[str, Any], tower: Mapping[str, Any]) -> "VisionConfig":
        return cls(
            family="idefics3",
            hidden_size=tower.get("hidden_size", 1152),
            intermediate_size=tower.get("intermediate_size", 3072),
            num_layers=tower.get("num_hidden_layers", 12),
            num_heads=tower.get("num_attention_heads", 16),
            activation=tower.get("hidden_act", "gelu_pytorch_tanh"),
            patch_size=tower.get("patch_size", 32),
            merge_size=config.get("scale_factor", 2),
            image_token_id=config.get("image_token_id", 128257),
            norm_eps=tower.get("layer_norm_eps", 1e-6),
            tile_size=tower.get("image_size", 224),
        )

    @classmethod
    def _qwen(
        cls, family: str, config: Mapping[str, Any], tower: Mapping[str, Any]
    ) -> "VisionConfig":
        patch, merge = tower.get("patch_size", 14), tower.get("spatial_merge_size", 2)
        own: dict[str, Any]
        if family == "qwen2_vl":
            width = tower.get("embed_dim", 1280)
            own = dict(
                hidden_size=width,
                intermediate_size=int(width * tower.get("mlp_ratio", 4)),
                activation=tower.get("hidden_act", "quick_gelu"),
            )
        else:
            own = dict(
                hidden_size=tower.get("hidden_size", 3584),
                intermediate_size=tower.get("intermediate_size", 3420),
                activation=tower.get("hidden_act", "silu"),
                window_size=tower.get("window_size", 112) // (patch * merge),
                full_attention_layers=tuple(tower.get("fullatt_block_indexes", (7, 15, 23, 31))),
                positions_per_second=tower.get("tokens_per_second", 4),
            )
        markers = (
            config.get("vision_start_token_id", 151652),
            config.get("vision_end_token_id", 151653),
            config.get("vision_token_id"),
        )
        return cls(
            family=family,
            num_layers=tower.get("depth", 32),
            num_heads=tower.get("num_heads", 16),
            patch_size=patch,
            merge_size=merge,
            image_token_id=config.get("image_token_id", 151655),
            frames_per_patch=tower.get("temporal_patch_size", 2),
            rope_theta=(tower.get("rope_parameters") or {}).get("rope_theta", 10000.0),
            video_token_id=config.get("video_token_id", 151656),
            marker_token_ids=tuple(i for i in markers if i is not None),
            **own,
        )
