"""The shape of a vision tower."""

from dataclasses import dataclass

_ACTIVATIONS = ("gelu", "gelu_pytorch_tanh", "quick_gelu", "silu")


@dataclass(frozen=True)
class VisionConfig:
    family: str  # "qwen2_vl", "qwen2_5_vl", "qwen3_vl" or "idefics3"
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

    # Qwen3-VL
    table_side: int = 0  # rows, and columns, of the learned table of positions
    deepstack_layers: tuple[int, ...] = ()  # the ith one's features are added after decoder layer i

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
    def token_size(self) -> int:
        """In pixels a side."""
        return self.patch_size * self.merge_size

    @property
    def fixed_tokens(self) -> int | None:
        """The tokens of every encoded image, if the tower takes only one size."""
        if self.tile_size is None:
            return None
        return (self.tile_size // self.token_size) ** 2

    @property
    def reserved_token_ids(self) -> tuple[int, ...]:
        """The placeholders and the markers around them, which should never be sampled."""
        ids = (self.image_token_id, self.video_token_id, *self.marker_token_ids)
        return tuple(sorted({token for token in ids if token is not None}))
