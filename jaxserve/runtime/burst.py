"""Several decoding steps in one program, so that the host plans and dispatches once for all.

A burst starts like any step, from the same packed inputs. Then each row's token feeds its next
position, whose slot the scheduler has already leased. Beams also trade histories at every step,
and report what they did for the host to retrace.

The sampler's stages are those of a single step. Here the device picks which to run, by `lax.cond`,
which saves compiling a program for each combination.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax

from jaxserve.core.constraints import EDITS_PER_ROW
from jaxserve.models.context import Cache
from jaxserve.models.weights.blueprint import Blueprint
from jaxserve.ops.sampling import draw as sampling
from jaxserve.ops.sampling.beams import rank
from jaxserve.ops.sampling.logits import Logits, top_k
from jaxserve.ops.sampling.logprobs import beam_candidates
from jaxserve.outputs import table_width
from jaxserve.runtime.executor import Program
from jaxserve.runtime.geometry import Geometry
from jaxserve.runtime.layouts import (
    BEAM_DEPTH,
    BURST_TOP,
    beams_layout,
    draws_layout,
    tokens_layout,
)
from jaxserve.runtime.programs import sampler as stages
from jaxserve.runtime.programs.model import Weights, copy, paged_context, record, resolve

Best = tuple[Array, Array]  # the greatest logits [size, SHORTLIST], and their tokens


class State(NamedTuple):
    """What one step hands to the next. The model has rows in attention's order, not by draw."""

    caches: list[Cache]
    history: Array
    table: Array  # in attention's order
    latest: Array  # by draw: the token to feed
    logprobs: Array  # by draw: a beam's total


def burst_programs(geometry: Geometry, blueprint: Blueprint) -> Iterator[Program]:
    for size in reversed(geometry.burst_buckets):
        layouts = tokens_layout(geometry, size), draws_layout(size), beams_layout(size)
        edits = ShapeDtypeStruct((size, EDITS_PER_ROW, 3), jnp.int32)
        yield Program(
            "burst",
            size,
            partial(burst, geometry, blueprint, size),
            inputs=(*(layout.shape for layout in layouts), edits),
            reads=("weights", "drawn"),
            updates=("kv", "history"),
        )


def burst(
    geometry: Geometry,
    blueprint: Blueprint,
    size: int,
    weights: Weights,
    drawn: Array,
    caches: list[Cache],
    history: Array,
    packed_tokens: Array,
    packed_draws: Array,
    packed_beams: Array,
    edits: Array,
) -> tuple[list[Cache], Array, tuple[Array, ...]]:
    """Gives the next `drawn`, and [size, steps] of tokens, logprob tables and beams' rankings."""
    model, attention = blueprint.bind(weights), geometry.attention(size)
    batch = tokens_layout(geometry, size).read(packed_tokens)
    rows, beams = draws_layout(size).read(packed_draws), beams_layout(size).read(packed_beams)
    steps, each = jnp.arange(geometry.decode_steps), jnp.arange(size)

    # Padding has position 0, and is sent past the end.
    places = jnp.where(rows.position > 0, rows.hidden_row, size)
    draw_of = jnp.zeros(size, jnp.int32).at[places].set(each, mode="drop")
    positions = rows.position[draw_of] - 1 + steps[:, None]
    page, offset = jnp.divmod(positions, geometry.page_size)
    nowhere = geometry.pages * geometry.page_size
    is_live = batch.slots < nowhere
    slots = jnp.where(is_live, batch.table[each, page] * geometry.page_size + offset, nowhere)

    def constrain(raw: Logits, state: State, step: Array) -> Logits:
        # Both branches edit, since one that passed its logits on unchanged would copy them.
        def edited() -> Logits:
            return stages.apply_edits(raw, edits, state.latest)

        def penalized() -> Logits:
            table = state.table[rows.hidden_row]
            return stages.apply_penalties(edited(), rows, state.history, table, step)

        return lax.cond(stages.has_penalties(rows), penalized, edited)

    def move_beams(state: State, raw: Logits, best: Best, step: Array) -> tuple[State, Array]:
        pairs = beam_candidates(raw, *best)[:, :BEAM_DEPTH]
        totals = state.logprobs[:, None] + pairs[..., 0].view(jnp.float32)
        leaders, survivors = rank(totals, pairs[..., 1], beams.first, beams.stops)
        ranking = [
            jnp.stack([parents - beams.first, tokens, logprobs.view(jnp.int32)], axis=-1)
            for parents, tokens, logprobs in (leaders, survivors)
        ]
        latest = jnp.where(beams.is_beam > 0, survivors.tokens, state.latest)
        state = state._replace(latest=latest, logprobs=survivors.logprobs)
        parents = jnp.where(is_live, rows.hidden_row[survivors.parents[draw_of]], each)
        return _inherit(geometry, state, parents, positions[step] + 1), jnp.stack(ranking, axis=1)

    def advance(state: State, now: tuple[Array, Array]) -> tuple[State, tuple[Array, ...]]:
        (step, slots), tokens = now, state.latest[draw_of]
        history = record(state.history, slots, tokens)
        moved = SimpleNamespace(
            positions=batch.positions + step,
            slots=slots,
            table=state.table,
            work=attention.advance(batch.work, step),
        )
        context = paged_context(geometry, model, moved)
        x, caches = model.trunk(model.embed(tokens, context), state.caches, context)
        raw = Logits.of(model.logits(model.finish(x[rows.hidden_row], context), context))
        state = state._replace(caches=caches, history=history)
        logits = constrain(raw, state, step)
        best = _shortlist(logits, rows.top_k.any() | beams.is_beam.any())
        reach = _filter(logits, best, rows, geometry.on_gpu)
        tokens = stages.draw_tokens(logits, rows, reach, step)
        source = logits if geometry.logprobs_mode == "processed_logprobs" else raw
        table = _report(geometry, source, rows, reach, tokens)
        state, ranking = lax.cond(
            beams.is_beam.any(),
            lambda state: move_beams(state, raw, best, step),
            lambda state: (state, jnp.zeros((size, 2, 3), jnp.int32)),
            state._replace(latest=jnp.maximum(tokens, 0)),
        )
        return state, (tokens, table, ranking)

    start = State(caches, history, batch.table, resolve(rows.latest, drawn), beams.logprob)
    end, by_step = lax.scan(advance, start, (steps, slots))
    drawn = jnp.pad(end.latest, (0, len(drawn) - size))
    return end.caches, end.history, (drawn, *(part.swapaxes(0, 1) for part in by_step))


def _inherit(geometry: Geometry, state: State, parents: Array, lengths: Array) -> State:
    """Gives each row its parent's full pages, and a copy of the open one in a page of its own."""
    each, (full, offset) = jnp.arange(len(parents)), jnp.divmod(lengths, geometry.page_size)
    is_full = jnp.arange(geometry.table_width) < full[:, None]
    own, must_copy = state.table[each, full], (parents != each) & (offset > 0)
    pairs = jnp.where(must_copy, own[parents], 0), jnp.where(must_copy, own, geometry.pages)
    caches, history, _ = copy(state.caches, state.history, jnp.stack(pairs))
    table = jnp.where(is_full, state.table[parents], state.table)
    return state._replace(caches=caches, history=history, table=table)


def _shortlist(logits: Logits, is_needed: Array) -> Best:
    """Top-k and beams share this, since its sorts are slow to compile."""
    shape = len(logits.peaks), sampling.SHORTLIST
    blank = jnp.zeros(shape, jnp.float32), jnp.zeros(shape, jnp.int32)
    return lax.cond(is_needed, lambda: top_k(logits, sampling.SHORTLIST), lambda: blank)


def _filter(logits: Logits, best: Best, rows: SimpleNamespace, on_gpu: bool) -> Array:
    reach = sampling.shortlist_reach(best[0], rows.temperature, rows.top_k, rows.top_p)
    goal = jnp.where(rows.top_k > 0, 1, rows.top_p)
    return lax.cond(
        (goal < 1).any(),
        # A branch joins the CUDA graph only if it has no loop. Otherwise the host would decide it.
        lambda: sampling.search_reach(logits, reach, rows.temperature, goal, unroll=on_gpu),
        lambda: reach,
    )


def _report(
    geometry: Geometry, logits: Logits, rows: SimpleNamespace, reach: Array, tokens: Array
) -> Array:
    most = min(geometry.max_logprobs, BURST_TOP)
    blank = jnp.zeros((len(tokens), table_width(most)), jnp.int32)

    def table(top: int) -> Array:
        own = stages.report_tokens(geometry.logprobs_mode, top, logits, rows, reach, tokens)
        return lax.dynamic_update_slice(blank, own, (0, 0))

    return lax.switch(rows.detail.max(), [lambda: blank, partial(table, 0), partial(table, most)])
