"""The part of a layer that works on each token alone."""

import jax
from flax import nnx

from jaxserve.models.context import Context
from jaxserve.models.linear import Linear
from jaxserve.models.norms import RMSNorm
from jaxserve.models.spec import MLPSpec


class GatedMLP(nnx.Module):
    def __init__(self, name: str, spec: MLPSpec, width: int, sharded: bool = True) -> None:
        inner = spec.intermediate_size
        shard_axis = 1 if sharded else None
        self.gate_up = Linear.fused(
            {f"{name}.gate_proj": inner, f"{name}.up_proj": inner},
            inputs=width,
            outputs=(2, inner),
            bias=spec.bias,
            axis=0,
            shard_axis=shard_axis,
        )
        self.down = Linear.stored(f"{name}.down_proj", inner, width, spec.bias, shard_axis)

    @jax.jit  # Layers of the same structure are traced and lowered once for all.
    def __call__(self, x: jax.Array, norm: RMSNorm, context: Context) -> jax.Array:
        """`x + mlp(norm(x))` for x [rows, hidden]."""
        inner = self.gate_up(x, context, norm=norm, gated=True)
        return self.down(inner, context, residual=x)
