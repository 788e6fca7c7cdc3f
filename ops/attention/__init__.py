"""Causal attention over paged keys and values. docs/kernels.md explains the design."""

import importlib
from dataclasses import dataclass
from functools import cached_property
from types import ModuleType

import jax
import numpy as np

from jaxserve.ops.attention import kv
from jaxserve.ops.attention.qkv import QKV
from jaxserve.ops.attention.segments import ExactWindowTiling
from jaxserve.ops.attention.sharing import order_rows
from jaxserve.ops.attention.tiles import BLOCK, Tiling
from jaxserve.ops.attention.window import WindowTiling

__all__ = ["Attention", "order_rows"]


@dataclass(frozen=True)
class Attention:
    """Attention for one compiled program, of `tokens` padded queries from at most `rows` rows."""

    kernel: str
    kv_heads: int
    group: int
    head_dim: int
    page_size: int
    tokens: int
    rows: int
    window: int | None = None  # the keys that a query sees, its own included; None for all
    exact: bool = False  # as in `Backend`

    def __post_init__(self) -> None:
        if self.page_size not in (16, 32, BLOCK):
            raise ValueError(f"page_size={self.page_size} is not supported: use 16, 32 or 64")

    @cached_property
    def _module(self) -> ModuleType:
        # On demand, because importing Pallas is slow and a CPU never needs it.
        return importlib.import_module(f"{__name__}.{self.kernel}{'_exact' * self.exact}")

    @cached_property
    def tiling(self) -> Tiling:
        tiling = self._module.tiling(
            self.tokens, self.rows, self.page_size, self.kv_heads, self.group, self.head_dim
        )
        if self.window is None:
            return tiling
        return (ExactWindowTiling if self.exact else WindowTiling).of(tiling, self.window)

    @property
    def work_size(self) -> int:
        return self.tiling.work_size

    def plan(
        self, starts: np.ndarray, stops: np.ndarray, table: np.ndarray, share: bool
    ) -> np.ndarray:
        """Plan a step on the host, for all layers of this window; returns int32 [work_size].

        Row i brings the queries of positions starts[i] to stops[i] - 1 and holds the pages
        table[i]. Rows are in the order that `order_rows` gives, and their queries are packed one
        row after another. With `share`, pages that decoding rows have in common are read once.
        """
        return self.tiling.plan(starts, stops, table, share)

    def write(
        self, qkv: QKV, pages: jax.Array, cache_indices: jax.Array, work: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Applies the norms and the rotation, and stores keys and values: q, and the new pages."""
        if self.kernel == "hopper":
            from jaxserve.ops.attention.hopper_write import rotate_and_write

            return rotate_and_write(qkv, pages, cache_indices, work, self.exact)
        q, k, v = qkv.split(self.exact)
        return q, kv.write(pages, k, v, cache_indices)

    def __call__(
        self, q: jax.Array, pages: jax.Array, table: jax.Array, work: jax.Array
    ) -> jax.Array:
        """Attend q [tokens, kv_heads, group, head_dim] to the pages in table [rows, max_pages].

        The result has q's shape. That of a padding token may be anything, NaN included.
        """
        return self._module.attend(self.tiling, q, pages, table, work)
