"""The trainer's Gated DeltaNet: whole sequences, with no state before or after them."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jaxserve.ops.backend import Backend
from jaxserve.ops.delta import rule
from jaxserve.ops.delta.inputs import DeltaInputs
from jaxserve.ops.delta.runs import Runs
from jaxserve.ops.delta.state import state_shapes
from jaxserve.ops.delta.stateful import StatefulDelta

CHUNK = 64
# The engine rounds a page at a time, so it and the trainer must agree on the size of one.
EXACT_PAGE_SIZE = 32


@jax.tree_util.register_static
@dataclass(frozen=True)
class WholeDelta:
    """For sequences of `length` tokens, end to end. Its backward pass keeps a matrix a chunk."""

    length: int

    def __call__(self, inputs: DeltaInputs, cache: None) -> tuple[jax.Array, None]:
        heads = inputs.value_heads, inputs.value_dim

        def in_chunks(x: jax.Array) -> jax.Array:
            padded = jnp.pad(x, [(0, -self.length % CHUNK)] + [(0, 0)] * (x.ndim - 1))
            return padded.reshape(-1, CHUNK, *x.shape[1:])

        @jax.checkpoint
        def run_chunk(
            state: tuple[jax.Array, jax.Array], chunk: tuple[jax.Array, jax.Array]
        ) -> tuple[tuple[jax.Array, jax.Array], jax.Array]:
            matrix, earlier = state
            qkv, gates = chunk
            window = jnp.concatenate([earlier, qkv])
            results, matrix = rule.advance(inputs, matrix, window, gates)
            return (matrix, window[CHUNK:]), results.astype(qkv.dtype)

        def run_sequence(qkv: jax.Array, gates: jax.Array) -> jax.Array:
            matrix = jnp.zeros((*heads, inputs.key_dim), jnp.float32)
            earlier = jnp.zeros((inputs.lookback, *qkv.shape[1:]), qkv.dtype)
            chunks = in_chunks(qkv), in_chunks(gates)
            _, results = jax.lax.scan(run_chunk, (matrix, earlier), chunks)
            return results.reshape(-1, *heads)[: self.length]

        qkv = inputs.projected[:, :, : inputs.channels]
        qkv = qkv.reshape(-1, self.length, *qkv.shape[1:])
        results = jax.vmap(run_sequence)(qkv, inputs.gates().reshape(len(qkv), self.length, -1))
        return inputs.gated(results.reshape(-1, *heads)), cache


@jax.tree_util.register_static
@dataclass(frozen=True)
class ExactDelta:
    """The engine's exact kernels, on states that last for one layer. It has no gradient."""

    length: int
    backend: Backend

    def __call__(self, inputs: DeltaInputs, cache: None) -> tuple[jax.Array, None]:
        count = len(inputs.projected) // self.length
        rows = jnp.arange(count)
        lengths = jnp.full(count, self.length)
        runs = Runs(rows, rows * self.length, lengths, jnp.zeros_like(rows), lengths)
        # Given constants, XLA could unroll the engine's loops, and fuse them in other ways.
        runs = jax.lax.optimization_barrier(runs)
        heads = inputs.key_heads, inputs.value_heads, inputs.key_dim, inputs.value_dim
        shapes = state_shapes(*heads, inputs.lookback + 1, EXACT_PAGE_SIZE, inputs.projected.dtype)
        states = tuple(jnp.zeros((count, *row.shape), row.dtype) for row in shapes)
        # Tied to the layer's input, for the same reason as the pages of `ExactAttention`.
        _, states = jax.lax.optimization_barrier((inputs.projected, states))
        mixed, _ = StatefulDelta(self.backend, EXACT_PAGE_SIZE, runs)(inputs, states)
        return mixed, cache
