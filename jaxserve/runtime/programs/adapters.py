"""The program that puts a LoRA adapter on the device, and how the others choose a row's adapter.

Adapters are numbered from 1. A row whose number is 0 gets the base model.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax

from jaxserve.models.context import Context
from jaxserve.models.weights.adapter_layout import AdapterLayout
from jaxserve.ops.backend import Backend
from jaxserve.ops.collectives import shard_start
from jaxserve.runtime.programs.program import Program
from jaxserve.runtime.programs.state import ints


def adapter_programs(layout: AdapterLayout) -> Iterator[Program]:
    if layout.count:
        inputs = ShapeDtypeStruct((layout.packed_size,), layout.blueprint.dtype), ints()
        function = partial(write_adapter, layout)
        yield Program("write_adapter", 1, function, inputs, updates=("factors",))


def write_adapter(
    layout: AdapterLayout, factors: list[Array], packed: Array, number: Array
) -> tuple[list[Array], None]:
    """Every device is given the whole adapter, and keeps its own slices."""
    written = []
    for factor, held, block in zip(layout.factors, factors, layout.unpack(packed), strict=True):
        if factor.shard_axis is not None:
            length = held.shape[factor.shard_axis]
            block = lax.dynamic_slice_in_dim(block, shard_start(length), length, factor.shard_axis)
        start = (number - 1) * block.shape[factor.column_axis]
        written.append(lax.dynamic_update_slice_in_dim(held, block, start, factor.column_axis))
    return written, None


def adapters_of(layout: AdapterLayout, numbers: Array | None, rows: Array) -> Array | None:
    """The `Context.adapters` of some rows of a table of numbers, [any, 1]."""
    if numbers is None:
        return None
    return jnp.take(numbers, rows, axis=0, mode="clip") == jnp.arange(1, layout.count + 1)


def finishing_context(
    backend: Backend, layout: AdapterLayout, hidden_adapters: Array | None, rows: Array
) -> Context:
    """For the last MLP and the head, on these rows of the `hidden` buffer."""
    return Context(backend, adapters=adapters_of(layout, hidden_adapters, rows))
