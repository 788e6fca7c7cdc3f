"""The inputs of the programs. Each is one flat int32 buffer, so that it takes one transfer."""

from __future__ import annotations

import math
from typing import Any, Generic, NamedTuple, TypeVar

import jax
import numpy as np

from jaxserve.ops.delta.runs import Runs
from jaxserve.runtime.geometry import Geometry

Fields = TypeVar("Fields", bound=tuple[Any, ...])
_ALIGNMENT = 64  # XLA may hand a kernel a field where it lies, and kernels want 256 bytes.


class Packing(Generic[Fields]):
    """Names the parts of a buffer, alike for the host that fills it and the device that reads."""

    def __init__(self, shapes: Fields) -> None:
        """Takes a named tuple that holds the shape of each field."""
        self._type = type(shapes)
        self._fields = []
        size = 0
        for shape in shapes:
            self._fields.append((slice(size, size + math.prod(shape)), shape))
            size += math.prod(shape)
            size += -size % _ALIGNMENT
        self.shape = jax.ShapeDtypeStruct((size,), np.int32)

    def zeros(self) -> np.ndarray:
        return np.zeros(self.shape.shape, np.int32)

    def unpack(self, buffer: np.ndarray | jax.Array) -> Fields:
        """On the host, the fields are views to fill."""
        return self._type(*[buffer[span].reshape(shape) for span, shape in self._fields])


class ForwardInputs(NamedTuple):
    tokens: Any  # [tokens]; -1 for the slot's latest, which the host has not seen; -2... its drafts
    slots: Any  # [tokens]
    columns: Any  # [tokens]: the entry of the slot's page table that the token falls in
    cache_indices: Any  # [tokens]: page * page_size + offset; past the end means "do not write"
    next_pages: Any  # [tokens]: the page after each token's, or empty without speculation
    frames: Any  # [1 or 2, tokens]: of each token's page, and of its next; or empty with no frames
    positions: Any  # [axes, tokens], for the rotary embedding
    is_image: Any  # [tokens], or empty for a text model
    work: Any  # attention's tiles, in the parts that `work_spans` gives
    runs: Any  # [fields of `Runs`, chunks], or empty with no recurrent layer
    draws: Any  # as in `State`, except that a fourth row says only whether a draft follows


def forward_packing(geometry: Geometry, tokens: int) -> Packing[ForwardInputs]:
    runs = min(tokens, geometry.max_sequences) if geometry.model.is_recurrent else 0
    shapes = ForwardInputs(
        tokens=(tokens,),
        slots=(tokens,),
        columns=(tokens,),
        cache_indices=(tokens,),
        next_pages=(tokens if geometry.speculation else 0,),
        frames=(1 + bool(geometry.speculation), tokens if geometry.frames else 0),
        positions=(geometry.model.position_axes, tokens),
        is_image=(tokens if geometry.model.vision else 0,),
        work=(work_spans(geometry, tokens)[-1].stop,),
        runs=(len(Runs._fields), runs),
        draws=draws_shape(geometry),
    )
    return Packing(shapes)


def draws_shape(geometry: Geometry) -> tuple[int, int]:
    return 4 if geometry.speculation else 3, geometry.row_buckets[-1]


def work_spans(geometry: Geometry, tokens: int) -> list[slice]:
    """Where the work of each of `geometry.attentions` lies in `ForwardInputs.work`."""
    spans = []
    start = 0
    for attention in geometry.attentions(tokens):
        spans.append(slice(start, start + attention.work_size))
        start += attention.work_size + -attention.work_size % _ALIGNMENT
    return spans


class RankInputs(NamedTuple):
    """One row a beam. A row of padding is a search of its own, in a slot past the end."""

    slots: Any  # [beams]
    first: Any  # [beams]: the first row of the same search
    logprobs: Any  # [beams]: the float32 bits of each beam's total
    stop_ids: Any  # [beams, stop ids], padded with -1


def rank_packing(beams: int, stop_ids: int) -> Packing[RankInputs]:
    return Packing(RankInputs((beams,), (beams,), (beams,), (beams, stop_ids)))
