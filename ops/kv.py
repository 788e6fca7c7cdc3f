"""One layer's KV cache: an array [pages, kv_heads, 2, page_size, head_dim], keys before values."""

import jax
import jax.numpy as jnp


def pages_shape(pages: int, kv_heads: int, page_size: int, head_dim: int) -> tuple[int, ...]:
    return pages, kv_heads, 2, page_size, head_dim


def write(pages: jax.Array, keys: jax.Array, values: jax.Array, slots: jax.Array) -> jax.Array:
    """Store keys and values [tokens, kv_heads, head_dim] at distinct slots [tokens].

    A slot is page * page_size + offset. Slots past the last page are dropped.
    """
    count, kv_heads, _, page_size, head_dim = pages.shape
    # Clamped first, so that a huge slot cannot overflow into a real row.
    page, offset = jnp.minimum(slots // page_size, count), slots % page_size
    planes = page[:, None] * (2 * kv_heads) + jnp.arange(2 * kv_heads, dtype=slots.dtype)
    rows = planes * page_size + offset[:, None]
    updates = jnp.stack([keys, values], axis=2).astype(pages.dtype).reshape(-1, head_dim)
    # For a scatter along any axis but the first, XLA would transpose the whole cache.
    flat = pages.reshape(-1, head_dim)
    flat = flat.at[rows.reshape(-1)].set(
        updates, mode="drop", unique_indices=True, wrap_negative_indices=False
    )
    return flat.reshape(pages.shape)


def copy(pages: jax.Array, sources: jax.Array, targets: jax.Array) -> jax.Array:
    """Copy pages sources [copies] onto distinct targets [copies], all reads before any write.

    Targets past the last page are dropped.
    """
    # Without the barrier XLA may fuse the reads into the scatter, and copy the cache to allow it.
    originals = jax.lax.optimization_barrier(pages.at[sources].get(mode="clip"))
    return pages.at[targets].set(originals, mode="drop", unique_indices=True)
