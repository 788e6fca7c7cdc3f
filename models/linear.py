"""The matrix product of the layers, the output head and the towers. Routed experts use another."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
from flax import nnx
from jax.typing import DTypeLike

from jaxserve.models import layout
from jaxserve.models.context import Context
from jaxserve.models.norms import RMSNorm
from jaxserve.ops.collectives import is_divided
from jaxserve.ops.fp8.quantized import FP8Weight
from jaxserve.ops.quantized_linear import Rounded, has_kernel, quantized_linear


class Linear(nnx.Module):
    def __init__(
        self,
        weight: nnx.Param[Any],  # [..., inputs]
        bias: nnx.Param[Any] | None = None,  # [...]
        splits_inputs: bool = False,  # each device has a slice of the inputs
    ) -> None:
        self.weight = weight
        self.bias = bias
        self.splits_inputs = splits_inputs
        self.factors: Any = nnx.data(None)  # of unmerged LoRA adapters; see `AdapterLayout`

    @classmethod
    def stored(
        cls, name: str, inputs: int, outputs: int, bias: bool, shard_axis: int | None = None
    ) -> Linear:
        """One of the checkpoint's modules, as it is."""
        bias_axis = 0 if shard_axis == 0 else None
        return cls(
            layout.stored(f"{name}.weight", (outputs, inputs), shard_axis),
            layout.stored(f"{name}.bias", (outputs,), bias_axis) if bias else None,
            splits_inputs=shard_axis == 1,
        )

    @classmethod
    def fused(
        cls,
        modules: Mapping[str, int],  # each one's name and count of outputs
        inputs: int,
        outputs: layout.Shape,
        bias: bool,
        axis: int,
        shard_axis: int | None = None,
        repeats: Sequence[int] | None = None,
    ) -> Linear:
        """Several modules with the same input, laid along `axis` of `outputs` by `layout.fused`."""
        weights = {f"{name}.weight": (count, inputs) for name, count in modules.items()}
        biases = {f"{name}.bias": (count,) for name, count in modules.items()}
        return cls(
            layout.fused(weights, (*outputs, inputs), axis, shard_axis, repeats),
            layout.fused(biases, outputs, axis, shard_axis, repeats) if bias else None,
        )

    def gated_for(
        self, down: Linear, x: jax.Array, context: Context, norm: RMSNorm
    ) -> jax.Array | Rounded:
        """`self(x, gated=True)` as the input of `down`: a `Rounded`, if that saves a kernel."""
        weights = self.weight.get_value(), down.weight.get_value()
        if not all(has_kernel(context.backend, weight) for weight in weights):
            return self(x, context, norm=norm, gated=True)
        bias = None if self.bias is None else self.bias.get_value()
        product = self._product(context, None)
        return product(x, weights[0], bias, norm=norm.operands, gated=True, wants_fp8=True)

    def add_to(
        self,
        residual: jax.Array,
        x: jax.Array | Rounded,
        context: Context,
        result_norm: RMSNorm | None,
    ) -> jax.Array:
        """`residual + result_norm(self(x))`, with which a block ends."""
        if result_norm is None:
            return self(x, context, residual=residual)
        backend = context.backend
        return backend.add(residual, backend.norm(self(x, context), result_norm.operands))

    def __call__(
        self,
        x: jax.Array | Rounded,  # [rows, inputs]
        context: Context,
        *,
        norm: RMSNorm | None = None,  # of x
        gated: bool = False,  # the weight is [2, outputs, inputs], and the result silu(gate) * up
        residual: jax.Array | None = None,  # [rows, outputs], added last
        dtype: DTypeLike | None = None,  # of the result, if not that of x
    ) -> jax.Array:  # [rows, outputs]
        return self._product(context, dtype)(
            x,
            self.weight.get_value(),
            None if self.bias is None else self.bias.get_value(),
            norm=None if norm is None else norm.operands,
            gated=gated,
            residual=residual,
            all_reduce=self.splits_inputs and is_divided(),
        )

    def _product(self, context: Context, dtype: DTypeLike | None) -> Callable[..., Any]:
        adapters = None
        if self.factors is not None:
            assert context.adapters is not None
            adapters = self.factors, context.adapters
        if isinstance(self.weight.get_value(), FP8Weight):
            assert dtype is None
            return partial(quantized_linear, context.backend, adapters=adapters)
        if adapters is not None:
            return partial(context.backend.adapted_linear, *adapters, dtype=dtype)
        return partial(context.backend.linear, dtype=dtype)
