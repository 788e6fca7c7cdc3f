"""Changes to logits before sampling: bans, biases and penalties. All take [rows, vocabulary]."""

from __future__ import annotations

import jax.numpy as jnp
from jax import Array


def ban(logits: Array, words: Array) -> Array:
    """Bans token i where bit i % 32 of `words[row, i // 32]` is set."""
    bits = (words[..., None] >> jnp.arange(32, dtype=words.dtype)) & 1
    return jnp.where(bits.reshape(logits.shape) == 0, logits, -jnp.inf)


def add_biases(
    logits: Array,
    tokens: Array,  # [rows, biases]
    amounts: Array,  # [rows, biases]
    counts: Array,  # [rows]: how many of them are in use
) -> Array:
    rows, vocabulary = logits.shape
    in_use = jnp.arange(tokens.shape[1]) < counts[:, None]
    tokens = jnp.where(in_use, tokens, vocabulary)
    return logits.at[jnp.arange(rows)[:, None], tokens].add(amounts, mode="drop")


def penalize(
    logits: Array,
    history: Array,  # [rows, positions]: the prompt, then the output
    prompt_lengths: Array,  # [rows], like all that follow
    lengths: Array,
    repetition: Array,
    presence: Array,
    frequency: Array,
) -> Array:
    """Repetition counts the prompt, as in transformers. The other two count only the output.

    Only the tokens in the history are touched. One that occurs several times is set to the same
    value each time, so the order of the writes does not matter.
    """
    rows, vocabulary = logits.shape
    row = jnp.arange(rows)[:, None]
    positions = jnp.arange(history.shape[1])
    seen = jnp.where(positions < lengths[:, None], history, vocabulary)
    generated = jnp.where(positions < prompt_lengths[:, None], vocabulary, seen)

    before = logits.at[row, seen].get(mode="clip")
    after = jnp.where(before > 0, before / repetition[:, None], before * repetition[:, None])
    logits = logits.at[row, seen].set(after, mode="drop")
    logits = logits.at[row, generated].set(after - presence[:, None], mode="drop")
    return logits.at[row, generated].add(-frequency[:, None], mode="drop")
