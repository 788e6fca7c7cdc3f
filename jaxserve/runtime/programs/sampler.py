"""The stages between logits and a token. Each is a program, so a step runs only those it needs."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jaxserve.core.beams import CANDIDATES
from jaxserve.core.constraints import EDITS_PER_ROW
from jaxserve.ops.sampling import constraints
from jaxserve.ops.sampling import draw as sampling
from jaxserve.ops.sampling.logits import BLOCK, Logits, top_k
from jaxserve.ops.sampling.logprobs import beam_candidates, logprob_table
from jaxserve.runtime.executor import Program
from jaxserve.runtime.geometry import Geometry
from jaxserve.runtime.layouts import draws_layout
from jaxserve.runtime.programs.model import resolve


def sampler_programs(geometry: Geometry) -> Iterator[Program]:
    blocks = geometry.padded_vocab // BLOCK
    for rows in geometry.row_buckets:
        logits = Logits(
            ShapeDtypeStruct((rows, blocks, BLOCK), jnp.float32),  # type: ignore[arg-type]
            ShapeDtypeStruct((rows, blocks), jnp.float32),  # type: ignore[arg-type]
        )
        draws = draws_layout(rows).shape
        reach = goal = ShapeDtypeStruct((rows,), jnp.float32)
        edits = ShapeDtypeStruct((rows, EDITS_PER_ROW, 3), jnp.int32)
        words = ShapeDtypeStruct((rows, geometry.padded_vocab // 32), jnp.uint32)
        table = ShapeDtypeStruct((rows, geometry.table_width), jnp.int32)

        yield Program("edit", rows, edit, (logits, draws, edits), reads=("drawn",))
        yield Program("penalize", rows, penalize, (logits, draws, table), reads=("history",))
        yield Program("mask", rows, mask, (logits, words))
        yield Program("shortlist", rows, shortlist, (logits, draws))
        yield Program("search", rows, search, (logits, draws, reach, goal))
        yield Program("draw", rows, partial(draw, geometry), (logits, draws, reach))
        yield Program("candidates", rows, candidates, (logits, logits))
        for top in {0, geometry.max_logprobs}:
            function = partial(report, geometry.logprobs_mode, top)
            yield Program(f"report_top{top}", rows, function, (logits, draws, reach), ("drawn",))


def edit(drawn: Array, logits: Logits, packed: Array, edits: Array) -> tuple[Logits]:
    latest = resolve(draws_layout(len(edits)).read(packed).latest, drawn)
    return (apply_edits(logits, edits, latest),)


def apply_edits(logits: Logits, edits: Array, latest: Array) -> Logits:
    tokens, conditions, amounts = edits[..., 0], edits[..., 1], edits[..., 2].view(jnp.float32)
    return Logits.of(constraints.edit(logits.flat, tokens, conditions, amounts, latest))


def penalize(history: Array, logits: Logits, packed: Array, table: Array) -> tuple[Logits]:
    return (apply_penalties(logits, draws_layout(len(table)).read(packed), history, table, 0),)


def has_penalties(rows: SimpleNamespace) -> Array:
    return ((rows.repetition != 1) | (rows.presence != 0) | (rows.frequency != 0)).any()


def apply_penalties(
    logits: Logits, rows: SimpleNamespace, history: Array, table: Array, step: Array | int
) -> Logits:
    tokens = jnp.take(history, table, axis=0, mode="clip").reshape(len(table), -1)
    lengths = rows.prompt_length, rows.position + step
    penalties = rows.repetition, rows.presence, rows.frequency
    return Logits.of(constraints.penalize(logits.flat, tokens, *lengths, *penalties))


def mask(logits: Logits, words: Array) -> tuple[Logits]:
    return (Logits.of(constraints.mask(logits.flat, words)),)


def shortlist(logits: Logits, packed: Array) -> tuple[Array]:
    rows = draws_layout(len(logits.peaks)).read(packed)
    values, _ = top_k(logits, sampling.SHORTLIST)
    return (sampling.shortlist_reach(values, rows.temperature, rows.top_k, rows.top_p),)


def search(logits: Logits, packed: Array, reach: Array, goal: Array) -> tuple[Array]:
    rows = draws_layout(len(reach)).read(packed)
    return (sampling.search_reach(logits, reach, rows.temperature, goal),)


def draw(geometry: Geometry, logits: Logits, packed: Array, reach: Array) -> tuple[Array]:
    """The next value of the `drawn` buffer, which the host and the next step both read."""
    tokens = draw_tokens(logits, draws_layout(len(reach)).read(packed), reach, 0)
    return (jnp.pad(tokens, (0, geometry.row_buckets[-1] - len(tokens))),)


def draw_tokens(logits: Logits, rows: SimpleNamespace, reach: Array, step: Array | int) -> Array:
    reach, keys = jnp.minimum(reach, rows.min_p_reach), rows.key.view(jnp.uint32)
    return sampling.draw(
        logits, reach, rows.temperature, rows.greedy > 0, keys, rows.position + step
    )


def report(
    mode: str, top: int, drawn: Array, logits: Logits, packed: Array, reach: Array
) -> tuple[Array]:
    rows = draws_layout(len(reach)).read(packed)
    return (report_tokens(mode, top, logits, rows, reach, drawn[: len(reach)]),)


def report_tokens(
    mode: str, top: int, logits: Logits, rows: SimpleNamespace, reach: Array, tokens: Array
) -> Array:
    filters = jnp.minimum(reach, rows.min_p_reach) if mode == "processed_logprobs" else None
    temperature = None if mode == "raw_logprobs" else rows.temperature
    return logprob_table(logits, tokens, top, filters, temperature)


def candidates(raw: Logits, constrained: Logits) -> tuple[Array]:
    return (beam_candidates(raw, *top_k(constrained, CANDIDATES)),)
