"""One layer's KV cache: an array [pages, kv_heads, 2, page_size, head_dim], keys before values."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

# For `kv_cache_dtype="fp8"`. It needs no scale: it has three mantissa bits from 2**-6 to 448.
FP8 = jnp.dtype(jnp.float8_e4m3fn)


def page_dtype(kv_cache_dtype: str, dtype: DTypeLike) -> jnp.dtype:
    if kv_cache_dtype not in ("auto", "fp8"):
        raise ValueError(f"kv_cache_dtype must be auto or fp8, not {kv_cache_dtype!r}")
    return FP8 if kv_cache_dtype == "fp8" else jnp.dtype(dtype)


def stored(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Keys or values as pages of `dtype` hold them. FP8 has no infinity, and overflows to NaN."""
    if dtype == FP8:
        largest = float(jnp.finfo(FP8).max)
        x = jnp.clip(x, -largest, largest)
    return x.astype(dtype)


def pages_shape(pages: int, kv_heads: int, page_size: int, head_dim: int) -> tuple[int, ...]:
    return pages, kv_heads, 2, page_size, head_dim


def write(
    pages: jax.Array, keys: jax.Array, values: jax.Array, cache_indices: jax.Array
) -> jax.Array:
    """Store keys and values [tokens, kv_heads, head_dim] at distinct cache indices [tokens].

    A cache index is page * page_size + offset. Those past the last page are dropped.
    """
    _, kv_heads, _, page_size, head_dim = pages.shape
    # Every leading axis is indexed, in order: else XLA would transpose the whole cache.
    axes = jnp.meshgrid(cache_indices, jnp.arange(kv_heads), jnp.arange(2), indexing="ij")
    index, head, kind = (axis.reshape(-1) for axis in axes)
    rows = stored(jnp.stack([keys, values], axis=2), pages.dtype).reshape(-1, head_dim)
    return pages.at[index // page_size, head, kind, index % page_size].set(
        rows, mode="drop", unique_indices=True, wrap_negative_indices=False
    )


def copy(pages: jax.Array, sources: jax.Array, targets: jax.Array) -> jax.Array:
    """Copy pages sources [copies] onto distinct targets [copies], all reads before any write.

    Targets past the last page are dropped.
    """
    # Without the barrier XLA may fuse the reads into the scatter, and copy the cache to allow it.
    originals = jax.lax.optimization_barrier(pages.at[sources].get(mode="clip"))
    return pages.at[targets].set(originals, mode="drop", unique_indices=True)
