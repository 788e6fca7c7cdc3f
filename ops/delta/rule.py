"""The gated delta rule for one chunk of one sequence, in plain XLA and float32.

A head's matrix S [value_dim, key_dim] maps keys to values. Each token lets it fade, moves its
answer to the token's key towards the token's value, and then asks it:

    S *= decay
    S += outer(u, k), where u = strength * (v - S @ k)
    result = S @ q

Within a chunk, each correction u is linear in the earlier ones. So one triangular system gives
them all, and the rest is matrix products.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jaxserve.ops.delta.inputs import DeltaInputs
from jaxserve.ops.exact.arithmetic import settle
from jaxserve.ops.norm import Norm, rms_norm

LENGTH_EPS = 1e-6  # under the root, when queries and keys are scaled to unit length

_einsum = partial(jnp.einsum, precision="highest")


def advance(
    inputs: DeltaInputs,  # for its weights
    matrix: jax.Array,  # [value_heads, value_dim, key_dim], before the chunk
    window: jax.Array,  # [lookback + chunk, key_heads, channels]: q, k and v before the convolution
    gates: jax.Array,  # [chunk, gates_width]
) -> tuple[jax.Array, jax.Array]:
    """The normed results [chunk, value_heads, value_dim], and the matrix after the chunk."""
    q, k, v = _heads(inputs, window)
    pairs = gates.T[: 2 * inputs.value_heads, :, None]
    strength = pairs[0::2]
    faded = jnp.cumsum(pairs[1::2], axis=1)  # the log of the decay since the start
    is_seen = np.tri(len(gates), dtype=bool)
    between = jnp.exp(jnp.where(is_seen, faded - faded.swapaxes(1, 2), -jnp.inf))

    def ask_matrix(x: jax.Array) -> jax.Array:
        return jnp.exp(faded) * _einsum("hik,hvk->hiv", x, matrix)

    def overlap(x: jax.Array) -> jax.Array:
        return between * _einsum("hik,hjk->hij", x, k)

    solver = _inverse(strength * overlap(k))
    corrections = _einsum("hij,hjv->hiv", solver, strength * (v - ask_matrix(k)))
    results = ask_matrix(q) + _einsum("hij,hjv->hiv", overlap(q), corrections)
    added = _einsum("hj,hjv,hjk->hvk", between[:, -1], corrections, k)
    normed = rms_norm(results.swapaxes(0, 1), Norm(settle(inputs.norm.scale), inputs.norm.eps))
    return normed, jnp.exp(faded[:, -1:]) * matrix + added


def _heads(inputs: DeltaInputs, window: jax.Array) -> tuple[jax.Array, ...]:
    """q, k and v, each [value_heads, chunk, its dim]."""
    chunk = len(window) - inputs.lookback
    window = settle(window)
    taps = settle(inputs.taps).swapaxes(0, 1)
    x = jax.nn.silu(sum(window[at : at + chunk] * tap for at, tap in enumerate(taps)))
    q, k, v = jnp.split(x, [inputs.key_dim, 2 * inputs.key_dim], axis=2)

    def unit(x: jax.Array) -> jax.Array:
        x *= jax.lax.rsqrt((x * x).sum(axis=2, keepdims=True) + LENGTH_EPS)
        return x.repeat(inputs.group, axis=1)

    heads = unit(q) * inputs.key_dim**-0.5, unit(k), v.reshape(chunk, -1, inputs.value_dim)
    return tuple(x.swapaxes(0, 1) for x in heads)


def _inverse(lower: jax.Array) -> jax.Array:
    """Of the identity plus the part of `lower` [heads, chunk, chunk] below the diagonal.

    Each round joins pairs of inverted blocks on the diagonal into blocks of twice the size.
    """
    size = lower.shape[-1]
    rows, columns = np.indices((size, size))
    rounds = np.arange((size - 1).bit_length())[:, None, None]
    corners = ((rows ^ columns) >> rounds == 1) & (rows > columns)

    def join(inverse: jax.Array, corner: jax.Array) -> tuple[jax.Array, None]:
        left = _einsum("hij,hjk->hik", inverse, jnp.where(corner, lower, 0))
        return inverse - _einsum("hij,hjk->hik", left, inverse), None

    return jax.lax.scan(join, jnp.broadcast_to(jnp.eye(size), lower.shape), corners)[0]
