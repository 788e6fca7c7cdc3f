"""The program that turns hidden states into tokens. A row is a (slot, position) pair.

`sample` is `logits` and then `draw`. The two halves are programs too, so that a request's Python
logits processors can run between them.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jaxserve.models.context import Context
from jaxserve.models.weights.adapter_layout import AdapterLayout
from jaxserve.ops.sampling import pipeline
from jaxserve.ops.sampling.logits import Logits
from jaxserve.ops.sampling.pipeline import FLOAT_OPTIONS, Options
from jaxserve.ops.sampling.survivors import Survivors
from jaxserve.runtime.geometry import Geometry
from jaxserve.runtime.programs.adapters import finishing_context
from jaxserve.runtime.programs.program import Program

_LOGITS_READS = (
    "draws",
    "options",
    "weights",
    "factors",
    "hidden",
    "hidden_adapters",
    "banned",
    "biases",
    "page_table",
    "history",
)
_DRAW_UPDATES = ("latest", "candidates")

# [rows, 1 + width]: each token, then its logprobs. With `return_sampling_mask`, the survivors too.
SampleResult = Array | tuple[Array, Survivors]


def sampler_programs(geometry: Geometry, layout: AdapterLayout) -> Iterator[Program]:
    for rows in reversed(geometry.row_buckets):
        whole = partial(sample, geometry, layout, rows)
        yield Program("sample", rows, whole, reads=_LOGITS_READS, updates=_DRAW_UPDATES)
    for rows in geometry.processor_buckets:
        yield Program("logits", rows, partial(logits, layout, rows), reads=_LOGITS_READS)
        values = ShapeDtypeStruct((rows, geometry.padded_vocab), jnp.float32)
        yield Program(
            "draw",
            rows,
            partial(draw, geometry),
            inputs=(values, values),
            reads=("draws", "options"),
            updates=_DRAW_UPDATES,
        )


def sample(
    geometry: Geometry, layout: AdapterLayout, rows: int, *buffers: Array
) -> tuple[Array, Array, SampleResult]:
    *reads, latest, candidates = buffers
    raw, constrained = _logits(layout, rows, *reads)  # type: ignore[arg-type]
    return _draw(geometry, reads[0], reads[1], latest, candidates, raw, constrained)


def logits(layout: AdapterLayout, rows: int, *reads: Array) -> tuple[tuple[Array, Array]]:
    raw, constrained = _logits(layout, rows, *reads)  # type: ignore[arg-type]
    return ((raw.flat, constrained.flat),)


def draw(
    geometry: Geometry,
    draws: Array,
    options: Array,
    latest: Array,
    candidates: Array,
    raw: Array,
    processed: Array,
) -> tuple[Array, Array, SampleResult]:
    return _draw(geometry, draws, options, latest, candidates, Logits.of(raw), Logits.of(processed))


def _logits(
    layout: AdapterLayout,
    rows: int,
    draws: Array,
    options: Array,
    weights: list[Array],
    factors: list[Array],
    hidden: Array,
    hidden_adapters: Array | None,
    banned: Array,
    biases: Array,
    page_table: Array,
    history: Array,
) -> tuple[Logits, Logits]:
    """The logits of the rows that draw, as the model gave them and as their options leave them."""
    model = layout.bind(weights, factors)
    hidden_rows, slots, positions = draws[:, :rows]
    context = finishing_context(layout, hidden_adapters, hidden_rows)
    x = model.finish(jnp.take(hidden, hidden_rows, axis=0, mode="clip"), context)
    raw = Logits.of(model.logits(x, Context()))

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
    geometry: Geometry,
    draws: Array,
    options: Array,
    latest: Array,
    candidates: Array,
    raw: Logits,
    constrained: Logits,
) -> tuple[Array, Array, SampleResult]:
    _, slots, positions = draws[:, : len(raw.values)]
    row_options = _read_options(options, slots)
    sampled = pipeline.sample(
        raw,
        constrained,
        row_options,
        positions,
        geometry.logprobs_mode,
        geometry.max_logprobs,
        geometry.lists_survivors,
    )

    # A failed draw is negative. Its request is about to end, and any token will do until then.
    latest = latest.at[slots].set(jnp.maximum(sampled.tokens, 0), mode="drop")
    beams = jnp.where(row_options.is_beam > 0, slots, len(candidates))
    candidates = candidates.at[beams].set(sampled.candidates, mode="drop")
    table = jnp.hstack([sampled.tokens[:, None], sampled.logprobs])
    return latest, candidates, table if sampled.survivors is None else (table, sampled.survivors)


def _read_options(options: Array, slots: Array) -> Options:
    columns = zip(Options._fields, _rows_of(options, slots).T, strict=True)
    return Options(*(x.view(jnp.float32) if name in FLOAT_OPTIONS else x for name, x in columns))


def _rows_of(table: Array, slots: Array) -> Array:
    """Padding has a slot past the end, and reads zeros."""
    return table.at[slots].get(mode="fill", fill_value=0)
