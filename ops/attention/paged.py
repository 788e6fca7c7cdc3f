"""The engine's attention: it stores a step's keys and values in the pages, and attends to those."""

from dataclasses import dataclass, field

import jax

from jaxserve.ops.attention import Attention
from jaxserve.ops.attention.qkv import QKV


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PagedAttention:
    """One step's inputs to attention, which all layers share."""

    kernels: tuple[Attention, ...] = field(metadata=dict(static=True))  # one for each window
    cache_indices: jax.Array  # [tokens]: where each token's key and value go
    table: jax.Array  # [rows, max_pages]
    works: list[jax.Array]  # from each kernel's `plan`

    def __call__(
        self, qkv: QKV, cache: tuple[jax.Array, ...], window: int | None
    ) -> tuple[jax.Array, tuple[jax.Array, ...]]:
        index = [kernel.window for kernel in self.kernels].index(window)
        kernel = self.kernels[index]
        work = self.works[index]
        (pages,) = cache
        q, pages = kernel.write(qkv, pages, self.cache_indices, work)
        return kernel(q, pages, self.table, work), (pages,)
