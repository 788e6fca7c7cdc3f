"""Packs a plan into the input of the forward program."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from jaxserve.core.plan import Plan
from jaxserve.ops.attention.sharing import order_rows
from jaxserve.ops.attention.tiles import Tiling
from jaxserve.runtime.geometry import Geometry, bucket
from jaxserve.runtime.programs.inputs import forward_packing, work_spans

# Decoding steps for which attention's tiles are lengthened, before they are cut and balanced anew.
REPLAN_EVERY = 32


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
        indices = plan.page_table[chunk_of, columns] * self._geometry.page_size + in_page
        indices[positions < chunks.stored[chunk_of]] = self._nowhere
        inputs.tokens[:total] = plan.tokens[arrangement.place_in_plan]
        inputs.columns[:total] = columns
        inputs.cache_indices[:total] = indices
        inputs.positions[:, :total] = positions
        inputs.draws[2, : len(plan.draws)] = chunks.stops[plan.draws]

        if plan.shifts:
            inputs.positions[:, :total] += _by_chunk(plan, plan.shifts, 0)[chunk_of]
        for chunk, own in plan.positions.items():
            inputs.positions[:, offsets[chunk] : offsets[chunk] + own.shape[1]] = own
        for run in plan.images:
            start = offsets[run.chunk] + run.offset
            inputs.is_image[start : start + run.length] = 1
        return Batch(size, packed, offsets)

    def _continue(self, plan: Plan) -> _Arrangement | None:
        """The last arrangement, one position on, if the same sequences are decoding again."""
        if self._previous is None or plan.admissions:
            return None
        before, arrangement = self._previous
        counts = {len(step.tokens) for step in (before, plan)}
        counts |= {len(step.draws) for step in (before, plan)}
        if len(counts) > 1 or arrangement.age == REPLAN_EVERY:
            return None
        if before.chunks.slots.tobytes() != plan.chunks.slots.tobytes():
            return None
        for tiling, work in arrangement.works:
            tiling.advance(work)
        arrangement.age += 1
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

        order = order_rows(counts, pages)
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
        rows = chunks.starts[order], chunks.stops[order], pages[order]
        works = [(tiling, inputs.work[span]) for tiling, span in self._tilings[size]]
        for tiling, work in works:
            work[:] = tiling.plan(*rows, self._share_prefixes, chunks.slots[order])
        hidden_rows, slots, _ = inputs.draws
        hidden_rows[: len(plan.draws)] = (offsets + counts - 1)[plan.draws]
        slots[:] = self._geometry.max_sequences  # past the end
        slots[: len(plan.draws)] = chunks.slots[plan.draws]
        batch = Batch(size, template, offsets)
        return _Arrangement(batch, chunk_of, place_in_chunk, place_in_plan, works)


def _tilings(geometry: Geometry, size: int) -> list[tuple[Tiling, slice]]:
    tilings = [attention.tiling for attention in geometry.attentions(size)]
    return list(zip(tilings, work_spans(geometry, size), strict=True))


def _by_chunk(plan: Plan, exceptions: dict[int, int], usual: int) -> np.ndarray:
    values = np.full(len(plan.page_table), usual, np.int32)
    values[list(exceptions)] = list(exceptions.values())
    return values
