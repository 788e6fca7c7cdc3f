"""A step's runs in plain XLA: for any device and shape, and the reference for the kernels.

A run is computed a page at a time, from where its matrix stands. So a token is always computed in
the same place of the same chunk, however its sequence was cut into runs.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax

from jaxserve.ops.delta import rule
from jaxserve.ops.delta.inputs import DeltaInputs
from jaxserve.ops.delta.runs import Runs
from jaxserve.ops.delta.state import States, folded_before

Carry = tuple[jax.Array, jax.Array]  # the results of all tokens, and all matrices


def mix(
    inputs: DeltaInputs, states: States, runs: Runs, page_size: int, together: int
) -> tuple[jax.Array, jax.Array]:
    """Each token's normed results, and the new matrices. It takes `together` runs at a time."""
    tokens = len(inputs.projected)
    groups = -(-jnp.count_nonzero(runs.counts) // together)
    runs = Runs(*(jnp.pad(field, (0, -len(field) % together)) for field in runs))

    gates = inputs.gates()

    def run_group(group: jax.Array, carry: Carry) -> Carry:
        own = Runs(*(lax.dynamic_slice_in_dim(x, group * together, together) for x in runs))
        return _run_group(inputs, gates, states, own, page_size, carry)

    results = jnp.zeros((tokens, inputs.value_heads, inputs.value_dim), inputs.projected.dtype)
    return lax.fori_loop(0, groups, run_group, (results, states.matrices))


def _run_group(
    inputs: DeltaInputs, gates: jax.Array, states: States, runs: Runs, page_size: int, carry: Carry
) -> Carry:
    folded = folded_before(states, runs)
    pages = -(-(runs.starts + runs.counts - folded) // page_size)

    def run_page(page: jax.Array, carried: tuple[Carry, jax.Array]) -> tuple[Carry, jax.Array]:
        (results, matrices), current = carried
        first = folded + page * page_size
        positions = first[:, None] + jnp.arange(-inputs.lookback, page_size)
        own = positions[:, inputs.lookback :]
        window = _read(inputs.projected, states.recent, runs, positions)
        own_gates = _read(gates, states.gates, runs, own)
        found, current = jax.vmap(partial(rule.advance, inputs))(current, window, own_gates)

        offsets = own - runs.starts[:, None]
        is_new = (offsets >= 0) & (offsets < runs.counts[:, None])
        tokens = jnp.where(is_new, runs.tokens[:, None] + offsets, len(results))
        is_certain = first + page_size <= runs.starts + runs.certain
        rows = jnp.where(is_certain, runs.states, len(matrices))
        results = results.at[tokens].set(found.astype(results.dtype), mode="drop")
        return (results, matrices.at[rows].set(current, mode="drop")), current

    current = jnp.where(folded[:, None, None, None] > 0, carry[1][runs.states], 0)
    return lax.fori_loop(0, pages.max(), run_page, (carry, current))[0]


def _read(new: jax.Array, rings: jax.Array, runs: Runs, positions: jax.Array) -> jax.Array:
    """[runs, positions, ...], from the step or from the ring, and zeros outside the sequence."""
    _, ring, *_, width = rings.shape
    offsets = positions - runs.starts[:, None]
    from_step = new.at[runs.tokens[:, None] + offsets, ..., :width].get(mode="clip")
    from_ring = rings[runs.states[:, None], positions % ring]
    exists = (positions >= 0) & (offsets < runs.counts[:, None])
    inner = range(2, rings.ndim)
    found = jnp.where(jnp.expand_dims(offsets >= 0, inner), from_step, from_ring)
    return jnp.where(jnp.expand_dims(exists, inner), found, 0)
