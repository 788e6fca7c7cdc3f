"""The inputs of the programs. Each is one flat int32 buffer, so that it takes one transfer."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Mapping
from types import SimpleNamespace

import jax
import numpy as np

from jaxserve.runtime.geometry import Geometry

BEAM_DEPTH = 32  # next tokens of each beam that a burst ranks
BURST_TOP = 20  # alternatives whose logprobs a burst can report
_ALIGNMENT = 64  # XLA may hand a kernel a field where it lies, and kernels want 256 bytes


class Layout:
    """Names the parts of a buffer, alike for the host that fills it and the device that reads."""

    def __init__(self, shapes: Mapping[str, tuple[int, ...]], floats: Collection[str] = ()) -> None:
        self._fields, size = [], 0
        for name, shape in shapes.items():
            self._fields.append((name, slice(size, size + math.prod(shape)), shape, name in floats))
            size += math.prod(shape)
            size += -size % _ALIGNMENT
        self.shape = jax.ShapeDtypeStruct((size,), np.int32)

    def new(self) -> tuple[np.ndarray, SimpleNamespace]:
        """Zeros, and views to fill. Always fresh: a step in flight may be reading the last one."""
        buffer = np.zeros(self.shape.shape, np.int32)
        return buffer, self.read(buffer)

    def read(self, buffer: np.ndarray | jax.Array) -> SimpleNamespace:
        return SimpleNamespace(
            **{
                name: (buffer[span].view(np.float32) if is_float else buffer[span]).reshape(shape)
                for name, span, shape, is_float in self._fields
            }
        )


def tokens_layout(geometry: Geometry, tokens: int) -> Layout:
    attention = geometry.attention(tokens)
    return Layout(
        {
            "tokens": (tokens,),  # -1 - row for a token that the previous step drew
            "slots": (tokens,),  # page * page_size + offset; past the end means "do not write"
            "positions": (geometry.model.position_axes, tokens),
            "is_image": (tokens if geometry.model.vision else 0,),
            "table": (attention.rows, geometry.table_width),
            "work": (attention.work_size,),
        }
    )


@functools.cache
def draws_layout(rows: int) -> Layout:
    """`detail` is 0 for no logprobs, 1 for the drawn token's, and 2 for its alternatives' too."""
    floats = ("temperature", "top_p", "min_p_reach", "repetition", "presence", "frequency")
    integers = ("hidden_row", "latest", "position", "prompt_length", "greedy", "top_k", "detail")
    return Layout(dict.fromkeys(integers + floats, (rows,)) | {"key": (rows, 2)}, floats)


@functools.cache
def beams_layout(rows: int) -> Layout:
    """For a burst. A row that is no beam is the `first` of a search of its own."""
    shapes = dict.fromkeys(("is_beam", "first", "logprob"), (rows,))
    return Layout({**shapes, "stops": (rows, BEAM_DEPTH)}, ("logprob",))
