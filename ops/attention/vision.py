"""Attention among an image's patches, in memory that grows only linearly with their number.

Every patch belongs to a numbered window. Padding has the number -1.
"""

import math

import jax
import jax.numpy as jnp

MAX_SCORES = 2**26  # held at once by `full_attention`


def full_attention(
    q: jax.Array,  # [patches, heads, head_dim], as are k, v and the result
    k: jax.Array,
    v: jax.Array,
    windows: jax.Array,  # [patches]
) -> jax.Array:
    """Every patch sees the whole image. The queries take turns, a block at a time."""
    patches, heads, head_dim = q.shape
    fitting = max(MAX_SCORES // (heads * patches), 1)
    block = patches if fitting >= patches else math.gcd(patches, 1 << (fitting.bit_length() - 1))
    blocks = q.reshape(-1, block, heads, head_dim).swapaxes(1, 2)
    k, v = k.swapaxes(0, 1), v.swapaxes(0, 1)

    attend = jax.checkpoint(_attend)  # A backward pass would otherwise keep every block's scores.

    def answer(index: jax.Array, blocks: jax.Array) -> jax.Array:
        # In place. Given a fresh output, XLA allocates every layer's before the first one runs.
        mixed = attend(blocks[index], k, v, windows >= 0)
        return jax.lax.dynamic_update_index_in_dim(blocks, mixed, index, axis=0)

    mixed = jax.lax.fori_loop(0, len(blocks), answer, blocks)
    return mixed.swapaxes(1, 2).reshape(q.shape)


def window_attention(
    q: jax.Array,  # [patches, heads, head_dim], as are k, v and the result
    k: jax.Array,
    v: jax.Array,
    windows: jax.Array,  # [patches]; a window's patches lie together
    span: int,  # the most patches that a window has
) -> jax.Array:
    """Every patch sees its own window.

    Windows at the image's edge are short, so they do not line up with blocks of `span` patches.
    But each lies within its block and the two beside it.
    """
    patches = len(q)

    def in_blocks(x: jax.Array, margin: int, fill: int = 0) -> jax.Array:
        padding = [(margin, margin + -patches % span)] + [(0, 0)] * (x.ndim - 1)
        return jnp.pad(x, padding, constant_values=fill).reshape(-1, span, *x.shape[1:])

    def with_neighbours(x: jax.Array, fill: int = 0) -> jax.Array:
        blocks = in_blocks(x, span, fill)
        return jnp.concatenate([blocks[:-2], blocks[1:-1], blocks[2:]], axis=1)

    same = (
        in_blocks(windows, 0, -1)[:, None, :, None] == with_neighbours(windows, -1)[:, None, None]
    )
    q, k, v = (x.swapaxes(1, 2) for x in (in_blocks(q, 0), with_neighbours(k), with_neighbours(v)))
    mixed = _attend(q, k, v, same).swapaxes(1, 2)
    return mixed.reshape(-1, *mixed.shape[2:])[:patches]


def _attend(
    q: jax.Array,  # [..., queries, head_dim]
    k: jax.Array,  # [..., keys, head_dim], as is v
    v: jax.Array,
    visible: jax.Array,  # broadcasts to [..., queries, keys]; every query sees some key
) -> jax.Array:
    precision = "highest" if q.dtype == jnp.float32 else None
    scores = jnp.einsum(
        "...qd,...kd->...qk", q, k, precision=precision, preferred_element_type=jnp.float32
    )
    weights = jax.nn.softmax(jnp.where(visible, scores * q.shape[-1] ** -0.5, -jnp.inf))
    return jnp.einsum("...qk,...kd->...qd", weights.astype(v.dtype), v, precision=precision)
