"""Paged attention in plain XLA, in float32: for CPUs and for shapes that the kernels lack."""

import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxserve.ops.attention.merge import MASKED, merge
from jaxserve.ops.attention.tiles import BLOCK, Tile, Tiling
from jaxserve.ops.attention.window import WindowTiling

BATCH = 4  # Tiles computed together. They are sorted by length, so a batch wastes little.


def tiling(
    tokens: int, rows: int, page_size: int, kv_heads: int, group: int, head_dim: int
) -> Tiling:
    # A decoding row pays for a whole tile, so only programs large enough for prefill get big ones.
    tile_tokens = min(tokens, max(4, min(tokens // 8, 64)))
    return Tiling(tokens, rows, page_size, group, tile_tokens * group, parts=4, spread=1)


def attend(
    tiling: Tiling, q: jax.Array, pages: jax.Array, table: jax.Array, work: jax.Array
) -> jax.Array:
    """Run the tiles of `work` on q [tokens, kv_heads, group, head_dim]."""
    tiles = tiling.unpack(work).tiles
    batch = min(BATCH, tiling.rows)
    tiles = jnp.pad(tiles, ((0, -len(tiles) % batch), (0, 0)))
    places = jnp.arange(tiling.tile_tokens)
    # One buffer takes every result: the partial ones first, then the direct ones.
    partials = tiling.parts * tiling.rows
    slots = partials + tiling.tokens

    def run_batch(index: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, ...]:
        outputs, log_weights = carry
        tile = Tile(*lax.dynamic_slice_in_dim(tiles, index * batch, batch).T[..., None])
        token = tile.token + places
        first_seen = None
        if isinstance(tiling, WindowTiling):
            first_seen = tiling.first_seen(work)[
                tile.token * tiling.group + jnp.arange(tiling.height)
            ]
        queries = q.at[token].get(mode="clip")
        output, log_weight = attend_tiles(queries, pages, table, tile, first_seen)
        slot = token + jnp.where(token < tiling.rows, tile.part * tiling.rows, partials)
        slot = jnp.where(places < tile.tokens, slot, slots)
        return (
            outputs.at[slot].set(output, mode="drop"),
            lax.dynamic_update_slice_in_dim(log_weights, log_weight, index * batch, axis=0),
        )

    kv_heads = q.shape[1]
    empty = (
        jnp.zeros((slots, *q.shape[1:]), jnp.float32),
        jnp.zeros((len(tiles), kv_heads, tiling.height), jnp.float32),
    )
    batches = jnp.count_nonzero(Tile(*tiles[::batch].T).tokens)
    outputs, log_weights = lax.fori_loop(0, batches, run_batch, empty)
    partial = outputs[:partials].reshape(tiling.parts, tiling.rows, *q.shape[1:])
    merged = merge(tiling, partial, log_weights.swapaxes(0, 1).reshape(kv_heads, -1), work)
    return jnp.concatenate([merged, outputs[partials + tiling.rows :]]).astype(q.dtype)


def attend_tiles(
    q: jax.Array,
    pages: jax.Array,
    table: jax.Array,
    tile: Tile,
    first_seen: jax.Array | None,  # [batch, height]
) -> tuple[jax.Array, jax.Array]:
    """Online softmax for q [batch, tile_tokens, kv_heads, group, head_dim] and tiles [batch, 1]."""
    batch, tile_tokens, kv_heads, group, head_dim = q.shape
    page_size = pages.shape[3]
    q = q.swapaxes(1, 2).reshape(batch, kv_heads, -1, head_dim).astype(jnp.float32)
    q *= math.log2(math.e) / math.sqrt(head_dim)
    last_seen = jnp.minimum(tile.position + jnp.arange(tile_tokens).repeat(group), tile.stop - 1)

    def add_block(step: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        output, peak, total = carry
        key = tile.start + step * BLOCK + jnp.arange(BLOCK)
        page = table.at[tile.row, key[:, ::page_size] // page_size].get(mode="clip")
        block = pages.at[page].get(mode="clip").transpose(3, 0, 2, 1, 4, 5)
        block = block.reshape(2, batch, kv_heads, BLOCK, head_dim).astype(jnp.float32)
        keys, values = jnp.where((key < tile.stop)[:, None, :, None], block, 0)
        scores = jnp.einsum("bhqd,bhkd->bhqk", q, keys, precision="highest")
        scores = jnp.where(key[:, None, None] <= last_seen[:, None, :, None], scores, MASKED)
        if first_seen is not None:
            scores = jnp.where(key[:, None, None] >= first_seen[:, None, :, None], scores, MASKED)
        new_peak = jnp.maximum(peak, scores.max(axis=-1, keepdims=True))
        weights, decay = jnp.exp2(scores - new_peak), jnp.exp2(peak - new_peak)
        output = output * decay + jnp.matmul(weights, values, precision="highest")
        return output, new_peak, total * decay + weights.sum(axis=-1, keepdims=True)

    steps = (jnp.max(tile.stop - tile.start) + BLOCK - 1) // BLOCK
    zero = jnp.zeros_like(q[..., :1])
    output, peak, total = lax.fori_loop(
        0, steps, add_block, (jnp.zeros_like(q), zero + MASKED, zero)
    )
    output = (output / total).reshape(batch, kv_heads, tile_tokens, group, head_dim)
    return output.swapaxes(1, 2), (peak + jnp.log2(total))[..., 0]
