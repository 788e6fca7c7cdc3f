"""The program that turns hidden states into tokens. A row is a (slot, position) pair.

`sample` is `logits` and then `draw`. The two halves are programs too, so that a request's Python
logits processors can run between them.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jaxserve.models.weights.adapter_layout import AdapterLayout
from jaxserve.ops.sampling import pipeline
from jaxserve.ops.sampling.drafts import check
from jaxserve.ops.sampling.logits import Logits
from jaxserve.ops.sampling.pipeline import FLOAT_OPTIONS, Options
from jaxserve.ops.sampling.survivors import Survivors
from jaxserve.runtime.geometry import Geometry
from jaxserve.runtime.programs.adapters import finishing_context
from jaxserve.runtime.programs.drafts import propose
from jaxserve.runtime.programs.program import Program


class _Rows(NamedTuple):
    """The buffers that both halves read."""

    draws: Array
    options: Array
    page_table: Array
    history: Array
    families: Array | None


class _Kept(NamedTuple):
    """The buffers that a draw updates."""

    latest: Array
    candidates: Array
    drafts: Array | None


_READS = ("weights", "factors", "hidden", "hidden_adapters", "banned", "biases", *_Rows._fields)
_ROWS = len(_Rows._fields)

# A row for each draw: its token, the drafts after it, and its logprobs. With
# `return_sampling_mask`, the survivors too.
SampleResult = Array | tuple[Array, Survivors]


def sampler_programs(geometry: Geometry, layout: AdapterLayout) -> Iterator[Program]:
    finishing = partial(Program, reads=_READS, leaves=layout.blueprint.finishing_leaves)
    for rows in reversed(geometry.row_buckets):
        whole = partial(sample, geometry, layout, rows)
        yield finishing("sample", rows, whole, updates=_Kept._fields)
    for rows in geometry.processor_buckets:
        yield finishing("logits", rows, partial(logits, geometry, layout, rows))
        values = ShapeDtypeStruct((rows, geometry.padded_vocab), jnp.float32)
        yield Program(
            "draw",
            rows,
            partial(draw, geometry),
            inputs=(values, values),
            reads=_Rows._fields,
            updates=_Kept._fields,
            staging=2 * values.size * values.dtype.itemsize,
        )


def sample(geometry: Geometry, layout: AdapterLayout, rows: int, *buffers: Any) -> tuple[Any, ...]:
    reads = buffers[: len(_READS)]
    raw, constrained = _logits(geometry, layout, rows, *reads)
    kept = _Kept(*buffers[len(_READS) :])
    return _draw(geometry, _Rows(*reads[-_ROWS:]), kept, raw, constrained)


def logits(
    geometry: Geometry, layout: AdapterLayout, rows: int, *reads: Any
) -> tuple[tuple[Array, Array]]:
    raw, constrained = _logits(geometry, layout, rows, *reads)
    return ((raw.flat, constrained.flat),)


def draw(geometry: Geometry, *arguments: Any) -> tuple[Any, ...]:
    *buffers, raw, processed = arguments
    tables = _Rows(*buffers[:_ROWS])
    return _draw(geometry, tables, _Kept(*buffers[_ROWS:]), Logits.of(raw), Logits.of(processed))


def _logits(
    geometry: Geometry,
    layout: AdapterLayout,
    rows: int,
    weights: list[Array],
    factors: list[Array],
    hidden: Array,
    hidden_adapters: Array | None,
    banned: Array,
    biases: Array,
    *tables: Any,
) -> tuple[Logits, Logits]:
    """The logits of the rows that draw, as the model gave them and as their options leave them."""
    model = layout.bind(weights, factors)
    draws, options, page_table, history, _ = _Rows(*tables)
    hidden_rows, slots, positions = draws[:3, :rows]
    context = finishing_context(geometry.backend, layout, hidden_adapters, hidden_rows)
    x = model.finish(jnp.take(hidden, hidden_rows, axis=0, mode="clip"), context)
    raw = Logits.of(model.logits(x, context))

    def read_biases() -> tuple[Array, Array]:
        tokens, amounts = jnp.split(_rows_of(biases, slots), 2, axis=1)
        return tokens, amounts.view(jnp.float32)

    def read_history() -> Array:
        pages = _rows_of(page_table, slots)
        return jnp.take(history, pages, axis=0, mode="clip").reshape(rows, -1)

    constrained = pipeline.constrain(
        raw,
        _read_options(options, slots),
        positions,
        _rows_of(banned, slots),
        read_biases,
        read_history,
    )
    return raw, constrained


def _draw(
    geometry: Geometry, tables: _Rows, kept: _Kept, raw: Logits, constrained: Logits
) -> tuple[Array, Array, Array | None, SampleResult]:
    latest, candidates, drafts = kept
    _, slots, positions, *expected = tables.draws[:, : len(raw.values)]
    row_options = _read_options(tables.options, slots)
    sampled = pipeline.sample(
        raw,
        constrained,
        row_options,
        positions,
        geometry.logprobs_mode,
        geometry.max_logprobs,
        geometry.lists_survivors,
        geometry.backend.exact,
    )

    columns = [sampled.tokens[:, None], sampled.logprobs]
    going_on = slots
    if drafts is not None and tables.families is not None:
        verdict = check(sampled.tokens, expected[0], slots, positions)
        pages = _rows_of(tables.page_table, slots)
        families = _rows_of(tables.families, slots)[:, 0]
        guesses = propose(geometry, verdict, positions, pages, families, tables.history)
        going_on = jnp.where(verdict.is_last, slots, len(latest))
        entries = jnp.hstack([verdict.accepted[:, None], guesses])
        drafts = drafts.at[going_on].set(entries, mode="drop")
        columns = [verdict.tokens[:, None], guesses, sampled.logprobs]

    # A failed draw is negative. Its request is about to end, and any token will do until then.
    latest = latest.at[going_on].set(jnp.maximum(sampled.tokens, 0), mode="drop")
    beams = jnp.where(row_options.is_beam > 0, slots, len(candidates))
    candidates = candidates.at[beams].set(sampled.candidates, mode="drop")
    table = jnp.hstack(columns)
    result = table if sampled.survivors is None else (table, sampled.survivors)
    return latest, candidates, drafts, result


def _read_options(options: Array, slots: Array) -> Options:
    columns = zip(Options._fields, _rows_of(options, slots).T, strict=True)
    return Options(*(x.view(jnp.float32) if name in FLOAT_OPTIONS else x for name, x in columns))


def _rows_of(table: Array, slots: Array) -> Array:
    """Padding has a slot past the end, and reads zeros."""
    return table.at[slots].get(mode="fill", fill_value=0)
