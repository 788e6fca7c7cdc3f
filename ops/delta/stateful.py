"""The engine's Gated DeltaNet: it goes on from each sequence's state, and leaves the new one."""

from collections.abc import Callable
from dataclasses import dataclass, field

import jax
import jax.numpy as jnp

from jaxserve.ops.backend import Backend
from jaxserve.ops.delta import xla
from jaxserve.ops.delta.inputs import DeltaInputs
from jaxserve.ops.delta.runs import Runs
from jaxserve.ops.delta.state import States, folded_before, remember, ring_writes, run_of_each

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
        has_kernels = self.backend.kernel == "hopper" and inputs.key_dim == inputs.value_dim == 128
        mix = self._with_kernels if has_kernels else self._with_xla
        normed, states = mix(inputs, States(*cache))
        return inputs.gated(normed), tuple(states)

    def _with_xla(self, inputs: DeltaInputs, states: States) -> tuple[jax.Array, States]:
        together = 1 if self.backend.exact else min(TOGETHER, len(self.runs.counts))
        normed, matrices = xla.mix(inputs, states, self.runs, self.page_size, together)
        return self._remember(remember, inputs, normed, states._replace(matrices=matrices))

    def _with_kernels(self, inputs: DeltaInputs, states: States) -> tuple[jax.Array, States]:
        from jaxserve.ops.delta import hopper_page, hopper_rings, hopper_token
        from jaxserve.ops.mosaic import WARPS

        runs = self.runs
        multiprocessors = self.backend.multiprocessors
        has_both = not self.backend.exact  # The two kernels round differently.
        leaves_page_open = runs.starts + 1 < folded_before(states, runs) + self.page_size
        is_single = (runs.counts == 1) & leaves_page_open & has_both
        # Otherwise XLA works this out again after `folded` is written, and so copies `folded`.
        ones = jax.lax.optimization_barrier(is_single.astype(jnp.int32))

        others = runs._replace(counts=runs.counts - ones)
        normed, matrices = hopper_page.mix(inputs, states, others, self.page_size, multiprocessors)
        write = hopper_rings.remember if inputs.key_heads % WARPS == 0 else remember
        normed, states = self._remember(write, inputs, normed, states._replace(matrices=matrices))
        tokens = jnp.arange(len(normed))
        if has_both:
            decoded = hopper_token.mix(inputs, states, runs._replace(counts=ones), self.page_size)
            rows = run_of_each(tokens, runs)
            normed = jnp.where(ones[rows, None] > 0, decoded[rows], normed)
        is_padding = tokens >= (runs.tokens + runs.counts).max()
        return jnp.where(is_padding[:, None], 0, normed), states

    def _remember(
        self, write: Callable[..., States], inputs: DeltaInputs, normed: jax.Array, states: States
    ) -> tuple[jax.Array, States]:
        # The rings are written only after they have been read, or XLA would copy them.
        normed, states = jax.lax.optimization_barrier((normed, states))
        writes = ring_writes(states, self.runs, len(normed), self.page_size)
        return normed, write(states, inputs, writes)
