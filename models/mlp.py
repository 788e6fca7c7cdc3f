"""The part of a layer that works on each token alone."""

import functools
from collections.abc import Callable

import jax
from flax import nnx

from jaxserve.models.context import Context
from jaxserve.models.linear import Linear
from jaxserve.models.norms import RMSNorm
from jaxserve.models.spec import MLPSpec

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "gelu": functools.partial(jax.nn.gelu, approximate=False),
    "gelu_pytorch_tanh": functools.partial(jax.nn.gelu, approximate=True),
    "quick_gelu": lambda x: x * jax.nn.sigmoid(1.702 * x),
    "silu": jax.nn.silu,
}


class GatedMLP(nnx.Module):
    def __init__(self, name: str, spec: MLPSpec, width: int, sharded: bool = True) -> None:
        inner = spec.intermediate_size
        shard_axis = 1 if sharded else None
        self.activation = spec.activation
        self.gate_up = Linear.fused(
            {f"{name}.gate_proj": inner, f"{name}.up_proj": inner},
            inputs=width,
            outputs=(2, inner),
            bias=spec.bias,
            axis=0,
            shard_axis=shard_axis,
        )
        self.down = Linear.stored(f"{name}.down_proj", inner, width, spec.bias, shard_axis)

    @property
    def linears(self) -> tuple[Linear, ...]:
        return self.gate_up, self.down

    @jax.jit  # Layers of the same structure are traced and lowered once for all.
    def __call__(
        self, x: jax.Array, norm: RMSNorm, context: Context, result_norm: RMSNorm | None = None
    ) -> jax.Array:
        """`x + result_norm(mlp(norm(x)))` for x [rows, hidden]."""
        if self.activation == "silu":  # the gate that the kernels fuse
            inner = self.gate_up.gated_for(self.down, x, context, norm)
        else:
            assert self.activation == "gelu_pytorch_tanh"
            inner = context.backend.gelu_gate(self.gate_up(x, context, norm=norm))
        return self.down.add_to(x, inner, context, result_norm)
