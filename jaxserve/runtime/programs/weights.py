"""The programs that change a weight in place: one for each distinct shape, not for each tensor."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.typing import DTypeLike

from jaxserve.models.layout import Part
from jaxserve.models.weights.blueprint import Blueprint
from jaxserve.ops.collectives import shard_start
from jaxserve.runtime.programs.program import Key, Program


def source_dtypes(blueprint: Blueprint) -> list[jnp.dtype]:
    """What a tensor on the device may be. Trainers tend to keep their own copy in float32."""
    return list(dict.fromkeys([blueprint.dtype, jnp.dtype(jnp.float32)]))


def blank_key(leaf: ShapeDtypeStruct) -> Key:
    return f"blank_{_spelled(leaf)}", leaf.shape[0]


def write_key(leaf: ShapeDtypeStruct, part: Part, dtype: DTypeLike) -> Key:
    tensor = ShapeDtypeStruct(part.shape, dtype)
    rows = part.repeats * part.shape[0]
    return f"write_{tensor.dtype}_{_spelled(tensor)}_in_{_spelled(leaf)}", rows


def weight_programs(blueprint: Blueprint) -> Iterator[Program]:
    programs: dict[Key, Program] = {}
    for leaf, weight in zip(blueprint.shapes, blueprint.weights, strict=True):
        if (key := blank_key(leaf)) not in programs:
            value = ShapeDtypeStruct((), leaf.dtype)
            programs[key] = Program(
                *key, partial(blank, leaf), (value,), result_sharding=leaf.sharding
            )
        kinds = {(part.shape, part.repeats): part for part in weight.parts + weight.other_parts}
        for part in kinds.values():
            for dtype in source_dtypes(blueprint):
                if (key := write_key(leaf, part, dtype)) not in programs:
                    start = ShapeDtypeStruct((len(part.start),), jnp.int32)
                    inputs = leaf, ShapeDtypeStruct(part.shape, dtype), start
                    # A tensor from elsewhere is cast before it is brought to the device.
                    staging = math.prod(part.shape) * leaf.dtype.itemsize
                    function = partial(write, part, weight.shard_axis)
                    programs[key] = Program(
                        *key, function, inputs, staging=staging, result_sharding=leaf.sharding
                    )
    yield from programs.values()


def blank(leaf: ShapeDtypeStruct, value: Array) -> tuple[Array]:
    """Room for a weight that sleep has dropped."""
    return (jnp.full(leaf.sharding.shard_shape(leaf.shape), value),)


def write(part: Part, axis: int | None, leaf: Array, tensor: Array, start: Array) -> tuple[Array]:
    """Every device is given the whole tensor, and keeps its own slice along `axis`."""
    update = part.to_block(tensor.astype(leaf.dtype))
    if axis is not None:
        length = leaf.shape[axis]
        update = jax.lax.dynamic_slice_in_dim(update, shard_start(length), length, axis)
    return (jax.lax.dynamic_update_slice(leaf, update, tuple(start)),)


def _spelled(array: ShapeDtypeStruct) -> str:
    """Tells apart arrays that cannot share a program."""
    axes = enumerate(getattr(array.sharding, "spec", ()))
    return "x".join(map(str, array.shape)) + "".join(f"_split{i}" for i, name in axes if name)
