"""A layer's recurrent states, and how a step's runs find and leave them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxserve.ops.delta.inputs import DeltaInputs, gates_width
from jaxserve.ops.delta.runs import MOST_UNCERTAIN, Runs
from jaxserve.ops.linear.blocks import round_up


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
    ring = round_up(ring, 4)  # The token kernel reads four entries at a time.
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


class RingWrites(NamedTuple):
    """What each token writes. Every field is int32 [tokens]. A row past the end is not written."""

    states: Any  # the row whose rings take the token
    entries: Any
    ended: Any  # the same row, if the token is the last of its run
    folded: Any  # the tokens in that row's matrix after the step


def ring_writes(states: States, runs: Runs, tokens: int, page_size: int) -> RingWrites:
    count, ring, *_ = states.recent.shape
    indices = jnp.arange(tokens)
    own = Runs(*jnp.stack(runs)[:, run_of_each(indices, runs)])
    offsets = indices - own.tokens
    is_kept = (offsets >= jnp.maximum(own.counts - ring, 0)) & (offsets < own.counts)
    return RingWrites(
        states=jnp.where(is_kept, own.states, count),
        entries=(own.starts + offsets) % ring,
        ended=jnp.where(offsets == own.counts - 1, own.states, count),
        folded=(own.starts + own.certain) // page_size * page_size,
    )


def remember(states: States, inputs: DeltaInputs, writes: RingWrites) -> States:
    """Puts the end of each run in the rings, and notes how far its matrix has come."""
    entries = writes.states, writes.entries
    qkv = inputs.projected[:, :, : inputs.channels]
    return states._replace(
        folded=states.folded.at[writes.ended, 0].set(writes.folded, mode="drop"),
        recent=states.recent.at[entries].set(qkv, mode="drop", unique_indices=True),
        gates=states.gates.at[entries].set(inputs.gates(), mode="drop", unique_indices=True),
    )
