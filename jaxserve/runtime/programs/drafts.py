"""The device's part in speculation, which lets the host plan a step ahead as usual.

`sample` leaves each slot its next drafts, and how many of the last were accepted. The host plans as
if none was, and `forward` moves the sequence on by that many positions.
"""

from __future__ import annotations

from collections.abc import Iterator

import jax.numpy as jnp
from jax import Array

from jaxserve.ops.delta.runs import Runs
from jaxserve.ops.sampling import drafts as guessing
from jaxserve.ops.sampling.drafts import LOOKBACK, NO_DRAFT, Verdict
from jaxserve.runtime.geometry import Geometry
from jaxserve.runtime.programs.inputs import ForwardInputs, work_spans
from jaxserve.runtime.programs.program import Program
from jaxserve.runtime.programs.state import ints


def draft_programs(geometry: Geometry) -> Iterator[Program]:
    if geometry.speculation:
        yield Program("cut_drafts", 1, cut, (ints(geometry.row_buckets[-1]),), updates=("draws",))


def cut(draws: Array, is_cut: Array) -> tuple[Array, None]:
    """Makes these draws the last of their sequences in this step, whatever they give."""
    return draws.at[3].set(jnp.where(is_cut > 0, NO_DRAFT, draws[3])), None


def catch_up(geometry: Geometry, batch: ForwardInputs, drafts: Array) -> ForwardInputs:
    """The inputs that the host would have sent, had it seen the step before.

    The latest token of a sequence is left unseen, as it is without speculation.
    """
    size = len(batch.tokens)
    kept = jnp.take(drafts, batch.slots, axis=0, mode="clip")
    steps = jnp.where(batch.tokens < 0, kept[:, 0], 0)
    nth = jnp.maximum(-1 - batch.tokens, 0)
    tokens = jnp.where(nth > 0, kept[jnp.arange(size), nth], batch.tokens)

    pages, offsets = jnp.divmod(batch.cache_indices, geometry.page_size)
    turns_page, offsets = jnp.divmod(offsets + steps, geometry.page_size)
    pages = jnp.where(turns_page > 0, batch.next_pages, pages)
    if geometry.frames:
        own, following = batch.frames
        batch = batch._replace(frames=jnp.where(turns_page > 0, following, own)[None])

    work = batch.work
    for attention, span in zip(geometry.attentions(size), work_spans(geometry, size), strict=True):
        work = work.at[span].set(attention.tiling.advanced(work[span], steps))

    runs = Runs(*batch.runs)
    runs = runs._replace(starts=runs.starts + jnp.where(runs.counts > 0, steps[runs.tokens], 0))

    hidden_rows, slots, positions, has_draft = batch.draws
    positions += steps[hidden_rows]
    expected = jnp.where(has_draft > 0, jnp.take(tokens, hidden_rows + 1, mode="clip"), NO_DRAFT)
    return batch._replace(
        tokens=tokens,
        columns=batch.columns + turns_page,
        cache_indices=pages * geometry.page_size + offsets,
        positions=batch.positions + steps,
        work=work,
        runs=jnp.stack(runs),
        draws=jnp.stack([hidden_rows, slots, positions, expected]),
    )


def propose(
    geometry: Geometry,
    verdict: Verdict,
    positions: Array,  # [rows]: of the tokens just drawn
    pages: Array,  # [rows, table_width]
    families: Array,  # [rows]
    history: Array,
) -> Array:
    """[rows, drafts]: a guess at the tokens after each row's."""
    speculation = geometry.speculation
    assert speculation
    width = min(LOOKBACK, geometry.max_model_len)
    earlier = positions[:, None] + jnp.arange(-width, 0)
    columns, offsets = jnp.divmod(jnp.maximum(earlier, 0), geometry.page_size)
    known = history[jnp.take_along_axis(pages, columns, axis=1, mode="clip"), offsets]
    texts = jnp.hstack([jnp.where(earlier < 0, -1, known)[:, 1:], verdict.tokens[:, None]])
    matches = speculation.shortest_match, speculation.longest_match
    return guessing.propose(texts, families, verdict.is_last, speculation.drafts, *matches)
