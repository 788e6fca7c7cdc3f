"""Packs a plan's chunks into the input of the forward program."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from itertools import chain
from types import SimpleNamespace

import numpy as np

from jaxserve.core.plan import Chunk, Plan
from jaxserve.ops.attention import order_rows
from jaxserve.runtime.geometry import Geometry, bucket
from jaxserve.runtime.layouts import tokens_layout


class Batch:
    """The chunks laid end to end, in the order that suits attention."""

    def __init__(self, geometry: Geometry, plan: Plan, share_prefixes: bool) -> None:
        chunks = plan.chunks
        table = page_table(chunks)
        starts = np.array([chunk.start for chunk in chunks])
        counts = np.array([chunk.stop for chunk in chunks]) - starts
        stored = np.array([chunk.stored for chunk in chunks])

        order = order_rows(counts, table)
        self.chunks = [chunks[index] for index in order.tolist()]
        table, starts, counts, stored = table[order], starts[order], counts[order], stored[order]
        firsts = np.cumsum(counts) - counts
        # For each chunk in the plan's order, where its first token lies on the token axis.
        self.offsets = np.empty_like(firsts)
        self.offsets[order] = firsts

        total = int(counts.sum())
        row = np.repeat(np.arange(len(chunks)), counts)
        position = np.arange(total) + (starts - firsts)[row]
        page, offset = np.divmod(position, geometry.page_size)
        # Not -1, which would wrap round to the last slot even in "drop" mode.
        nowhere = geometry.pages * geometry.page_size

        self.size = bucket(
            geometry.burst_buckets if plan.steps > 1 else geometry.token_buckets, total
        )
        self.packed, batch = tokens_layout(geometry, self.size).new()
        batch.tokens[:total] = list(chain.from_iterable(chunk.tokens for chunk in self.chunks))
        batch.slots[:] = nowhere
        batch.slots[:total] = np.where(
            position >= stored[row], table[row, page] * geometry.page_size + offset, nowhere
        )
        batch.positions[:, :total] = position
        batch.table[: len(table), : table.shape[1]] = table
        attention = geometry.attention(self.size)
        if plan.steps > 1 and plan.lockstep:
            table = lasting_pages(
                [c.sequence.request.beams or c.sequence for c in self.chunks], table
            )
        batch.work[:] = attention.plan(starts, starts + counts, table, share_prefixes)
        if geometry.model.vision:
            for chunk, first in zip(self.chunks, firsts.tolist(), strict=True):
                _place_images(batch, chunk, first)


def page_table(chunks: Sequence[Chunk]) -> np.ndarray:
    """[chunks, pages of the longest], padded with page 0."""
    size = 4 * max(len(chunk.pages) for chunk in chunks)
    rows = b"".join([chunk.pages.tobytes().ljust(size, b"\0") for chunk in chunks])
    return np.frombuffer(rows, np.int32).reshape(len(chunks), -1)


def lasting_pages(searches: Sequence[Hashable], table: np.ndarray) -> np.ndarray:
    """The table, with a number unique to its row in place of each page that a burst may trade.

    So attention shares only the pages that all the beams of a search hold.
    """
    firsts: dict[Hashable, int] = {}
    first = np.array([firsts.setdefault(search, row) for row, search in enumerate(searches)])
    lasting = np.full(len(table), table.shape[1])
    np.minimum.at(lasting, first, (table == table[first]).cumprod(axis=1).sum(axis=1))
    unique = -1 - np.arange(len(table))[:, None]
    return np.where(np.arange(table.shape[1]) < lasting[first, None], table, unique)


def _place_images(batch: SimpleNamespace, chunk: Chunk, first: int) -> None:
    """Flags the chunk's image tokens, and gives it the positions that its prompt's images imply."""
    prompt = chunk.sequence.prompt
    span = slice(first, first + chunk.stop - chunk.start)
    if prompt.shift:
        batch.positions[:, span] += prompt.shift
    if chunk.start >= prompt.length:
        return
    if prompt.positions is not None:
        own = prompt.positions[:, chunk.start : chunk.stop]
        batch.positions[:, first : first + own.shape[1]] = own
    for image in prompt.images:
        start, stop = image.offset - chunk.start, image.offset + image.length - chunk.start
        batch.is_image[span][max(start, 0) : max(stop, 0)] = 1
