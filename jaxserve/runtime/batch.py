"""Packs a plan into the input of the forward program."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxserve.core.plan import Plan
from jaxserve.ops.attention.sharing import order_rows
from jaxserve.ops.attention.tiles import Tiling, enumerate_ranges
from jaxserve.ops.delta.runs import Runs
from jaxserve.runtime.geometry import REPLAN_EVERY, Geometry, bucket
from jaxserve.runtime.programs.inputs import forward_packing, work_spans


class Batch(NamedTuple):
    size: int  # of the forward program
    packed: np.ndarray
    offsets: np.ndarray  # [chunks]: where each chunk starts on the token axis


@dataclass(slots=True)
class _Arrangement:
    """The order of a step's tokens, and its input as far as that depends on the order alone."""

    batch: Batch
    chunk_of: np.ndarray  # [tokens]
    place_in_chunk: np.ndarray  # [tokens]
    place_in_plan: np.ndarray  # [tokens]
    works: list[tuple[Tiling, np.ndarray]]  # for each window, with a view of its part of `batch`
    age: int = 0


class BatchPacker:
    """Lays the chunks end to end, in the order that suits attention."""

    def __init__(self, geometry: Geometry, share_prefixes: bool) -> None:
        self._geometry = geometry
        self._share_prefixes = share_prefixes
        self._packings = {size: forward_packing(geometry, size) for size in geometry.token_buckets}
        self._tilings = {size: _tilings(geometry, size) for size in geometry.token_buckets}
        # Not -1, which would wrap round to the last page even in "drop" mode.
        self._nowhere = geometry.pages * geometry.page_size
        self._previous: tuple[Plan, _Arrangement] | None = None

    def pack(self, plan: Plan) -> Batch:
        arrangement = self._continue(plan) or self._arrange(plan)
        self._previous = plan, arrangement
        size, template, offsets = arrangement.batch
        packed = template.copy()  # A step in flight may still be reading the last one.
        inputs = self._packings[size].unpack(packed)

        chunks = plan.chunks
        chunk_of = arrangement.chunk_of
        total = len(chunk_of)
        positions = chunks.starts[chunk_of] + arrangement.place_in_chunk
        columns, in_page = np.divmod(positions, self._geometry.page_size)
        pages = plan.page_table[chunk_of, columns]
        indices = pages * self._geometry.page_size + in_page
        indices[positions < chunks.stored[chunk_of]] = self._nowhere
        inputs.tokens[:total] = plan.tokens[arrangement.place_in_plan]
        inputs.columns[:total] = columns
        inputs.cache_indices[:total] = indices
        inputs.positions[:, :total] = positions
        inputs.draws[2, : len(plan.draws)] = positions[inputs.draws[0, : len(plan.draws)]] + 1
        if len(inputs.next_pages):
            following = np.minimum(columns + 1, plan.page_table.shape[1] - 1)
            inputs.next_pages[:total] = plan.page_table[chunk_of, following]
        if plan.frames is not None:
            inputs.frames[0, :total] = plan.frames[pages]
            if len(inputs.next_pages):
                inputs.frames[1] = plan.frames[inputs.next_pages]
        if inputs.runs.size:
            runs = Runs(*inputs.runs[:, : len(offsets)])
            runs.starts[:] = positions[runs.tokens]

        if plan.shifts:
            inputs.positions[:, :total] += _by_chunk(plan, plan.shifts, 0)[chunk_of]
        for chunk, own in plan.positions.items():
            inputs.positions[:, offsets[chunk] : offsets[chunk] + own.shape[1]] = own
        for run in plan.images:
            start = offsets[run.chunk] + run.offset
            inputs.is_image[start : start + run.length] = 1
        return Batch(size, packed, offsets)

    def _continue(self, plan: Plan) -> _Arrangement | None:
        """The last arrangement, moved on, if the same sequences are decoding again."""
        if self._previous is None or plan.admissions:
            return None
        before, arrangement = self._previous
        counts = {len(step.tokens) for step in (before, plan)}
        counts |= {len(step.draws) for step in (before, plan)}
        if len(counts) > 1 or arrangement.age >= REPLAN_EVERY:
            return None
        if before.chunks.slots.tobytes() != plan.chunks.slots.tobytes():
            return None
        if before.drafts.tobytes() != plan.drafts.tobytes():
            return None
        moves = plan.chunks.starts - before.chunks.starts
        steps = np.zeros(arrangement.batch.size, np.int32)
        steps[: len(plan.tokens)] = moves[arrangement.chunk_of]
        for tiling, work in arrangement.works:
            work[:] = tiling.advanced(work, steps)
        arrangement.age += int(moves.max())
        return arrangement

    def _arrange(self, plan: Plan) -> _Arrangement:
        chunks = plan.chunks
        counts = chunks.stops - chunks.starts
        pages = plan.page_table
        if plan.shareable:
            # A number of its own stands for each page that a chunk may not share.
            width = pages.shape[1]
            is_shareable = np.arange(width) < _by_chunk(plan, plan.shareable, width)[:, None]
            pages = np.where(is_shareable, pages, -1 - chunks.slots[:, None])

        certain = counts - plan.drafts
        order = order_rows(certain, pages)
        offsets = np.empty_like(counts)
        offsets[order] = counts[order].cumsum() - counts[order]
        chunk_of = order.repeat(counts[order])
        place_in_chunk = np.arange(len(chunk_of)) - offsets[chunk_of]
        place_in_plan = (counts.cumsum() - counts)[chunk_of] + place_in_chunk

        size = bucket(self._geometry.token_buckets, len(chunk_of))
        template = self._packings[size].zeros()
        inputs = self._packings[size].unpack(template)
        inputs.slots[: len(chunk_of)] = chunks.slots[chunk_of]
        inputs.cache_indices[:] = self._nowhere

        # To attention a draft is one more decoding row, which shares its sequence's pages.
        ranks, nth = enumerate_ranges(1 + plan.drafts[order])
        owners = order[ranks]
        starts = chunks.starts[owners] + nth
        rows = starts, starts + certain[owners], pages[owners]
        works = [(tiling, inputs.work[span]) for tiling, span in self._tilings[size]]
        for tiling, work in works:
            work[:] = tiling.plan(*rows, self._share_prefixes, chunks.slots[owners])
        self._list_draws(plan, offsets + certain - 1, inputs.draws)
        if inputs.runs.size:
            runs = Runs(chunks.slots, offsets, counts, chunks.starts, certain)
            inputs.runs[:, : len(order)] = np.stack(runs)[:, order]
        batch = Batch(size, template, offsets)
        return _Arrangement(batch, chunk_of, place_in_chunk, place_in_plan, works)

    def _list_draws(self, plan: Plan, last_certain: np.ndarray, draws: np.ndarray) -> None:
        """Fills `ForwardInputs.draws`, except its positions. `last_certain` is [chunks]."""
        count = len(plan.draws)
        _, nth = enumerate_ranges(plan.drafts)
        drafts_before = np.concatenate([np.zeros(count - len(nth), int), nth + 1])
        draws[0, :count] = last_certain[plan.draws] + drafts_before
        draws[1] = self._geometry.max_sequences  # past the end
        draws[1, :count] = plan.chunks.slots[plan.draws]
        draws[3:, :count] = drafts_before < plan.drafts[plan.draws]


def _tilings(geometry: Geometry, size: int) -> list[tuple[Tiling, slice]]:
    tilings = [attention.tiling for attention in geometry.attentions(size)]
    return list(zip(tilings, work_spans(geometry, size), strict=True))


def _by_chunk(plan: Plan, exceptions: dict[int, int], usual: int) -> np.ndarray:
    values = np.full(len(plan.page_table), usual, np.int32)
    values[list(exceptions)] = list(exceptions.values())
    return values
