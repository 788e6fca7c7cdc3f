"""Causal attention within whole sequences of one length, laid end to end: what a trainer has."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxserve.ops.attention import Attention, kv
from jaxserve.ops.attention.qkv import QKV
from jaxserve.ops.attention.tiles import BLOCK


@jax.tree_util.register_static
@dataclass(frozen=True)
class DenseAttention:
    """Dense attention within sequences of `length` tokens, for `chunk_size` positions at a time."""

    length: int
    chunk_size: int
    page_dtype: Any  # that the engine keeps keys and values in

    def __call__(self, qkv: QKV, cache: None, window: int | None) -> tuple[Array, None]:
        length = self.length
        # q is [batch, length, kv_heads, group, head_dim], and k and v have no group.
        q, k, v = (x.reshape(-1, length, *x.shape[1:]) for x in qkv.split())
        if self.page_dtype == kv.FP8:
            k, v = _through_fp8(k), _through_fp8(v)
        scale = q.shape[-1] ** -0.5
        einsum = partial(jnp.einsum, precision="highest" if q.dtype == jnp.float32 else None)
        chunk = math.ceil(length / math.ceil(length / self.chunk_size))  # even, to pad little
        reach = length if window is None else min(length, chunk + window - 1)

        def attend_from(arguments: tuple[Array, Array]) -> Array:
            start, queries = arguments
            first = jnp.clip(start + chunk - reach, 0, length - reach)
            keys, values = (jax.lax.dynamic_slice_in_dim(x, first, reach, axis=1) for x in (k, v))
            # Padding stands at the last position, so that it too sees a key.
            positions = jnp.minimum(start + jnp.arange(chunk), length - 1)
            distance = positions[:, None] - (first + jnp.arange(reach))
            is_seen = (distance >= 0) & (distance < (window or length))
            scores = einsum("qbhgd,bkhd->bhgqk", queries, keys, preferred_element_type=jnp.float32)
            weights = jax.nn.softmax(jnp.where(is_seen, scores * scale, -jnp.inf))
            return einsum("bhgqk,bkhd->qbhgd", weights.astype(v.dtype), values)

        by_position = jnp.pad(q.swapaxes(0, 1), [(0, -length % chunk)] + [(0, 0)] * 4)
        chunks = by_position.reshape(-1, chunk, *by_position.shape[1:])
        mixed = jax.lax.map(jax.checkpoint(attend_from), (jnp.arange(0, length, chunk), chunks))
        mixed = mixed.reshape(by_position.shape)[:length]
        return mixed.swapaxes(0, 1).reshape(-1, *q.shape[2:]), cache


def _through_fp8(x: Array) -> Array:
    """x as a page would give it back, with the gradient of x itself."""
    fixed = jax.lax.stop_gradient(x)
    # Without the barrier XLA may drop the pair of casts.
    stored = jax.lax.optimization_barrier(kv.stored(fixed, kv.FP8))
    return stored.astype(x.dtype) + (x - fixed)


@jax.tree_util.register_static
@dataclass(frozen=True)
class ExactAttention:
    """The engine's exact kernels, on pages that last for one layer. It has no gradient."""

    length: int
    kernel: str
    page_dtype: Any

    def __call__(self, qkv: QKV, cache: None, window: int | None) -> tuple[Array, None]:
        tokens, kv_heads, heads, head_dim = qkv.fused.shape
        rows = tokens // self.length
        sizes = kv_heads, heads - 2, head_dim, BLOCK, tokens, rows
        attention = Attention(self.kernel, *sizes, window, exact=True)

        table = np.arange(rows * -(-self.length // BLOCK), dtype=np.int32).reshape(rows, -1)
        starts = np.zeros(rows, np.int32)
        work = jnp.asarray(attention.plan(starts, starts + self.length, table, share=False))
        cache_indices = jnp.ravel(table[:, :1] * BLOCK + jnp.arange(self.length, dtype=jnp.int32))
        pages = jnp.zeros(kv.pages_shape(table.size, kv_heads, BLOCK, head_dim), self.page_dtype)
        # Tied to the layer's input. A gradient would otherwise move the kernel's reference to these
        # constant pages out of the loop over layers, which JAX refuses.
        _, pages = jax.lax.optimization_barrier((qkv.fused, pages))
        q, pages = attention.write(qkv, pages, cache_indices, work)
        return attention(q, pages, jnp.asarray(table), work), cache
