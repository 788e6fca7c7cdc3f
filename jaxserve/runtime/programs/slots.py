"""The programs that write slots and copy pages and recurrent states."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import jax
from jax import Array, lax

from jaxserve.models.context import Cache
from jaxserve.ops.attention import kv
from jaxserve.runtime.geometry import Geometry
from jaxserve.runtime.programs.program import Program
from jaxserve.runtime.programs.state import State, ints

# Each of these programs writes whole rows of the tables that it names.
_WRITERS = {
    "write_options": ("options", "page_table", "slot_adapters", "families"),
    "write_banned": ("banned",),
    "write_biases": ("biases",),
}


def slot_programs(geometry: Geometry, state: State) -> Iterator[Program]:
    for name, named in _WRITERS.items():
        tables = tuple(table for table in named if getattr(state, table) is not None)
        width = 1 + sum(getattr(state, table).shape[1] for table in tables)
        for size in geometry.write_buckets:
            yield Program(name, size, write_rows, (ints(size, width),), updates=tables)
    for size in geometry.copy_buckets:
        pairs = ints(4 if geometry.frames else 2, size)
        yield Program("copy", size, partial(copy, geometry), (pairs,), updates=("kv", "history"))
    for size in geometry.state_copy_buckets if state.states else ():
        yield Program("copy_states", size, copy_states, (ints(2, size),), updates=("states",))


def write_rows(*arguments: Array) -> tuple[Array | None, ...]:
    """Takes tables, and then `rows`. Each of those is a slot, and its row of each table in turn."""
    *tables, rows = arguments
    slots = rows[:, 0]
    start = 1
    written = []
    for table in tables:
        stop = start + table.shape[1]
        written.append(table.at[slots].set(rows[:, start:stop], mode="drop"))
        start = stop
    return *written, None


def copy(
    geometry: Geometry, caches: list[Cache], history: Array, pairs: Array
) -> tuple[list[Cache], Array, None]:
    """Copies pages, for `pairs` [2, copies] of source and target. Padding has a target too high.

    Two more rows are the same for frames.
    """
    sources, targets = pairs[:2]
    history = history.at[targets].set(history[sources], mode="drop")
    copied = []
    for cache, framed in zip(caches, geometry.in_frames, strict=True):
        cache, pairs = _copy_in_turn(cache, pairs, framed)
        copied.append(cache)
    return copied, history, None


def copy_states(states: list[Cache], pairs: Array) -> tuple[list[Cache], None]:
    """Like `copy`, for rows of recurrent state."""
    copied = []
    for layer in states:
        layer, pairs = _copy_in_turn(layer, pairs, framed=False)
        copied.append(layer)
    return copied, None


def _copy_in_turn(layer: Cache, pairs: Array, framed: bool) -> tuple[Cache, Array]:
    """The next layer must wait for the returned `pairs`, or XLA would gather all layers at once."""
    sources, targets = pairs[2:] if framed else pairs[:2]
    layer = tuple(_copy_layer(buffer, sources, targets) for buffer in layer)
    return lax.optimization_barrier((layer, pairs))


_copy_layer = jax.jit(kv.copy)  # traced once for all layers
