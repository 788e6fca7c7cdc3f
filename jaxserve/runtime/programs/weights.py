"""The programs that change a weight in place: one for each distinct shape, not for each tensor."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.typing import DTypeLike

from jaxserve.models.layout import Part, Weight
from jaxserve.models.weights.blueprint import Blueprint
from jaxserve.ops.collectives import shard_start
from jaxserve.ops.fp8.quantized import FP8, MasterWeight, Quantized, quantized
from jaxserve.runtime.programs.program import Key, Program

Leaf = ShapeDtypeStruct | Quantized  # an entry of `Blueprint.shapes`


def source_dtypes(blueprint: Blueprint) -> list[jnp.dtype]:
    """What a tensor on the device may be. Trainers tend to keep their own copy in float32."""
    return list(dict.fromkeys([blueprint.dtype, jnp.dtype(jnp.float32)]))


def blank_key(leaf: Leaf) -> Key:
    return f"blank_{_spelled(leaf)}", leaf.shape[0]


def write_key(leaf: Leaf, part: Part, dtype: DTypeLike) -> Key:
    tensor = ShapeDtypeStruct(part.shape, dtype)
    rows = part.repeats * part.shape[0]
    order = "_by_section" if part.sections else ""
    order += "_by_column" if part.columns_first else ""
    return f"write_{tensor.dtype}_{_spelled(tensor)}{order}_in_{_spelled(leaf)}", rows


def weight_programs(blueprint: Blueprint) -> Iterator[Program]:
    programs: dict[Key, Program] = {}
    for leaf, weight in zip(blueprint.shapes, blueprint.weights, strict=True):
        sharding = jax.tree.map(lambda array: array.sharding, leaf)
        if (key := blank_key(leaf)) not in programs:
            value = ShapeDtypeStruct((), blueprint.dtype)
            programs[key] = Program(*key, partial(blank, leaf), (value,), result_sharding=sharding)
        kinds = {(part.shape, part.repeats): part for part in weight.parts + weight.other_parts}
        dtypes = source_dtypes(blueprint) + ([FP8] if isinstance(leaf, Quantized) else [])
        for part in kinds.values():
            for dtype in dtypes:
                if (key := write_key(leaf, part, dtype)) not in programs:
                    start = ShapeDtypeStruct((len(part.start),), jnp.int32)
                    inputs = leaf, _source(leaf, part, dtype), start
                    # A tensor from elsewhere is cast before it is brought to the device.
                    staging = math.prod(part.shape) * blueprint.dtype.itemsize
                    function = partial(write, weight, part, blueprint.dtype)
                    programs[key] = Program(
                        *key,
                        function,
                        inputs,
                        staging=staging,
                        rewrites=True,
                        result_sharding=sharding,
                    )
    yield from programs.values()


def _source(leaf: Leaf, part: Part, dtype: DTypeLike) -> Leaf:
    """A tensor of floats comes as it is. One in FP8 comes as a block, from `Scaled.to_block`."""
    if not (dtype == FP8 and isinstance(leaf, Quantized)):
        return ShapeDtypeStruct(part.shape, dtype)
    scales = ShapeDtypeStruct((leaf.scales.shape[0], *part.block[:-1]), jnp.float32)
    return Quantized(ShapeDtypeStruct(part.block, FP8), scales, leaf.group)


def blank(leaf: Leaf, value: Array) -> tuple[Any]:
    """Room for a weight that sleep has dropped."""

    def filled(array: ShapeDtypeStruct) -> Array:
        return jnp.full(array.sharding.shard_shape(array.shape), value, array.dtype)

    return (jax.tree.map(filled, leaf),)


def write(
    weight: Weight, part: Part, dtype: DTypeLike, leaf: Any, tensor: Any, start: Array
) -> tuple[Any]:
    """Every device is given the whole tensor, and keeps its own slice."""
    if isinstance(tensor, Quantized):
        values = _own(tensor.values, leaf.values, weight.shard_axis)
        scales = _own(tensor.scales, leaf.scales, weight.scales_axis)
    else:
        update = _own(part.to_block(tensor.astype(dtype)), leaf, weight.shard_axis)
        if not isinstance(leaf, Quantized):
            return (jax.lax.dynamic_update_slice(leaf, update, tuple(start)),)
        rounded = quantized(MasterWeight(update, leaf.group))
        values = rounded.values
        scales = rounded.scales
    values = jax.lax.dynamic_update_slice(leaf.values, values, tuple(start))
    scales = jax.lax.dynamic_update_slice(leaf.scales, scales, (start[-1], *start[:-1]))
    return (dataclasses.replace(leaf, values=values, scales=scales),)


def _own(whole: Array, held: Any, axis: int | None) -> Array:
    if axis is None:
        return whole
    length = held.shape[axis]
    return jax.lax.dynamic_slice_in_dim(whole, shard_start(length), length, axis)


def _spelled(array: Leaf) -> str:
    """Tells apart arrays that cannot share a program."""
    if isinstance(array, Quantized):
        return f"{_spelled(array.values)}_fp8"
    axes = enumerate(getattr(array.sharding, "spec", ()))
    return "x".join(map(str, array.shape)) + "".join(f"_split{i}" for i, name in axes if name)
