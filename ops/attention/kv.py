"""One layer's KV cache: an array [pages, kv_heads, 2, page_size, head_dim], keys before values."""

import jax
import jax.numpy as jnp


def pages_shape(pages: int, kv_heads: int, page_size: int, head_dim: int) -> tuple[int, ...]:
    return pages, kv_heads, 2, page_size, head_dim


def write(pages: jax.Array, keys: jax.Array, values: jax.Array, slots: jax.Array) -> jax.Array:
    """Store keys and values [tokens, kv_heads, head_dim] at distinct slots [tokens].

    A slot is page * page_size + offset. Slots past the last page are dropped.
    """
    _, kv_heads, _, page_size, head_dim = pages.shape
    # Every leading axis is indexed, in order: else XLA would transpose the whole cache.
    slot, head, kind = (
        axis.reshape(-1)
        for axis in jnp.meshgrid(slots, jnp.arange(kv_heads), jnp.arange(2), indexing="ij")
    )
    rows = jnp.stack([keys, values], axis=2).astype(pages.dtype).reshape(-1, head_dim)
    return pages.at[slot // page_size, head, kind, slot % page_size].set(
        rows, mode="drop", unique_indices=True, wrap_negative_indices=False
    )


def copy(pages: jax.Array, sources: jax.Array, targets: jax.Array) -> jax.Array:
    """Copy pages sources [copies] onto distinct targets [copies], all reads before any write.

    Targets past the last page are dropped.
    """
    # Without the barrier XLA may fuse the reads into the scatter, and copy the cache to allow it.
    originals = jax.lax.optimization_barrier(pages.at[sources].get(mode="clip"))
    return pages.at[targets].set(originals, mode="drop", unique_indices=True)
