"""The engine's Gated DeltaNet: it goes on from each sequence's state, and leaves the new one."""

from dataclasses import dataclass, field

import jax

from jaxserve.ops.backend import Backend
from jaxserve.ops.delta import xla
from jaxserve.ops.delta.inputs import DeltaInputs
from jaxserve.ops.delta.runs import Runs
from jaxserve.ops.delta.state import States, remember

TOGETHER = 16  # runs that XLA takes at a time


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class StatefulDelta:
    """One step's inputs to the recurrent layers, which they all share."""

    backend: Backend
    page_size: int = field(metadata=dict(static=True))
    runs: Runs

    def __call__(
        self, inputs: DeltaInputs, cache: tuple[jax.Array, ...]
    ) -> tuple[jax.Array, tuple[jax.Array, ...]]:
        states = States(*cache)
        together = 1 if self.backend.exact else min(TOGETHER, len(self.runs.counts))
        mixed, matrices = xla.mix(inputs, states, self.runs, self.page_size, together)
        # The rings are written only after they have been read, or XLA would copy them.
        mixed, states = jax.lax.optimization_barrier((mixed, states._replace(matrices=matrices)))
        return mixed, tuple(remember(states, inputs, self.runs, self.page_size))
