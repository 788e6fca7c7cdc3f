"""The memory plan: every claim on the device is counted, and the pages get what is left."""

from __future__ import annotations

import dataclasses
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax

from jaxserve.config import EngineConfig
from jaxserve.models.spec import MLPSpec
from jaxserve.runtime.devices.cuda import Cards
from jaxserve.runtime.executor import Executor
from jaxserve.runtime.geometry import Geometry
from jaxserve.runtime.programs.vision import estimate_tower_workspace

GIB = 2**30
# What the driver counts as ours beyond JAX's arrays. The CUDA context, libraries, kernels and
# graphs take about a third. The rest is for gaps in the allocator's pool: a small array can split
# a freed workspace, and the next step's is then mapped beside it.
RESERVE = 2 * GIB
NCCL_RESERVE = GIB  # for its buffers, when there are several GPUs
CPU_PAGE_BYTES = GIB

log = logging.getLogger("jaxserve")


@dataclass(frozen=True)
class MemoryPlan:
    """Bytes on each device, by what claims them. No request can add a claim or enlarge one."""

    claims: dict[str, int]
    pages: int
    page_size: int
    ceiling: int | None  # None on a CPU

    @property
    def total(self) -> int:
        return sum(self.claims.values())

    @property
    def allocated(self) -> int:
        """What JAX itself may hold."""
        return sum(size for name, size in self.claims.items() if not name.startswith("reserve"))

    def __str__(self) -> str:
        rows = {**self.claims, "total": self.total}
        if self.ceiling is not None:
            rows["ceiling"] = self.ceiling
        width = max(map(len, rows))
        return "\n".join(f"{name:<{width}}  {size / GIB:8.3f} GiB" for name, size in rows.items())


class Planner:
    """Sizes the pages.

    Their number is a shape of the programs, whose needs are known only once they are compiled.
    So it starts from an estimate, and `confirm` starts over if the compiled programs need more.
    """

    def __init__(
        self,
        config: EngineConfig,
        geometry: Geometry,
        build: Callable[[Geometry], Executor],
        card: Cards | None,
    ) -> None:
        self._config = config
        self._build = build
        self._wanted = geometry
        self._ceiling = self._available = None
        if card:
            self._ceiling = int(card.memory()[1] * config.gpu_memory_utilization)
            self._available = card.available()
        self._size("workspace (estimated)", _estimate_workspace(geometry))

    def confirm(self) -> None:
        """Waits for all programs to compile, and puts their real needs in the plan."""
        while True:
            name, size = key = max(self.executor.programs, key=self.executor.workspace)
            label = f"workspace ({name}, {size} rows)"
            workspace = self.executor.workspace(key)
            self.plan = self._plan(label, workspace)
            if self._ceiling is None or self.plan.total <= self._ceiling:
                return
            self._size(label, workspace)
            self.executor.start_compiling()

    def _size(self, label: str, workspace: int) -> None:
        config = self._config
        wanted = self._wanted
        self.geometry = wanted
        self.executor = self._build(wanted)
        pages, frames = self._count_pages(self._plan(label, workspace).total)
        length = wanted.max_model_len
        if config.max_model_len is None and 0 < pages * wanted.page_size < length:
            length = pages * wanted.page_size
            log.warning("The KV pages hold %d tokens, so that is max_model_len.", length)
        self.geometry = dataclasses.replace(
            wanted, pages=pages, frames=frames, max_model_len=length
        )
        self.executor = self._build(self.geometry)
        self.plan = self._plan(label, workspace)
        if problem := self._problem():
            raise ValueError(f"{problem}\n{self.plan}")

    def _count_pages(self, spoken_for: int) -> tuple[int, int]:
        """The pages, and the frames."""
        config = self._config
        geometry = self._wanted
        if config.num_gpu_blocks_override:
            pages = config.num_gpu_blocks_override
            return pages, _count_frames(geometry, pages)
        if config.kv_cache_memory_bytes:
            return _divide(geometry, config.kv_cache_memory_bytes // geometry.page_bytes)
        if self._ceiling is None:
            fitting = max(CPU_PAGE_BYTES // geometry.page_bytes, geometry.table_width)
        else:
            fitting = max(0, self._ceiling - spoken_for) // geometry.page_bytes
            # Six significant bits, so that a slightly different card still hits the compile cache.
            fitting -= fitting % (1 << max(0, fitting.bit_length() - 6))
        # Twice what all sequences can hold leaves the prefix cache as much again.
        useful = min(2 * geometry.max_sequences * geometry.table_width, _addressable(geometry))
        if useful <= fitting:
            return useful, 0
        pages, frames = _divide(geometry, fitting)
        return min(useful, pages), frames

    def _plan(self, label: str, workspace: int) -> MemoryPlan:
        geometry = self.geometry
        buffers = self.executor.shapes
        weights = _bytes(buffers["weights"])
        paged = geometry.paged_bytes
        in_frames = geometry.frames * geometry.frame_bytes
        steps = (program for program in self.executor.programs.values() if program.staging is None)
        inputs = max(_bytes(program.inputs) for program in steps)
        claims = {
            "weights": weights,
            f"KV pages ({geometry.pages} of {geometry.page_size} tokens)": paged - in_frames,
            "step buffers": _bytes(buffers) - weights - paged,
            # Twice, since two steps can be in flight.
            "logits and other inputs": 2 * inputs,
            label: workspace,
        }
        if in_frames:
            claims[f"sliding windows ({geometry.frames} frames)"] = in_frames
        features = _bytes(buffers["image_features"])
        if features:
            claims[f"encoded images ({geometry.feature_rows} tokens)"] = features
            claims["step buffers"] -= features
        states = _bytes(buffers["states"])
        if states:
            counts = f"{geometry.max_sequences} sequences, {geometry.snapshots} snapshots"
            claims[f"recurrent states ({counts})"] = states
            claims["step buffers"] -= states
        factors = _bytes(buffers["factors"])
        if factors:
            claims[f"adapters ({geometry.max_loras} of rank {geometry.max_lora_rank})"] = factors
            claims["step buffers"] -= factors
        if self._ceiling is not None:
            claims["reserve for CUDA"] = RESERVE
            if geometry.mesh.size > 1:
                claims["reserve for NCCL"] = NCCL_RESERVE
        return MemoryPlan(claims, geometry.pages, geometry.page_size, self._ceiling)

    def _problem(self) -> str | None:
        geometry = self.geometry
        total = self.plan.total
        tokens = geometry.pages * geometry.page_size
        share = f"gpu_memory_utilization={self._config.gpu_memory_utilization}"
        if self._ceiling is not None and total > self._ceiling:
            return (
                f"The engine does not fit in {share}. Raise it, or lower max_num_batched_tokens, "
                "max_num_seqs or the size of the KV pages."
            )
        if tokens < geometry.max_model_len:
            return (
                f"The KV pages hold {tokens} tokens, fewer than max_model_len="
                f"{geometry.max_model_len}. Lower that, or give the pages more memory."
            )
        if geometry.pages > _addressable(geometry):
            return f"At most {_addressable(geometry)} KV pages of this size can be addressed."
        # The context exists by now, so about half of the reserve is no longer counted as free.
        if self._available is not None and total - RESERVE // 2 > self._available:
            return (
                f"Only {self._available / GIB:.1f} GiB of the card is free, too little for "
                f"{share}. Lower it, or free the card."
            )
        return None


def _count_frames(geometry: Geometry, pages: int) -> int:
    """For a pool of this many whole pages. It gets none if the windows alone could fill it.

    Frames beyond the running sequences' windows are what the prefix cache can resume from.
    """
    frames = max(geometry.least_frames, pages // 2)
    return frames if geometry.frame_bytes and frames < pages else 0


def _divide(geometry: Geometry, whole: int) -> tuple[int, int]:
    """The pages and frames that take the memory of this many whole pages."""
    frames = _count_frames(geometry, whole)
    if not frames:
        return whole, 0
    left = whole * geometry.page_bytes - frames * geometry.frame_bytes
    return min(left // (geometry.page_bytes - geometry.frame_bytes), _addressable(geometry)), frames


def _estimate_workspace(geometry: Geometry) -> int:
    model = geometry.model
    logits_row = 4 * geometry.padded_vocab
    widest = max(mlp.intermediate_size for mlp in model.mlps)
    inner = widest // geometry.mesh.size
    activations = (3 * inner + 8 * model.hidden_size) * geometry.dtype.itemsize
    if geometry.max_loras:
        # The sums of the gate and up in float32, and the adapters' updates to them.
        activations += 2 * inner * 4
    return max(
        geometry.max_tokens * activations,
        *(_estimate_experts(geometry, mlp) for mlp in model.mlps),
        # A chunk's logits, and half as much again for finding the best of them.
        geometry.score_buckets[-1] * activations + geometry.score_chunk * logits_row * 3 // 2,
        geometry.row_buckets[-1] * (5 * logits_row + 16 * geometry.max_model_len),
        geometry.copy_buckets[-1] * max(cache.page_bytes for cache in geometry.paged_caches),
        estimate_tower_workspace(geometry),
        _estimate_recurrent(geometry),
        # A weight on its way in.
        max(model.vocab_size, 2 * widest) * (model.hidden_size * geometry.dtype.itemsize),
    )


def _estimate_experts(geometry: Geometry, mlp: MLPSpec) -> int:
    if mlp.experts is None:
        return 0
    count = mlp.experts.count
    hidden = geometry.model.hidden_size
    itemsize = geometry.dtype.itemsize
    choices = geometry.max_tokens * mlp.experts.top_k
    inner = mlp.intermediate_size // geometry.mesh.size
    tiles = geometry.backend.experts_workspace(choices, count, inner, hidden, geometry.dtype)
    # All gates and ups on their way in, and a copy if they must be transposed or quantized.
    stack = count * 2 * mlp.intermediate_size * hidden * itemsize
    copies = 2 if mlp.experts.may_be_transposed or geometry.model.quantization else 1
    return max(tiles + geometry.max_tokens * 8 * hidden * itemsize, copies * stack)


def _estimate_recurrent(geometry: Geometry) -> int:
    delta = geometry.model.delta_net
    if delta is None:
        return 0
    # A layer's inputs and results in float32, or a copy of its states.
    width = (sum(delta.qkv_widths) + 2 * delta.value_heads * delta.value_dim) // geometry.mesh.size
    state = geometry.recurrent_caches[0].page_bytes
    return max(2 * 4 * width * geometry.max_tokens, state * geometry.state_rows)


def _addressable(geometry: Geometry) -> int:
    return min(cache.max_pages for cache in geometry.paged_caches)


def _bytes(shapes: Any) -> int:
    """On each device."""
    return sum(
        math.prod(x.sharding.shard_shape(x.shape) if x.sharding else x.shape) * x.dtype.itemsize
        for x in jax.tree.leaves(shapes)
    )
