"""Several decoding steps in one program, so that the host plans and dispatches once for all.

A burst starts like any step, from the same packed inputs. Then each row's token feeds its next
position, whose slot the scheduler has already leased.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct, lax

from jaxserve.core.constraints import EDITS_PER_ROW
from jaxserve.models.weights import Blueprint
from jaxserve.ops import sampling
from jaxserve.ops.logits import Logits
from jaxserve.runtime import sampler_programs as stages
from jaxserve.runtime.geometry import Geometry
from jaxserve.runtime.layouts import draws_layout, tokens_layout
from jaxserve.runtime.model_programs import Weights, record, resolve, run_trunk
from jaxserve.runtime.programs import Program


def burst_programs(geometry: Geometry, blueprint: Blueprint) -> Iterator[Program]:
    for size in reversed(geometry.burst_buckets):
        edits = ShapeDtypeStruct((size, EDITS_PER_ROW, 3), jnp.int32)
        yield Program(
            "burst",
            size,
            partial(burst, geometry, blueprint, size),
            inputs=(tokens_layout(geometry, size).shape, draws_layout(size).shape, edits),
            reads=("weights", "drawn"),
            updates=("kv", "history"),
        )


def burst(
    geometry: Geometry,
    blueprint: Blueprint,
    size: int,
    weights: Weights,
    drawn: Array,
    caches: list[Array],
    history: Array,
    packed_tokens: Array,
    packed_draws: Array,
    edits: Array,
) -> tuple[list[Array], Array, tuple[Array, Array, Array]]:
    """Gives the next `drawn`, and by draw the tokens [size, steps] and their logprob tables."""
    model, attention = blueprint.bind(weights), geometry.attention(size)
    batch = tokens_layout(geometry, size).read(packed_tokens)
    rows = draws_layout(size).read(packed_draws)
    steps = jnp.arange(geometry.decode_steps)

    # The model takes rows in attention's order and the sampler in the plan's. Padding has
    # position 0, and is sent past the end.
    places = jnp.where(rows.position > 0, rows.hidden_row, size)
    draw_of = jnp.zeros(size, jnp.int32).at[places].set(jnp.arange(size), mode="drop")
    page, offset = jnp.divmod(rows.position[draw_of] - 1 + steps[:, None], geometry.page_size)
    nowhere = geometry.pages * geometry.page_size
    slots = batch.table[jnp.arange(size), page] * geometry.page_size + offset
    slots = jnp.where(batch.slots < nowhere, slots, nowhere)

    def advance(carry: tuple[Any, ...], now: tuple[Array, Array]) -> tuple[Any, Any]:
        (caches, history, latest), (step, slots) = carry, now
        tokens = latest[draw_of]
        history = record(history, slots, tokens)
        moved = SimpleNamespace(
            positions=batch.positions + step,
            slots=slots,
            table=batch.table,
            work=attention.advance(batch.work, step),
        )
        x, caches = run_trunk(geometry, model, model.embed(tokens), moved, caches)
        raw = Logits.of(model.logits(model.finish(x[rows.hidden_row])))
        logits = stages.apply_edits(raw, edits, latest)
        reach = _filter(logits, rows, geometry.on_gpu)
        tokens = stages.draw_tokens(logits, rows, reach, step)
        source = logits if geometry.logprobs_mode == "processed_logprobs" else raw
        table = stages.report_tokens(geometry.logprobs_mode, 0, source, rows, reach, tokens)
        return (caches, history, jnp.maximum(tokens, 0)), (tokens, table)

    start = caches, history, resolve(rows.latest, drawn)
    (caches, history, latest), (tokens, tables) = lax.scan(advance, start, (steps, slots))
    drawn = jnp.pad(latest, (0, len(drawn) - size))
    return caches, history, (drawn, tokens.T, tables.swapaxes(0, 1))


def _filter(logits: Logits, rows: SimpleNamespace, on_gpu: bool) -> Array:
    """As `Draws` filters, but the device picks the stages, which saves compiling variants."""
    unfiltered = jnp.full(rows.top_k.shape, jnp.inf, jnp.float32)
    reach = lax.cond(
        (rows.top_k > 0).any(),
        lambda: sampling.shortlist_reach(logits, rows.temperature, rows.top_k, rows.top_p),
        lambda: unfiltered,
    )
    goal = jnp.where(rows.top_k > 0, 1, rows.top_p)
    return lax.cond(
        (goal < 1).any(),
        # A branch joins the CUDA graph only if it has no loop. Otherwise the host would decide it.
        lambda: sampling.search_reach(logits, reach, rows.temperature, goal, unroll=on_gpu),
        lambda: reach,
    )
