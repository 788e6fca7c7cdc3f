"""How a weight is laid out, and which of a checkpoint's tensors fill it.

Modules are built holding these descriptions in place of arrays. Loading, random filling, updating
and exporting all follow from them, so no code elsewhere knows a tensor's name.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from flax import nnx

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Part:
    """A checkpoint's tensor and its place: `weight[part.index] = part.to_block(tensor)`."""

    name: str
    shape: Shape  # in the checkpoint
    block: Shape  # in the weight
    start: Shape  # the block's first corner
    repeats: int = 1  # copies of each entry along the block's first axis
    is_transposed: bool = False  # whether the tensor has its last two axes the other way round
    covers: tuple[str, ...] = ()  # the smaller tensors that it stands for, if it is a stack
    # The lengths of runs of the tensor's rows, if each entry along the block's first axis is to
    # have its share of every run.
    sections: Shape = ()
    columns_first: bool = False  # whether the block is [groups of rows, columns, rows]

    @property
    def fills(self) -> tuple[str, ...]:
        """The names by which a weight is known to be complete, whatever form it came in."""
        return self.covers or (self.name,)

    @property
    def index(self) -> tuple[slice, ...]:
        return tuple(slice(at, at + size) for at, size in zip(self.start, self.block, strict=True))

    @property
    def row_order(self) -> np.ndarray:
        """The tensor's rows as they lie in the block, if it has `sections`."""
        runs = np.split(np.arange(sum(self.sections)), np.cumsum(self.sections)[:-1])
        return np.concatenate([run.reshape(self.block[0], -1) for run in runs], axis=1).ravel()

    def ordered(self, rows: Any) -> Any:
        """Anything that has an entry for each of the tensor's rows, in the block's order."""
        return rows[self.row_order] if self.sections else rows

    def to_block(self, tensor: Any) -> Any:
        if self.is_transposed:
            tensor = tensor.swapaxes(-1, -2)
        tensor = self.ordered(tensor)
        if self.columns_first:
            groups, columns, rows = self.block
            return tensor.reshape(groups, rows, columns).mT
        once = tensor.reshape(-1, *self.block[1:])
        return once.repeat(self.repeats, axis=0) if self.repeats > 1 else once

    def cut_from(self, weight: Any) -> Any:
        once = weight[self.index][:: self.repeats]
        tensor = (once.mT if self.columns_first else once).reshape(self.shape)
        return tensor[np.argsort(self.row_order)] if self.sections else tensor

    def with_inputs(self, inputs: int) -> "Part":
        """The same rows at another length, as a matrix's scales have."""
        shape = (*self.shape[:-1], inputs)
        return dataclasses.replace(self, shape=shape, block=(*self.block[:-1], inputs))


@dataclass(frozen=True)
class Weight:
    shape: Shape
    parts: tuple[Part, ...]
    fused_axis: int  # the axis along which the parts lie end to end
    shard_axis: int | None  # the axis that devices may divide between them
    other_parts: tuple[Part, ...] = ()  # forms that are read too, but never written out

    @property
    def fills(self) -> list[str]:
        return [name for part in self.parts for name in part.fills]

    @property
    def splits_inputs(self) -> bool:
        return self.shard_axis == len(self.shape) - 1

    @property
    def scales_axis(self) -> int | None:
        """The `shard_axis` of its scales in FP8, which are [groups of inputs, *shape[:-1]]."""
        if self.shard_axis is None:
            return None
        return 0 if self.splits_inputs else self.shard_axis + 1


def stored(name: str, shape: Shape, shard_axis: int | None = None) -> nnx.Param[Any]:
    """A weight that is one of the checkpoint's tensors, as it is."""
    return fused({name: shape}, shape, axis=0, shard_axis=shard_axis)


def fused(
    tensors: Mapping[str, Shape],
    shape: Shape,
    axis: int,
    shard_axis: int | None = None,
    repeats: Sequence[int] | None = None,  # for each tensor
) -> nnx.Param[Any]:
    """A weight made of several tensors, each reshaped to fit and laid end to end along `axis`."""
    before = shape[:axis]
    after = shape[axis + 1 :]
    parts = []
    offset = 0
    for index, (name, stored_shape) in enumerate(tensors.items()):
        copies = repeats[index] if repeats else 1
        length = copies * math.prod(stored_shape) // math.prod(before + after)
        start = (0,) * len(before) + (offset,) + (0,) * len(after)
        block = (*before, length, *after)
        parts.append(Part(name, stored_shape, block, start, copies))
        offset += length
    assert offset == shape[axis], f"{list(tensors)} do not fill {shape}"
    return nnx.Param(Weight(shape, tuple(parts), axis, shard_axis))
