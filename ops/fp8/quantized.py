"""An array as FP8 values with scales, and the rule that makes one.

The scales made here are powers of two. Dividing by one is exact, so NumPy, XLA and the kernels all
give the same bits. A dequantized value fits a bfloat16, and quantizing it again changes nothing.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

FP8 = np.dtype(jnp.float8_e4m3fn)  # three bits of mantissa, from 2**-9 to 448
GROUP = 128  # inputs that share a scale, where a row has more than one
_SMALLEST_NORMAL = 2.0**-6
_SMALLEST_PEAK = 2.0**-64  # gives zeros a scale that can be divided by
_EXPONENT = 0x7F800000  # of a float32


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Quantized:
    """Each run of `group` values along the last axis has a scale. The last run may be shorter."""

    values: Any  # [..., inputs] FP8
    scales: Any  # [groups, ...] float32, so that a kernel's step reads adjacent ones
    group: int = field(metadata=dict(static=True))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    @property
    def has_groups(self) -> bool:
        return self.scales.shape[0] > 1


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class MasterWeight:
    """A trainer's copy of a weight that the engine holds in FP8. It is quantized at each use."""

    array: jax.Array  # [..., inputs]
    group: int = field(metadata=dict(static=True))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape


FP8Weight = Quantized | MasterWeight


def quantized(weight: FP8Weight) -> Quantized:
    if isinstance(weight, Quantized):
        return weight
    # XLA might otherwise skip the rounding to the array's dtype, which the engine's has had.
    return quantize(jax.lax.optimization_barrier(jax.lax.stop_gradient(weight.array)), weight.group)


def quantize(x: Any, group: int) -> Quantized:
    """A NumPy array gives NumPy arrays, and a JAX array JAX's."""
    xp = x.__array_namespace__()
    *rows, inputs = x.shape
    wide = xp.pad(x.astype(np.float32), [(0, 0)] * len(rows) + [(0, -inputs % group)])
    runs = wide.reshape(*rows, -1, group)
    scales = scale_for(xp.abs(runs).max(axis=-1))
    values = _rounded(runs * reciprocal(scales)[..., None]).reshape(wide.shape)
    return Quantized(values[..., :inputs].astype(FP8), xp.moveaxis(scales, -1, 0), group)


def dequantize(x: Quantized, dtype: DTypeLike) -> Any:
    xp = x.scales.__array_namespace__()
    scales = xp.moveaxis(x.scales, 0, -1)
    if x.has_groups:
        scales = xp.repeat(scales, x.group, axis=-1)[..., : x.shape[-1]]
    return (x.values.astype(np.float32) * scales).astype(dtype)


def scale_for(peak: Any) -> Any:
    """The least power of two that brings `peak` down to 448, which is 1.75 * 2**8."""
    xp = peak.__array_namespace__()
    bits = xp.maximum(peak, np.float32(_SMALLEST_PEAK)).view(np.int32)
    # The addition carries into the exponent if the mantissa is above 1.75.
    return ((bits + 0x1FFFFF) & _EXPONENT).view(np.float32) * np.float32(2.0**-8)


def reciprocal(power_of_two: Any) -> Any:
    """By negating the exponent, since a GPU's division need not be exact."""
    return (0x7F000000 - power_of_two.view(np.int32)).view(np.float32)


def _rounded(x: Any) -> Any:
    """To the nearest FP8 value. XLA may drop a cast that is later undone, but cannot drop this."""
    xp = x.__array_namespace__()
    magnitude = xp.maximum(xp.abs(x), np.float32(_SMALLEST_NORMAL))
    step = (magnitude.view(np.int32) & _EXPONENT).view(np.float32) * np.float32(2.0**-3)
    return xp.rint(x * reciprocal(step)) * step
