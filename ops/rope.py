"""Rotary position embeddings, with one position a token or several (M-RoPE)."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class Rotation(NamedTuple):
    """The angle by which each token turns each pair of a head's features, in float32."""

    cos: jax.Array  # [tokens, head_dim / 2]
    sin: jax.Array  # [tokens, head_dim / 2]


def rotation_at(
    positions: jax.Array,  # [axes, tokens]
    frequencies: np.ndarray,  # [head_dim / 2]
    sections: Sequence[int],  # how many frequencies follow each axis
    scale: float = 1.0,
    interleaved: bool = False,
) -> Rotation:
    frequencies = frequencies.astype(np.float32)
    along = positions.astype(jnp.float32)
    if interleaved:
        # The axes take turns. The first also takes the turns of those that have had their share.
        turn, axis = np.divmod(np.arange(len(frequencies)), len(sections))
        axis = np.where(turn < np.array(sections)[axis], axis, 0)
        angles = along[axis].T * frequencies
    else:
        bands = np.split(frequencies, np.cumsum(sections)[:-1])
        angles = jnp.concatenate([along[i, :, None] * band for i, band in enumerate(bands)], -1)
    return Rotation(jnp.cos(angles) * scale, jnp.sin(angles) * scale)


def rotate(x: jax.Array, rotation: Rotation) -> jax.Array:
    """Turn `x` [tokens, ..., head_dim]. Feature i is paired with feature i + head_dim / 2."""
    cos, sin = (jnp.expand_dims(part, range(1, x.ndim - 1)) for part in rotation)
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    turned = [first * cos - second * sin, second * cos + first * sin]
    return jnp.concatenate([half.astype(x.dtype) for half in turned], axis=-1)
