"""The pieces that the decoder and the vision towers share."""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxserve.models.sharding import shard_start, sum_shards
from jaxserve.models.weights.layout import fused, stored


@jax.tree_util.register_static
@dataclass(frozen=True)
class Kernels:
    """Fused products that suit a device and a count of rows. XLA does whatever is missing."""

    gated: Callable[..., jax.Array] | None = None  # as `ops.gated.gated_product`
    matvec: Callable[..., jax.Array] | None = None  # as `ops.matvec.matvec`


XLA = Kernels()


def project(
    x: jax.Array,  # [rows, inputs]
    weight: jax.Array,  # [..., inputs]
    bias: nnx.Param[jax.Array] | None = None,  # [...]
    dtype: DTypeLike | None = None,
) -> jax.Array:  # [rows, ...]
    """One plain matrix product, however the weight's outputs are grouped."""
    if len(x) == 1 and dtype not in (None, x.dtype):
        # For a lone row XLA would first widen the whole weight, in device memory.
        return project(jnp.pad(x, ((0, 7), (0, 0))), weight, bias, dtype)[:1]
    matrix = weight.reshape(-1, weight.shape[-1])
    y = jax.lax.dot_general(
        x,
        matrix,
        (((1,), (1,)), ((), ())),
        # A GPU would otherwise round float32 inputs to ten bits.
        precision="highest" if x.dtype == jnp.float32 else None,
        preferred_element_type=dtype,
    )
    if bias is not None:
        y += bias.get_value().reshape(-1)
    return y.reshape(len(x), *weight.shape[:-1])


class Linear(nnx.Module):
    def __init__(
        self, name: str, inputs: int, outputs: int, bias: bool, shard_axis: int | None = None
    ) -> None:
        self.weight = stored(f"{name}.weight", (outputs, inputs), shard_axis)
        bias_axis = 0 if shard_axis == 0 else None
        self.bias = stored(f"{name}.bias", (outputs,), bias_axis) if bias else None
        self.splits_inputs = shard_axis == 1

    def __call__(self, x: jax.Array) -> jax.Array:
        if not self.splits_inputs:
            return project(x, self.weight.get_value(), self.bias)
        y = sum_shards(project(x, self.weight.get_value()))
        return y if self.bias is None else y + self.bias.get_value()

    def add_to(self, residual: jax.Array, x: jax.Array, kernels: Kernels) -> jax.Array:
        """`residual + self(x)`, for a layer that splits its inputs."""
        if not kernels.matvec or self.bias is not None:
            return residual + self(x)
        once = jnp.where(shard_start(1) == 0, residual, 0)
        return sum_shards(kernels.matvec(x, self.weight.get_value(), addend=once))


class RMSNorm(nnx.Module):
    def __init__(self, name: str, width: int, eps: float) -> None:
        self.scale = stored(f"{name}.weight", (width,))
        self.eps = eps

    def __call__(self, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        wide *= jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + self.eps)
        return (wide * self.scale.get_value()).astype(x.dtype)

    @property
    def terms(self) -> tuple[jax.Array, float]:
        """For a kernel that applies the norm itself."""
        return self.scale.get_value(), self.eps


class GatedMLP(nnx.Module):
    def __init__(self, name: str, width: int, inner: int, bias: bool, sharded: bool = True) -> None:
        axis = 1 if sharded else None
        halves = (f"{name}.gate_proj", f"{name}.up_proj")
        weights = {f"{half}.weight": (inner, width) for half in halves}
        biases = {f"{half}.bias": (inner,) for half in halves}
        self.gate_up = fused(weights, (2, inner, width), axis=0, shard_axis=axis)
        self.gate_up_bias = fused(biases, (2, inner), axis=0, shard_axis=axis) if bias else None
        self.down = Linear(f"{name}.down_proj", inner, width, bias, shard_axis=axis)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down(self._gate(x))

    def add_to(self, x: jax.Array, norm: RMSNorm, kernels: Kernels) -> jax.Array:
        """`x + self(norm(x))`."""
        if kernels.matvec and self.gate_up_bias is None:
            inner = kernels.matvec(x, self.gate_up.get_value(), norm=norm.terms, gated=True)
        elif kernels.gated and self.gate_up_bias is None:
            inner = kernels.gated(norm(x), self.gate_up.get_value())
        else:
            inner = self._gate(norm(x))
        return self.down.add_to(x, inner, kernels)

    def _gate(self, x: jax.Array) -> jax.Array:
        both = project(x, self.gate_up.get_value(), self.gate_up_bias).astype(jnp.float32)
        return (jax.nn.silu(both[:, 0]) * both[:, 1]).astype(x.dtype)
