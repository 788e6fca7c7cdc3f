"""A layer's recurrent states, and how a step's runs find and leave them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxserve.ops.delta.inputs import DeltaInputs, gates_width
from jaxserve.ops.delta.runs import MOST_UNCERTAIN, Runs


class States(NamedTuple):
    """A layer's cache. The two rings hold the token at position p in entry `p % ring`."""

    matrices: jax.Array  # [states, value_heads, value_dim, key_dim] float32
    folded: jax.Array  # [states, 1]: the tokens in the matrix; at 0 it stands for zeros
    recent: jax.Array  # [states, ring, key_heads, channels]: q, k and v before the convolution
    gates: jax.Array  # [states, ring, gates_width] float32


SHARD_AXES = 1, 1, 2, 2  # of each buffer


def state_shapes(
    key_heads: int,
    value_heads: int,
    key_dim: int,
    value_dim: int,
    conv_width: int,
    page_size: int,
    dtype: DTypeLike,
) -> tuple[jax.ShapeDtypeStruct, ...]:
    """One state's row of each of the buffers."""
    # Room for what the convolution reads, a page that lacks one certain token, and the drafts.
    ring = conv_width - 1 + page_size - 1 + MOST_UNCERTAIN
    channels = 2 * key_dim + value_heads // key_heads * value_dim
    return (
        jax.ShapeDtypeStruct((value_heads, value_dim, key_dim), jnp.float32),
        jax.ShapeDtypeStruct((1,), jnp.int32),
        jax.ShapeDtypeStruct((ring, key_heads, channels), dtype),
        jax.ShapeDtypeStruct((ring, gates_width(value_heads)), jnp.float32),
    )


def folded_before(states: States, runs: Runs) -> jax.Array:
    """[rows]. It is a page behind a run's start if drafts completed that page."""
    return jnp.where(runs.starts > 0, states.folded[runs.states, 0], 0)


def run_of_each(tokens: jax.Array, runs: Runs) -> jax.Array:
    """The row of each token's run. Padding gets the last run's."""
    has_begun = (runs.counts > 0) & (runs.tokens <= tokens[:, None])
    return jnp.maximum(has_begun.sum(axis=1) - 1, 0)


def remember(states: States, inputs: DeltaInputs, runs: Runs, page_size: int) -> States:
    """Puts the end of each run in the rings, and notes how far its matrix has come."""
    count, ring, *_ = states.recent.shape
    tokens = jnp.arange(len(inputs.projected))
    own = Runs(*jnp.stack(runs)[:, run_of_each(tokens, runs)])
    offsets = tokens - own.tokens
    is_kept = (offsets >= jnp.maximum(own.counts - ring, 0)) & (offsets < own.counts)
    entries = jnp.where(is_kept, own.states, count), (own.starts + offsets) % ring
    rows = jnp.where(runs.counts > 0, runs.states, count)
    folded = (runs.starts + runs.certain) // page_size * page_size
    qkv = inputs.projected[:, :, : inputs.channels]
    return states._replace(
        folded=states.folded.at[rows, 0].set(folded, mode="drop"),
        recent=states.recent.at[entries].set(qkv, mode="drop", unique_indices=True),
        gates=states.gates.at[entries].set(inputs.gates(), mode="drop", unique_indices=True),
    )
