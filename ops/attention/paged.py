"""The engine's attention: it stores a step's keys and values in the pages, and attends to those."""

from dataclasses import dataclass, field

import jax

from jaxserve.ops.attention import Attention
from jaxserve.ops.attention.qkv import QKV


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PagedAttention:
    """One step's inputs to attention, which all layers share."""

    kernel: Attention = field(metadata=dict(static=True))
    cache_indices: jax.Array  # [tokens]: where each token's key and value go
    table: jax.Array  # [rows, max_pages]
    work: jax.Array  # [kernel.work_size], from `kernel.plan`

    def __call__(
        self, qkv: QKV, cache: tuple[jax.Array, ...]
    ) -> tuple[jax.Array, tuple[jax.Array, ...]]:
        (pages,) = cache
        q, pages = self.kernel.write(qkv, pages, self.cache_indices, self.work)
        return self.kernel(q, pages, self.table, self.work), (pages,)
