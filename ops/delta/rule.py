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
from jaxserve.ops.norm import rms_norm

LENGTH_EPS = 1e-6  # under the root, when queries and keys are scaled to unit length

_einsum = partial(jnp.einsum, precision="highest")


def advance(
    inputs: DeltaInputs,  # for its weights
    matrix: jax.Array,  # [value_heads, value_dim, key_dim], before the chunk
    window: jax.Array,  # [lookback + chunk, channels]: q, k and v before the convolution
    gates: jax.Array,  # [chunk, 2 * value_heads]
) -> tuple[jax.Array, jax.Array]:
    """The results [chunk, value_heads, value_dim], and the matrix after the chunk."""
    q, k, v = _heads(inputs, window)
    strength, log_decay = strengths_and_log_decays(inputs, gates)
    strength = strength.T[:, :, None]
    faded = jnp.cumsum(log_decay.T, axis=1)[:, :, None]  # the log of the decay since the start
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
    return results.swapaxes(0, 1), jnp.exp(faded[:, -1:]) * matrix + added


def strengths_and_log_decays(inputs: DeltaInputs, gates: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each [tokens, value_heads]."""
    strengths, decays = jnp.split(gates.astype(jnp.float32), 2, axis=-1)
    rates = jnp.exp(inputs.log_rates.astype(jnp.float32))
    return jax.nn.sigmoid(strengths), -rates * jax.nn.softplus(decays + inputs.decay_bias)


def finish(inputs: DeltaInputs, results: jax.Array) -> jax.Array:
    """Norms and gates the results [tokens, value_heads, value_dim], and joins their heads."""
    z = inputs.projected[:, inputs.channels :]
    normed = rms_norm(results, inputs.norm).reshape(z.shape)
    return (normed * jax.nn.silu(z.astype(jnp.float32))).astype(z.dtype)


def _heads(inputs: DeltaInputs, window: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """q, k and v, each [value_heads, chunk, its dim]."""
    chunk = len(window) - inputs.lookback
    window = window.astype(jnp.float32)
    x = jax.nn.silu(sum(window[at : at + chunk] * tap for at, tap in enumerate(inputs.taps)))
    keys = inputs.key_heads * inputs.key_dim
    qk = x[:, : 2 * keys].reshape(chunk, 2, inputs.key_heads, inputs.key_dim)
    qk *= jax.lax.rsqrt((qk * qk).sum(axis=-1, keepdims=True) + LENGTH_EPS)
    q, k = qk.repeat(inputs.value_heads // inputs.key_heads, axis=2).transpose(1, 2, 0, 3)
    v = x[:, 2 * keys :].reshape(chunk, inputs.value_heads, inputs.value_dim)
    return q * inputs.key_dim**-0.5, k, v.swapaxes(0, 1)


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
