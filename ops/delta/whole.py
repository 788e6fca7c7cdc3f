"""The trainer's Gated DeltaNet: whole sequences, with no state before or after them."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp

from jaxserve.ops.delta import rule
from jaxserve.ops.delta.inputs import DeltaInputs

CHUNK = 64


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
