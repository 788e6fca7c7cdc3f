"""Every size that a compiled program depends on. All else about a step is data."""

from __future__ import annotations

import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxserve.config import MAX_LOGIT_BIASES, EngineConfig
from jaxserve.core.windows import frames_needed
from jaxserve.models.spec import CacheSpec, ModelConfig
from jaxserve.models.weights.checkpoint import Checkpoint
from jaxserve.ops.attention import Attention, kv
from jaxserve.ops.attention.tiles import BLOCK as KEY_BLOCK
from jaxserve.ops.backend import Backend
from jaxserve.ops.delta.whole import EXACT_PAGE_SIZE
from jaxserve.ops.sampling.logits import BLOCK
from jaxserve.runtime.devices.support import default_dtype
from jaxserve.speculation import Speculation
from jaxserve.vision.config import ImageConfig

# A step is padded to the next bucket. Up to about 128 tokens a GPU is busy reading weights and
# padding is nearly free; past that it costs in proportion. A CPU compiles slowly, so it gets few.
_GPU_TOKENS = (1, 16, 32, 64, 128, 192, 256, 384, 512, 640, 768, 1024, 1536, 2048, 4096, 6144, 8192)
_GPU_ROWS = (1, 16, 64, 128, 192, 256, 384, 512, 1024, 2048)
_CPU_TOKENS = (1, 16, 64, 256, 1024, 4096)
_CPU_ROWS = (4, 16, 64, 256, 1024)
_ROWS_FOR_DRAFTS = 256  # A larger step is bound by compute, so drafts would slow it.
# In plain decoding, attention's tiles grow for this many positions, then are replanned.
REPLAN_EVERY = 32


@dataclass(frozen=True)
class Geometry:
    model: ModelConfig
    mesh: Mesh
    dtype: Any
    backend: Backend
    page_size: int
    max_model_len: int
    max_sequences: int
    max_tokens: int
    max_logprobs: int
    logprobs_mode: str
    images: ImageConfig | None = None
    max_loras: int = 0
    max_lora_rank: int = 0
    lists_survivors: bool = False  # for `return_sampling_mask`
    lists_experts: bool = False  # for `enable_return_routed_experts`
    speculation: Speculation | None = None
    snapshots: int = 0  # of recurrent states, for the prefix cache
    page_dtype: Any = None  # of keys and values, if not `dtype`
    # The memory plan sets these. With no frames, layers with a window have a row for each page.
    pages: int = 0
    frames: int = 0

    @classmethod
    def resolve(cls, config: EngineConfig, checkpoint: Checkpoint, mesh: Mesh) -> Geometry:
        model = checkpoint.config
        device = mesh.local_devices[0]
        on_gpu = device.platform == "gpu"
        dtype = jnp.dtype(default_dtype(device) if config.dtype == "auto" else config.dtype)
        max_model_len = config.max_model_len or model.max_length
        model.check_length(max_model_len)
        group = model.num_heads // model.attention.stored_kv_heads(mesh.size)
        page_dtype = kv.page_dtype(config.kv_cache_dtype, dtype)
        exact = config.batch_invariant
        if exact and model.is_recurrent and config.block_size != EXACT_PAGE_SIZE:
            raise ValueError(
                f"batch_invariant=True needs block_size={EXACT_PAGE_SIZE} for DeltaNet layers, "
                f"which round a page at a time, not block_size={config.block_size}"
            )
        backend = Backend.choose(
            config.attention_kernel, device, dtype, model.head_dim, group, exact, page_dtype
        )
        if config.enable_return_routed_experts and model.experts is None:
            raise ValueError(
                f"enable_return_routed_experts=True needs experts, and this {model.architecture} "
                "has none"
            )
        images = None
        if model.vision:
            options = config.mm_processor_kwargs
            limits = config.limit_mm_per_prompt or {}
            images = ImageConfig.read(checkpoint.folder, model.vision, options, limits)
        takes_snapshots = model.is_recurrent and config.enable_prefix_caching
        return cls(
            model,
            mesh,
            dtype,
            backend,
            page_size=config.block_size,
            max_model_len=max_model_len,
            max_sequences=config.max_num_seqs,
            max_tokens=config.max_num_batched_tokens or (8192 if on_gpu else 512),
            max_logprobs=min(config.max_logprobs, model.vocab_size),
            logprobs_mode=config.logprobs_mode,
            images=images,
            max_loras=config.max_loras if config.enable_lora else 0,
            max_lora_rank=config.max_lora_rank if config.enable_lora else 0,
            lists_survivors=config.return_sampling_mask,
            lists_experts=config.enable_return_routed_experts,
            speculation=config.speculation,
            snapshots=max(config.max_num_seqs // 4, 4) if takes_snapshots else 0,
            page_dtype=page_dtype,
        )

    @cached_property
    def device(self) -> jax.Device:
        """The first in this process. The others are taken to be of its kind."""
        return self.mesh.local_devices[0]

    @property
    def kernel(self) -> str:
        return self.backend.kernel

    @property
    def on_gpu(self) -> bool:
        return self.device.platform == "gpu"

    @cached_property
    def kv_heads(self) -> int:
        """On each device."""
        return self.model.attention.stored_kv_heads(self.mesh.size) // self.mesh.size

    @cached_property
    def group_size(self) -> int:
        """Query heads for each of `kv_heads`."""
        return self.model.num_heads // (self.kv_heads * self.mesh.size)

    @property
    def max_drafts(self) -> int:
        """For one sequence in one step."""
        return self.speculation.drafts if self.speculation else 0

    @property
    def max_rows(self) -> int:
        """Sequences and drafts together, in one step."""
        with_drafts = min(self.max_sequences * (1 + self.max_drafts), _ROWS_FOR_DRAFTS)
        return max(self.max_sequences, with_drafts)

    @property
    def step_cost(self) -> int:
        """About how many tokens double the time of a step.

        On an H100 that is measured for dense models. With experts, more tokens read more weights.
        """
        return 220 if self.on_gpu and not self.model.experts else 48

    @property
    def table_width(self) -> int:
        """Pages in the longest sequence."""
        return -(-self.max_model_len // self.page_size)

    @property
    def padded_vocab(self) -> int:
        return self.model.vocab_size + -self.model.vocab_size % BLOCK

    @property
    def mask_words(self) -> int:
        return self.padded_vocab // 32

    @property
    def max_biases(self) -> int:
        return min(MAX_LOGIT_BIASES, self.model.vocab_size)

    @property
    def page_bytes(self) -> int:
        """One page's keys and values in all layers, and its token ids, on each device."""
        return sum(cache.page_bytes for cache in self.paged_caches) + 4 * self.page_size

    @property
    def frame_bytes(self) -> int:
        """The part of `page_bytes` that is in layers with a window."""
        layers = zip(self.paged_caches, self.model.attentions, strict=True)
        return sum(cache.page_bytes for cache, attention in layers if attention.window)

    @property
    def paged_bytes(self) -> int:
        """Of all pages and frames."""
        frameless = self.pages - self.frames if self.frames else 0
        return self.pages * self.page_bytes - frameless * self.frame_bytes

    @property
    def in_frames(self) -> list[bool]:
        """For each of `paged_caches`, whether its rows are frames and not pages."""
        return [bool(self.frames and attention.window) for attention in self.model.attentions]

    @property
    def reach(self) -> int:
        """The tokens whose frames a sequence holds.

        A tile can start this far before a window. It masks those keys, but that cancels no NaN.
        """
        widest = max(window or 0 for window in self.model.windows)
        return widest + KEY_BLOCK + REPLAN_EVERY + self.max_drafts

    @property
    def least_frames(self) -> int:
        step = self.max_sequences, self.max_tokens, self.max_drafts
        return frames_needed(self.page_size, self.reach, *step)

    @cached_property
    def caches(self) -> tuple[CacheSpec, ...]:
        """One for each layer."""
        caches = self.model.caches(self.page_size, self.dtype, self.mesh.size)
        if self.page_dtype is None:
            return caches
        # Only keys and values take the pages' dtype. A recurrent state keeps its own.
        paged = self.model.caches(self.page_size, self.page_dtype, self.mesh.size)
        return tuple(b if b.resumes_anywhere else a for a, b in zip(caches, paged, strict=True))

    @property
    def paged_caches(self) -> list[CacheSpec]:
        return [cache for cache in self.caches if cache.resumes_anywhere]

    @property
    def recurrent_caches(self) -> list[CacheSpec]:
        return [cache for cache in self.caches if not cache.resumes_anywhere]

    @property
    def state_rows(self) -> int:
        """Recurrent states: one for each slot, and then the snapshots."""
        return self.max_sequences + self.snapshots

    @cached_property
    def token_buckets(self) -> tuple[int, ...]:
        """Sizes of the forward program."""
        return self._buckets(_GPU_TOKENS if self.on_gpu else _CPU_TOKENS, self.max_tokens)

    @cached_property
    def row_buckets(self) -> tuple[int, ...]:
        """Sizes of the programs that work on one row a draw."""
        most = max(min(self.max_rows, self.max_tokens), 8 * self.backend.exact)
        return self._buckets(_GPU_ROWS if self.on_gpu else _CPU_ROWS, most)

    def _buckets(self, sizes: Sequence[int], most: int) -> tuple[int, ...]:
        if self.backend.exact:
            # Its products take rows in eights, and XLA rewrites arithmetic on a single row.
            return _up_to([max(size, 8) for size in sizes], most)
        return _up_to(sizes, most)

    @property
    def processor_buckets(self) -> tuple[int, ...]:
        """Sizes of the sampler's two halves. A GPU compiles them all at start-up, so it has few."""
        return _up_to((16,), self.row_buckets[-1]) if self.on_gpu else self.row_buckets

    @cached_property
    def copy_buckets(self) -> tuple[int, ...]:
        """Sizes of the programs that copy pages and that rank beams."""
        return _up_to((16, 128, 512), self.max_sequences)

    @cached_property
    def state_copy_buckets(self) -> tuple[int, ...]:
        """Sizes of the program that copies recurrent states. Padding costs as much as a copy."""
        return _up_to((1, 4, 16, 64) if self.on_gpu else (4,), self.state_rows)

    @cached_property
    def write_buckets(self) -> tuple[int, ...]:
        """Sizes of the programs that write slots, which run as often as a step needs."""
        return (8, 64) if self.on_gpu else (16,)

    @property
    def score_buckets(self) -> tuple[int, ...]:
        """Sizes of the program for prompt logprobs, which runs as often as a step needs."""
        sizes = (128, 512, 2048) if self.on_gpu else (16, 256)
        return sizes[: bisect.bisect_left(sizes, self.max_tokens) + 1]

    @property
    def scores_with_temperature(self) -> bool:
        """Scoring can give what sampling reports, and raw logprobs have no temperature."""
        return self.logprobs_mode != "raw_logprobs"

    @property
    def score_chunk(self) -> int:
        """Prompt positions whose logits exist at once."""
        return min(1024 if self.on_gpu else 128, self.score_buckets[-1])

    @cached_property
    def image_buckets(self) -> tuple[int, ...]:
        """Sizes of the vision tower's program, in tokens. Empty if no images are taken."""
        if not self.images or not self.images.max_image_tokens:
            return ()
        most = min(self.images.max_image_tokens, self.max_model_len)
        # A round size lets attention take its queries in equal blocks.
        doublings = [] if self.images.tower.fixed_tokens else range(8 if self.on_gpu else 4, 24)
        return _up_to([2**power for power in doublings], most + -most % 64)

    @property
    def feature_rows(self) -> int:
        """Image tokens kept on the device: four steps' worth, beside the largest image."""
        return 4 * self.max_tokens + self.image_buckets[-1] if self.image_buckets else 0

    @property
    def deepstack_depth(self) -> int:
        """How many of the first layers are followed by adding more of an image's features."""
        return len(self.images.tower.deepstack_layers) if self.images and self.image_buckets else 0

    def attentions(self, tokens: int) -> tuple[Attention, ...]:
        """Those of one forward program: one for each window that the layers have."""
        heads = self.kv_heads, self.group_size, self.model.head_dim
        rows = min(tokens, self.max_rows)
        exact = self.backend.exact
        return tuple(
            Attention(self.kernel, *heads, self.page_size, tokens, rows, window, exact)
            for window in self.model.windows
        )


def bucket(buckets: Sequence[int], size: int) -> int:
    return buckets[bisect.bisect_left(buckets, size)]


def _up_to(sizes: Sequence[int], most: int) -> tuple[int, ...]:
    return (*(size for size in sizes if size < most), most)
