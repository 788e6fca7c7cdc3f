"""`state.remember` as one kernel for Hopper GPUs, where XLA makes up to five.

A thread block takes one token, and each warp a key head at a time.
"""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxserve.ops.delta.hopper_rows import DIM
from jaxserve.ops.delta.inputs import LINE, DeltaInputs
from jaxserve.ops.delta.state import RingWrites, States
from jaxserve.ops.mosaic import compiler_params, load, row_for_each_warp, store


def remember(states: States, inputs: DeltaInputs, writes: RingWrites) -> States:
    """The key heads are a multiple of WARPS."""
    count, _, gates_width = states.gates.shape
    vectors = [pl.ds(start, DIM) for start in range(0, inputs.channels, DIM)]
    lines = [pl.ds(start, LINE) for start in range(0, gates_width, LINE)]

    def delta_rings(
        projected: Any, new_gates: Any, table: Any, folded: Any, recent: Any, gates: Any
    ) -> None:
        token = lax.axis_index("token")
        own = RingWrites(*(table[field, token] for field in range(len(writes))))

        @pl.when(own.states < count)
        def _write() -> None:
            # All loads come before the stores, so that they are in flight together.
            heads = [load(projected.at[token, :, span], row_for_each_warp(DIM)) for span in vectors]
            line = row_for_each_warp(LINE).reduce(0)
            pairs = [load(new_gates.at[token, span], line) for span in lines]
            for span, values in zip(vectors, heads, strict=True):
                store(recent.at[own.states, own.entries, :, span], values)
            for span, values in zip(lines, pairs, strict=True):
                store(gates.at[own.states, own.entries, span], values)

        @pl.when(own.ended < count)
        def _note() -> None:
            folded[own.ended, 0] = own.folded

    written = [jax.new_ref(buffer) for buffer in states[1:]]
    # Not `plgpu.kernel`, which in jax 0.10 cannot write to an operand.
    pl.kernel(
        delta_rings,
        out_type=(),
        mesh=plgpu.Mesh(grid=(len(inputs.projected),), grid_names=("token",)),
        compiler_params=compiler_params(),
    )(inputs.projected, inputs.gates(), jnp.stack(writes), *written)
    return States(states.matrices, *map(jax.freeze, written))
