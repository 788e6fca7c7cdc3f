"""A layer's recurrent states, and how a step's runs find and leave them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxserve.ops.delta.inputs import DeltaInputs
from jaxserve.ops.delta.runs import MOST_UNCERTAIN, Runs


class States(NamedTuple):
    """A layer's cache. The two rings hold the token at position p in entry `p % ring`."""

    matrices: jax.Array  # [states, value_heads, value_dim, key_dim] float32
    folded: jax.Array  # [states, 1]: the tokens in the matrix; at 0 it stands for zeros
    recent: jax.Array  # [states, ring, channels]: q, k and v before the convolution
    gates: jax.Array  # [states, ring, 2 * value_heads]


def ring_size(page_size: int, lookback: int) -> int:
    """Room for a page that lacks one certain token, the drafts, and what the convolution reads."""
    return lookback + page_size - 1 + MOST_UNCERTAIN


def folded_before(states: States, runs: Runs) -> jax.Array:
    """[rows]. It is a page behind a run's start if drafts completed that page."""
    return jnp.where(runs.starts > 0, states.folded[runs.states, 0], 0)


def remember(states: States, inputs: DeltaInputs, runs: Runs, page_size: int) -> States:
    """Puts the end of each run in the rings, and notes how far its matrix has come."""
    count, ring, _ = states.recent.shape
    tokens = jnp.arange(len(inputs.projected))
    has_begun = (runs.counts > 0) & (runs.tokens <= tokens[:, None])
    own = Runs(*(field[jnp.maximum(has_begun.sum(axis=1) - 1, 0)] for field in runs))
    offsets = tokens - own.tokens
    is_kept = (offsets >= jnp.maximum(own.counts - ring, 0)) & (offsets < own.counts)
    entries = jnp.where(is_kept, own.states, count), (own.starts + offsets) % ring
    rows = jnp.where(runs.counts > 0, runs.states, count)
    folded = (runs.starts + runs.certain) // page_size * page_size
    return states._replace(
        folded=states.folded.at[rows, 0].set(folded, mode="drop"),
        recent=states.recent.at[entries].set(inputs.projected[:, : inputs.channels], mode="drop"),
        gates=states.gates.at[entries].set(inputs.gates, mode="drop"),
    )
