"""Changes to logits before sampling: edits, penalties and masks. All take [rows, vocabulary]."""

from __future__ import annotations

import jax
import jax.numpy as jnp


def edit(
    logits: jax.Array,
    tokens: jax.Array,  # [rows, edits]; one past the vocabulary is padding
    conditions: jax.Array,  # [rows, edits]; negative, or what `latest` must be
    amounts: jax.Array,  # [rows, edits]
    latest: jax.Array,  # [rows]
) -> jax.Array:
    applies = (conditions < 0) | (conditions == latest[:, None])
    tokens = jnp.where(applies, tokens, logits.shape[1])
    return logits.at[jnp.arange(len(logits))[:, None], tokens].add(amounts, mode="drop")


def penalize(
    logits: jax.Array,
    history: jax.Array,  # [rows, positions]: the prompt, then the output
    prompt_lengths: jax.Array,  # [rows], like all that follow
    lengths: jax.Array,
    repetition: jax.Array,
    presence: jax.Array,
    frequency: jax.Array,
) -> jax.Array:
    """Repetition counts the prompt, as in transformers. The other two count only the output."""
    rows, vocabulary = logits.shape
    positions = jnp.arange(history.shape[1])
    tokens = jnp.where(positions < lengths[:, None], history, vocabulary)
    # One array tallies both: the prompt sets the lowest bit, and the output counts in twos.
    in_prompt = positions < prompt_lengths[:, None]
    row = jnp.arange(rows)[:, None]
    tally = jnp.zeros(logits.shape, jnp.int32)
    tally = tally.at[row, jnp.where(in_prompt, tokens, vocabulary)].set(1, mode="drop")
    tally = tally.at[row, jnp.where(in_prompt, vocabulary, tokens)].add(2, mode="drop")
    counts = tally // 2

    factor = jnp.where(tally > 0, repetition[:, None], 1)
    logits = jnp.where(logits > 0, logits / factor, logits * factor)
    return logits - frequency[:, None] * counts - presence[:, None] * (counts > 0)


def mask(logits: jax.Array, words: jax.Array) -> jax.Array:
    """Keeps token i where bit i % 32 of `words[row, i // 32]` is set."""
    bits = (words[..., None] >> jnp.arange(32, dtype=words.dtype)) & 1
    return jnp.where(bits.reshape(logits.shape) == 1, logits, -jnp.inf)
