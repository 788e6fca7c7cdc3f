"""An FP8 tensor as checkpoints store it: its values, and beside them a tensor of scales."""

from __future__ import annotations

import dataclasses
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from jaxserve.models.layout import Part, Shape
from jaxserve.ops.fp8.quantized import FP8, Quantized, dequantize

# Qwen's `_scale_inv` multiplies too, despite its name.
_SCALES = re.compile(r"(?P<values>.+(\.weight|_proj))_scale(_inv)?")
# Activations get their scales as they are made, and zero points are zero.
_UNUSED = re.compile(r".+[._]((input|activation|k|v|kv|q|prob)_scale|zero_point)")


@dataclass(frozen=True)
class Scaled:
    """Each block of the last two axes has a scale. Those at the far edges may be smaller."""

    values: np.ndarray  # [..., outputs, inputs] FP8
    scales: np.ndarray  # [..., outputs / block[0], inputs / block[1]] float32
    block: tuple[int, int]

    @classmethod
    def cut_from(cls, weight: Quantized, part: Part) -> Scaled:
        """A copy of one tensor of a weight on the host."""
        scales = part.with_inputs(len(weight.scales)).cut_from(np.moveaxis(weight.scales, 0, -1))
        return cls(part.cut_from(weight.values).copy(), scales.copy(), (1, weight.group))

    @property
    def shape(self) -> Shape:
        return self.values.shape

    def dequantized(self, dtype: np.dtype) -> np.ndarray:
        scales = np.moveaxis(self._by_output(), -1, 0)
        return dequantize(Quantized(self.values, scales, self.block[1]), dtype)

    def to_block(self, part: Part, group: int) -> Quantized | None:
        """Like `Part.to_block`, unless some run of `group` inputs has more than one scale."""
        if part.is_transposed:
            upright = Scaled(self.values.mT, self.scales.mT, self.block[::-1])
            part = dataclasses.replace(part, shape=upright.shape, is_transposed=False)
            return upright.to_block(part, group)
        by_output = self._by_output()
        # Cut the inputs into pieces that each lie within one block and one group. Every piece must
        # have the scale of the first in its group.
        starts = np.arange(0, self.shape[-1], math.gcd(group, self.block[1]))
        firsts = starts // group * group
        found = by_output[..., starts // self.block[1]]
        if not np.array_equal(found, by_output[..., firsts // self.block[1]]):
            return None
        scales = found[..., starts == firsts]
        scales = part.with_inputs(scales.shape[-1]).to_block(scales)
        return Quantized(part.to_block(self.values), np.moveaxis(scales, -1, 0), group)

    def _by_output(self) -> np.ndarray:
        return self.scales.repeat(self.block[0], axis=-2)[..., : self.shape[-2], :]


def paired(
    tensors: Iterable[tuple[str, np.ndarray]], block_of: Callable[[str], Sequence[int] | None]
) -> Iterator[tuple[str, np.ndarray | Scaled]]:
    """Joins each FP8 tensor to its scales, which may come before it or after it."""
    values: dict[str, np.ndarray] = {}
    scales: dict[str, np.ndarray] = {}
    for name, tensor in tensors:
        match = _SCALES.fullmatch(name)
        if match:
            name = match["values"]
            scales[name] = tensor
        elif _UNUSED.fullmatch(name):
            continue
        elif tensor.dtype == FP8:
            values[name] = tensor
        else:
            yield name, tensor
        if name in values and name in scales:
            yield name, _joined(name, values.pop(name), scales.pop(name), block_of(name))
    if values:
        raise ValueError(f"tensor {min(values)!r} is FP8, but the checkpoint lacks its scales")
    if scales:
        raise ValueError(f"the checkpoint has scales for {min(scales)!r}, but no such FP8 tensor")


def _joined(
    name: str, values: np.ndarray, scales: np.ndarray, block: Sequence[int] | None
) -> Scaled:
    """The count of scales tells whether each is for a block, an output or the whole matrix."""
    if values.ndim < 2 or not values.size or scales.dtype.kind in "iub":
        raise ValueError(f"tensor {name!r} must be a matrix with scales that are floats")
    *stack, outputs, inputs = values.shape
    for height, width in filter(None, [block, (1, inputs), (outputs, inputs)]):
        shape = (*stack, -(-outputs // height), -(-inputs // width))
        if [size for size in shape if size > 1] == list(scales.squeeze().shape):
            return Scaled(values, scales.astype(np.float32).reshape(shape), (height, width))
    blocks = f"blocks of {block}, " if block else ""
    raise ValueError(
        f"tensor {name!r} of shape {values.shape} has scales of shape {scales.shape}, "
        f"which are not for {blocks}each output or the whole"
    )
