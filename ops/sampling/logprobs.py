"""Logprobs of chosen tokens and of their likeliest rivals."""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxserve.ops.exact.arithmetic import settle, sum_of_fractions
from jaxserve.ops.sampling.draw import scaled
from jaxserve.ops.sampling.logits import Logits, mass, top_k


def logprob_table(
    logits: Logits,
    tokens: jax.Array,  # [rows]
    top: int,
    cutoff: jax.Array | None = None,  # [rows], see `filters`
    temperature: jax.Array | None = None,  # [rows]
    exact: bool = False,  # as in `Backend`
) -> jax.Array:
    """[rows, 2 + 2 * top] int32, laid out as `jaxserve.logprobs.table_width` describes."""
    peak = logits.peak[:, None]
    cutoff = jnp.full(tokens.shape, jnp.inf, jnp.float32) if cutoff is None else cutoff
    temperature = jnp.ones(tokens.shape, jnp.float32) if temperature is None else temperature
    values = jnp.take_along_axis(logits.flat, tokens[:, None], axis=1, mode="clip")
    # The rank and the normaliser come from the same single pass over the logits.
    labels = 1 + jnp.sum(logits.flat > values, axis=1, keepdims=True, dtype=jnp.int32)
    total = mass(jnp.exp(scaled(peak - logits.flat, cutoff, temperature)), 1, exact, keepdims=True)
    if top:
        best, ids = top_k(logits, top)
        values = jnp.hstack([values, best])
        labels = jnp.hstack([labels, ids])
    logprobs = _less_log(scaled(peak - values, cutoff, temperature), total, exact)
    return _pairs(logprobs, labels).reshape(len(tokens), -1)


def beam_candidates(
    raw: Logits, values: jax.Array, ids: jax.Array, exact: bool = False
) -> jax.Array:
    """[rows, count, 2]: (logprob bits, id) of the best tokens allowed, without renormalising."""
    if exact:
        total = sum_of_fractions(jnp.exp(-raw.depths()), (1, 2))
        return _pairs(_less_log(values - raw.peak[:, None], total[:, None], exact), ids)
    normaliser = raw.peak + jnp.log(jnp.exp(-raw.depths()).sum(axis=(1, 2)))
    return _pairs(values - normaliser[:, None], ids)


def _less_log(x: jax.Array, total: jax.Array, exact: bool) -> jax.Array:
    return settle(x) - settle(jnp.log(total)) if exact else x - jnp.log(total)


def _pairs(logprobs: jax.Array, labels: jax.Array) -> jax.Array:
    return jnp.stack([logprobs.view(jnp.int32), labels.astype(jnp.int32)], axis=-1)


def scan_rows(
    function: Callable[..., jax.Array],
    hidden: jax.Array,  # [rows, hidden]; rows is a multiple of `chunk`
    tokens: jax.Array,  # [rows]
    chunk: int,
    *more: jax.Array,  # each [rows]: further arguments of the function
) -> jax.Array:
    """Applies a vocabulary-wide function chunk by chunk, so one chunk's logits exist at a time."""
    chunks = [x.reshape(-1, chunk, *x.shape[1:]) for x in (hidden, tokens, *more)]
    _, results = lax.scan(lambda _, rows: (None, function(*rows)), None, chunks)
    return results.reshape(len(tokens), *results.shape[2:])
