"""A model's maths in one form for every family: a tuple of layers, and what each one caches."""

import math
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxserve.models.quantization import Quantization
from jaxserve.models.rope import RopeConfig
from jaxserve.models.vision_spec import VisionConfig
from jaxserve.ops.attention import kv
from jaxserve.ops.delta.state import SHARD_AXES, state_shapes


@dataclass(frozen=True)
class BufferSpec:
    """One array of a layer's cache. Its first axis counts pages, or in a recurrent layer states."""

    page_shape: tuple[int, ...]  # the other axes, on one device
    dtype: np.dtype
    shard_axis: int  # the axis of the whole array that devices divide between them

    @property
    def page_bytes(self) -> int:
        return math.prod(self.page_shape) * self.dtype.itemsize

    def shape(self, pages: int, shards: int) -> tuple[int, ...]:
        """The whole array, over all devices."""
        shape = [pages, *self.page_shape]
        shape[self.shard_axis] *= shards
        return tuple(shape)


@dataclass(frozen=True)
class CacheSpec:
    """What a layer keeps between steps. Its cache is a tuple with an array for each buffer."""

    buffers: tuple[BufferSpec, ...]
    # Whether a sequence can go on from any position that it has passed. Forks, prefix cache hits
    # and discarded tokens all rely on this.
    resumes_anywhere: bool

    @property
    def page_bytes(self) -> int:
        """On each device."""
        return sum(buffer.page_bytes for buffer in self.buffers)

    @property
    def max_pages(self) -> int:
        """The most pages for which every buffer's rows, and one past them, have int32 indices."""
        rows = max(math.prod(buffer.page_shape[:-1]) for buffer in self.buffers)
        return (2**31 - 1) // rows - 1


@dataclass(frozen=True)
class NormSpec:
    """An RMS norm, which multiplies by `offset + weight`."""

    eps: float
    offset: float = 0


@dataclass(frozen=True)
class AttentionSpec:
    num_heads: int
    num_kv_heads: int
    head_dim: int
    qkv_bias: bool
    output_bias: bool
    qk_norm: NormSpec | None
    rope: RopeConfig
    window: int | None = None  # the tokens that a token sees, itself included; None for all
    query_gain: float = 1  # multiplies the usual head_dim ** -0.5, by way of the queries' norm
    has_gate: bool = False  # whether each query comes with a gate, for a sigmoid on its result

    def stored_kv_heads(self, shards: int) -> int:
        """KV heads on all devices together. They are repeated until each device has whole ones."""
        return math.lcm(self.num_kv_heads, shards)

    def cache(self, page_size: int, dtype: DTypeLike, shards: int) -> CacheSpec:
        kv_heads = self.stored_kv_heads(shards) // shards
        page_shape = kv.pages_shape(1, kv_heads, page_size, self.head_dim)[1:]
        pages = BufferSpec(page_shape, jnp.dtype(dtype), shard_axis=1)
        return CacheSpec((pages,), resumes_anywhere=True)


@dataclass(frozen=True)
class DeltaNetSpec:
    """Linear attention: each value head keeps a matrix in place of its tokens' keys and values."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int  # the tokens that the convolution of q, k and v reads
    norm: NormSpec  # of each head's result

    @property
    def qkv_widths(self) -> tuple[int, int, int]:
        keys = self.key_heads * self.key_dim
        return keys, keys, self.value_heads * self.value_dim

    def cache(self, page_size: int, dtype: DTypeLike, shards: int) -> CacheSpec:
        heads = self.key_heads // shards, self.value_heads // shards
        rows = state_shapes(*heads, self.key_dim, self.value_dim, self.conv_width, page_size, dtype)
        buffers = tuple(
            BufferSpec(row.shape, row.dtype, axis)
            for row, axis in zip(rows, SHARD_AXES, strict=True)
        )
        return CacheSpec(buffers, resumes_anywhere=False)


@dataclass(frozen=True)
class ExpertsSpec:
    count: int
    top_k: int  # the experts that each token uses
    normalize: bool  # whether the shares of a token's experts add up to one
    may_be_transposed: bool = False  # whether a stacked tensor may be [experts, inputs, outputs]
    shared_size: int = 0  # the width of one more expert, which every token uses


@dataclass(frozen=True)
class MLPSpec:
    """An MLP with a gate, or with `experts` many of them."""

    intermediate_size: int
    bias: bool
    activation: str = "silu"  # of the gate
    experts: ExpertsSpec | None = None


@dataclass(frozen=True)
class LayerSpec:
    """`x += mixer(mixer_norm(x))`, and then `x += mlp(mlp_norm(x))`."""

    mixer_norm: NormSpec
    mixer: AttentionSpec | DeltaNetSpec  # the part that lets a token see the tokens before it
    mlp_norm: NormSpec
    mlp: MLPSpec
    result_norm: NormSpec | None = None  # of the mixer's and the MLP's, before each is added


@dataclass(frozen=True)
class ModelConfig:
    """`families.read_config` makes one from a checkpoint's config.json."""

    architecture: str
    vocab_size: int  # rows of the output layer, which may be more than the tokenizer has
    hidden_size: int
    layers: tuple[LayerSpec, ...]
    final_norm: NormSpec
    tied_embeddings: bool
    embedding_scale: float = 1
    eos_token_ids: tuple[int, ...] = ()
    vision: VisionConfig | None = None
    decoder_prefix: str = "model"  # of the names of the decoder's tensors
    # Other prefixes that tensors come under, each with the published one that it stands for.
    # transformers 5 holds Qwen2-VL's modules under these.
    renamed: tuple[tuple[str, str], ...] = (
        ("model.language_model.", "model."),
        ("model.visual.", "visual."),
    )
    unused_prefixes: tuple[str, ...] = ()  # of tensors to skip: an unused tower, a draft head
    quantization: Quantization | None = None

    def caches(self, page_size: int, dtype: DTypeLike, shards: int) -> tuple[CacheSpec, ...]:
        """One for each layer."""
        return tuple(layer.mixer.cache(page_size, dtype, shards) for layer in self.layers)

    @property
    def attentions(self) -> tuple[AttentionSpec, ...]:
        """Those of the layers that have attention. There is at least one."""
        return tuple(layer.mixer for layer in self.layers if isinstance(layer.mixer, AttentionSpec))

    @property
    def delta_net(self) -> DeltaNetSpec | None:
        """That of the layers that have one."""
        mixers = (layer.mixer for layer in self.layers)
        return next((mixer for mixer in mixers if isinstance(mixer, DeltaNetSpec)), None)

    @property
    def is_recurrent(self) -> bool:
        """Whether some layers keep a state for each sequence, and no pages."""
        return self.delta_net is not None

    @property
    def ropes(self) -> tuple[RopeConfig, ...]:
        """The distinct ones among the layers."""
        return tuple(dict.fromkeys(attention.rope for attention in self.attentions))

    @property
    def windows(self) -> tuple[int | None, ...]:
        """The distinct ones among the layers. None stands for full attention."""
        return tuple(dict.fromkeys(attention.window for attention in self.attentions))

    @property
    def sliding_window(self) -> int | None:
        """The window of the layers that have one."""
        return next(filter(None, self.windows), None)

    @property
    def mlps(self) -> tuple[MLPSpec, ...]:
        """The distinct ones among the layers."""
        return tuple(dict.fromkeys(layer.mlp for layer in self.layers))

    @property
    def experts(self) -> ExpertsSpec | None:
        """Those of the layers that have them."""
        return next((mlp.experts for mlp in self.mlps if mlp.experts), None)

    @property
    def rope(self) -> RopeConfig:
        """The first attention's."""
        return self.attention.rope

    @property
    def position_axes(self) -> int:
        """Positions that a token has: one, or time, row and column under M-RoPE."""
        return len(self.rope.sections)

    @property
    def max_positions(self) -> int:
        return min(rope.max_positions for rope in self.ropes)

    @property
    def max_length(self) -> int:
        """The largest `max_model_len` that `check_length` accepts."""
        return self.max_positions

    def check_length(self, max_model_len: int) -> None:
        if max_model_len > self.max_positions:
            raise ValueError(
                f"max_model_len={max_model_len} is more than the model's {self.max_positions} "
                f"positions; set max_model_len to {self.max_length} or less"
            )

    # What all layers, or all that have attention, have in common. The engine needs only some of
    # these; the rest are for callers of `LLM.model_config`.

    @property
    def attention(self) -> AttentionSpec:
        return self.attentions[0]

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def num_heads(self) -> int:
        return self.attention.num_heads

    @property
    def num_kv_heads(self) -> int:
        return self.attention.num_kv_heads

    @property
    def group_size(self) -> int:
        """Query heads for each KV head."""
        return self.num_heads // self.num_kv_heads

    @property
    def head_dim(self) -> int:
        return self.attention.head_dim

    @property
    def qkv_bias(self) -> bool:
        return self.attention.qkv_bias

    @property
    def output_bias(self) -> bool:
        return self.attention.output_bias

    @property
    def qk_norm(self) -> bool:
        return self.attention.qk_norm is not None

    @property
    def intermediate_size(self) -> int:
        return self.layers[0].mlp.intermediate_size

    @property
    def mlp_bias(self) -> bool:
        return self.layers[0].mlp.bias

    @property
    def norm_eps(self) -> float:
        return self.final_norm.eps
