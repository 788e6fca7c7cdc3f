"""The engine's attention: it stores a step's keys and values in the pages, and attends to those."""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax

from jaxserve.ops.attention import Attention
from jaxserve.ops.attention.qkv import QKV


class Places(NamedTuple):
    """Where keys and values lie in a layer's cache."""

    cache_indices: jax.Array  # [tokens]: those of the step's own
    table: jax.Array  # [rows, max_pages]


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class PagedAttention:
    """One step's inputs to attention, which all layers share."""

    kernels: tuple[Attention, ...] = field(metadata=dict(static=True))  # one for each window
    places: list[Places]  # for each kernel
    works: list[jax.Array]  # from each kernel's `plan`

    def __call__(
        self, qkv: QKV, cache: tuple[jax.Array, ...], window: int | None
    ) -> tuple[jax.Array, tuple[jax.Array, ...]]:
        index = [kernel.window for kernel in self.kernels].index(window)
        kernel = self.kernels[index]
        work = self.works[index]
        cache_indices, table = self.places[index]
        (pages,) = cache
        q, pages = kernel.write(qkv, pages, cache_indices, work)
        return kernel(q, pages, table, work), (pages,)
