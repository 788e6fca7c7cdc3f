"""A mixture of experts: many small MLPs, of which a router picks a few for each token."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxserve.models.context import Context
from jaxserve.models.layout import Part, Shape, Weight
from jaxserve.models.linear import Linear
from jaxserve.models.mlp import GatedMLP
from jaxserve.models.norms import RMSNorm
from jaxserve.models.spec import ExpertsSpec, MLPSpec
from jaxserve.ops.gate import gated


class SharedExpert(nnx.Module):
    """An MLP that every token uses, as much as a gate of its own says."""

    def __init__(self, name: str, inner: int, width: int) -> None:
        self.mlp = GatedMLP(name, MLPSpec(inner, bias=False), width)
        self.gate = Linear.stored(f"{name}_gate", width, 1, bias=False)

    def __call__(self, x: jax.Array, context: Context) -> jax.Array:
        y = self.mlp.down(self.mlp.gate_up(x, context, gated=True), context)
        return gated(y, self.gate(x, context, dtype=jnp.float32), jax.nn.sigmoid)


class Experts(nnx.Module):
    """Each device has some columns of every expert, so no routing gives one more work."""

    def __init__(self, name: str, spec: ExpertsSpec, inner: int, width: int) -> None:
        self.spec = spec
        self.router = Linear.stored(f"{name}.gate", width, spec.count, bias=False)
        size = spec.shared_size
        self.shared = SharedExpert(f"{name}.shared_expert", size, width) if size else None
        name = f"{name}.experts"
        self.gate_up = _stacked(name, "gate_up_proj", ("gate", "up"), (inner, width), 2, spec)
        self.down = _stacked(name, "down_proj", ("down",), (width, inner), 3, spec)

    @property
    def linears(self) -> tuple[Linear, ...]:
        return () if self.shared is None else self.shared.mlp.linears

    @jax.jit  # Layers of the same structure are traced and lowered once for all.
    def __call__(
        self, x: jax.Array, norm: RMSNorm, context: Context, replayed: jax.Array | None = None
    ) -> tuple[jax.Array, jax.Array]:
        """`x + experts(norm(x))` for x [rows, hidden], and the experts used [rows, top_k]."""
        backend = context.backend
        normed = backend.norm(x, norm.operands)
        # In float32, since rounded logits would often tie.
        logits = self.router(x, context, norm=norm, dtype=jnp.float32)
        routing = backend.route(logits, self.spec.top_k, self.spec.normalize, replayed)
        if self.shared is not None:
            x = backend.add(x, self.shared(normed, context))
        weights = self.gate_up.get_value(), self.down.get_value()
        return backend.add(x, backend.experts(normed, *weights, routing)), routing.experts


def _stacked(
    module: str,
    stack: str,  # the name of the tensor that holds all experts
    halves: tuple[str, ...],
    matrix: Shape,
    shard_axis: int,
    spec: ExpertsSpec,
) -> nnx.Param[Any]:
    """A weight [experts, halves, outputs, inputs], from one tensor or from one for each matrix."""
    outputs, inputs = matrix
    shape = (spec.count, len(halves), outputs, inputs)
    singles = [
        Part(f"{module}.{expert}.{half}_proj.weight", matrix, (1, 1, *matrix), (expert, at, 0, 0))
        for expert in range(spec.count)
        for at, half in enumerate(halves)
    ]
    rows = len(halves) * outputs
    covers = tuple(part.name for part in singles)
    whole = Part(f"{module}.{stack}", (spec.count, rows, inputs), shape, (0,) * 4, covers=covers)
    others = singles
    # Only the shape tells the two orientations apart. transformers leaves a square one as it is.
    if spec.may_be_transposed and rows != inputs:
        swapped = dataclasses.replace(whole, shape=(spec.count, inputs, rows), is_transposed=True)
        others = [*singles, swapped]
    return nnx.Param(Weight(shape, (whole,), 0, shard_axis, tuple(others)))
