"""Where unmerged LoRA adapters lie on the device, and an adapter packed to be put there.

Every `Linear` of the decoder's layers gets `Factors` with room for `count` adapters. In a fused
weight, each of the checkpoint's modules has columns of its own, which are zero in the others' rows
of `b`. So does whatever an adapter leaves unused, by a lower rank or by skipping a module.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxserve.models.decoder import Decoder
from jaxserve.models.layout import Shape, Weight
from jaxserve.models.sharding import split
from jaxserve.models.weights.blueprint import Blueprint
from jaxserve.models.weights.lora import Change
from jaxserve.ops.linear.low_rank import Factors

_ALIGNMENT = 8  # cuBLAS's fast kernels need rows that are multiples of 16 bytes.


@dataclass(frozen=True)
class Factor:
    """One side of one `Linear`'s factors."""

    block: Shape  # of one adapter
    column_axis: int  # along which the adapters lie end to end
    shard_axis: int | None

    def shape(self, count: int) -> Shape:
        shape = list(self.block)
        shape[self.column_axis] *= count
        return tuple(shape)


class AdapterLayout:
    """With a `count` of 0 there are no factors, and `bind` gives the plain model."""

    def __init__(self, blueprint: Blueprint, mesh: Mesh, count: int, max_rank: int) -> None:
        self.blueprint = blueprint
        self.count = count
        self._max_rank = max_rank
        self._stored_rank = max_rank + -max_rank % _ALIGNMENT
        model = Decoder(blueprint.config, mesh.size)
        linears = [linear for layer in model.layers for linear in layer.linears] if count else []
        for linear in linears:
            linear.factors = self._describe(linear.weight.get_value())
        leaves, self._structure = jax.tree.flatten(model)
        self._is_factor = [isinstance(leaf, Factor) for leaf in leaves]

        # In the order of the leaves: the `a` and then the `b` of each adapted weight.
        self.factors = [leaf for leaf in leaves if isinstance(leaf, Factor)]
        weight_of = {id(linear.factors[0]): linear.weight.get_value() for linear in linears}
        self._adapted: list[Weight] = [weight_of[id(a)] for a in self.factors[::2]]
        self.packed_size = sum(math.prod(factor.block) for factor in self.factors)
        self.shapes = [
            jax.ShapeDtypeStruct(
                factor.shape(count), blueprint.dtype, sharding=split(mesh, factor.shard_axis)
            )
            for factor in self.factors
        ]

    def _describe(self, weight: Weight) -> Any:
        """The factor that touches the weight's divided axis is divided too.

        Where that is `a`, each device has a partial update, which joins the weight's all-reduce.
        """
        *outputs, inputs = weight.shape
        columns = len(weight.parts) * self._stored_rank
        splits_inputs = weight.splits_inputs
        a: Any = Factor((columns, inputs), 0, 1 if splits_inputs else None)
        b: Any = Factor(
            (*outputs, columns), len(outputs), None if splits_inputs else weight.shard_axis
        )
        return Factors(a, b)

    def bind(self, weights: Sequence[Any], factors: Sequence[Any]) -> Decoder:
        sources = {False: iter(weights), True: iter(factors)}
        leaves = [next(sources[is_factor]) for is_factor in self._is_factor]
        return jax.tree.unflatten(self._structure, leaves)

    def unpack(self, packed: Any) -> list[Any]:
        """One adapter's block of each of `factors`. On the host, they are views to fill."""
        blocks = []
        start = 0
        for factor in self.factors:
            stop = start + math.prod(factor.block)
            blocks.append(packed[start:stop].reshape(factor.block))
            start = stop
        return blocks

    def pack(self, changes: Mapping[str, Change]) -> np.ndarray:
        """[packed_size]: all that the device sees of an adapter."""
        self._check(changes)
        packed = np.zeros(self.packed_size, self.blueprint.dtype)
        blocks = self.unpack(packed)
        for weight, a, b in zip(self._adapted, blocks[::2], blocks[1::2], strict=True):
            for index, part in enumerate(weight.parts):
                low_rank = changes.get(part.name, Change()).low_rank
                if low_rank is None:
                    continue
                rank = len(low_rank.right)
                columns = slice(index * self._stored_rank, index * self._stored_rank + rank)
                left = part.ordered(low_rank.left).reshape(-1, *part.block[1:-1], rank)
                with np.errstate(over="ignore"):
                    a[columns] = low_rank.right
                    b[(*part.index[:-1], columns)] = left.repeat(part.repeats, axis=0)
                # Other adapters' rows multiply these by zero, which would give them NaN.
                if not (np.isfinite(a[columns]).all() and np.isfinite(b[..., columns]).all()):
                    raise ValueError(f"its factors of {part.name} are not finite in {a.dtype}")
        return packed

    def _check(self, changes: Mapping[str, Change]) -> None:
        adaptable = {part.name for weight in self._adapted for part in weight.parts}
        for name, change in changes.items():
            if name not in adaptable or change.replacement is not None:
                raise ValueError(
                    f"it changes {name}, but an unmerged adapter can only add LoRA to the "
                    "attention and MLP of the language model; give it to merge_lora instead"
                )
        rank = max(len(change.low_rank.right) for change in changes.values() if change.low_rank)
        if rank > self._max_rank:
            raise ValueError(f"its rank is {rank}, above max_lora_rank={self._max_rank}")
