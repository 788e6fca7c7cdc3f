"""Runs the vision tower, keeps what it gave, and hands each step the rows that it needs.

The scheduler knows nothing of this. A step that reaches a tile finds it here or has it encoded,
so chunking, preemption and the prefix cache need no cases for images.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jaxserve.core.plan import Chunk
from jaxserve.core.prompt import ImageSpan
from jaxserve.models.towers.patches import Patches, blank_patches, patchify
from jaxserve.models.weights.blueprint import Blueprint
from jaxserve.ops.attention.vision import MAX_SCORES
from jaxserve.runtime.executor import Program, Programs
from jaxserve.runtime.geometry import Geometry, bucket
from jaxserve.vision.config import ImageConfig


class TileCache:
    """Says which rows of the `tiles` buffer hold which tile. The least recently used go first."""

    def __init__(self, geometry: Geometry, programs: Programs) -> None:
        self.geometry, self.programs = geometry, programs
        self.clear()

    def clear(self) -> None:
        """For when the buffer is lost, or the tower's weights change."""
        self._rows: OrderedDict[bytes, np.ndarray] = OrderedDict()
        self._free = np.arange(self.geometry.tile_rows, dtype=np.int32)

    def place(self, chunks: list[Chunk], offsets: np.ndarray) -> None:
        """Writes the chunks' image tokens to `hidden`; `offsets` says where each chunk starts."""
        sources = np.full(self.geometry.max_tokens, -1, np.int32)
        awaited: set[bytes] = set()  # the tiles that `sources` points into
        for span, part, target in _overlaps(chunks, offsets):
            if span.key not in self._rows:
                while len(self._free) < span.length:
                    key, rows = self._rows.popitem(last=False)
                    self._free = np.concatenate([self._free, rows])
                    if key in awaited:  # The step touches more than the buffer holds.
                        self.programs.run("place", len(sources), sources)
                        sources, awaited = np.full_like(sources, -1), set()
                self._encode(span)
            self._rows.move_to_end(span.key)
            awaited.add(span.key)
            sources[target] = self._rows[span.key][part]
        if awaited:
            self.programs.run("place", len(sources), sources)

    def _encode(self, span: ImageSpan) -> None:
        geometry = self.geometry
        assert geometry.images
        size = bucket(geometry.tile_buckets, span.length)
        patches, order = patchify(span.payload, geometry.images.tower, size)
        rows, self._free = self._free[: span.length].copy(), self._free[span.length :]
        targets = np.full(size, geometry.tile_rows, np.int32)  # past the end: not written
        targets[: span.length] = rows[order]
        self.programs.run("tower", size, patches, targets)
        self._rows[span.key] = rows


def _overlaps(chunks: list[Chunk], offsets: np.ndarray) -> Iterator[tuple[ImageSpan, slice, slice]]:
    """Each tile that a chunk reaches, which of its tokens, and where those lie in the step."""
    for chunk, offset in zip(chunks, offsets.tolist(), strict=True):
        prompt, shift = chunk.sequence.prompt, offset - chunk.start
        for span in prompt.images if chunk.start < prompt.length else ():
            start, stop = max(span.offset, chunk.start), min(span.offset + span.length, chunk.stop)
            if start < stop:
                part = slice(start - span.offset, stop - span.offset)
                yield span, part, slice(start + shift, stop + shift)


def vision_buffers(geometry: Geometry) -> dict[str, Any]:
    shape = (geometry.tile_rows, geometry.model.hidden_size)
    return {"tiles": ShapeDtypeStruct(shape, geometry.dtype)} if geometry.tile_buckets else {}


def vision_programs(geometry: Geometry, blueprint: Blueprint) -> Iterator[Program]:
    if not (images := geometry.images) or not geometry.tile_buckets:
        return
    for size in reversed(geometry.tile_buckets):
        blank = (blank_patches(images.tower, size), np.zeros(size, np.int32))
        inputs = jax.tree.map(lambda x: ShapeDtypeStruct(x.shape, x.dtype), blank)
        function = partial(tower, blueprint, images)
        yield Program("tower", size, function, inputs, reads=("weights",), updates=("tiles",))
    sources = ShapeDtypeStruct((geometry.max_tokens,), jnp.int32)
    yield Program("place", geometry.max_tokens, place, (sources,), ("tiles",), ("hidden",))


def tower(
    blueprint: Blueprint,
    images: ImageConfig,
    weights: list[Array],
    tiles: Array,
    patches: Patches,
    targets: Array,
) -> tuple[Array, None]:
    """Encodes one tile into the rows `targets` [tokens] of `tiles`."""
    vision = blueprint.bind(weights).vision
    assert vision is not None
    return tiles.at[targets].set(vision(patches, images.gain, images.offset), mode="drop"), None


def place(tiles: Array, hidden: Array, sources: Array) -> tuple[Array, None]:
    """Row t of `hidden` becomes row `sources[t]` of `tiles`, unless that is negative."""
    rows = jnp.take(tiles, sources, axis=0, mode="clip")
    return jnp.where(sources[:, None] >= 0, rows, hidden), None


def estimate_tower_workspace(geometry: Geometry) -> int:
    """A first guess, which the memory plan checks against the compiled programs."""
    if not geometry.images or not geometry.tile_buckets:
        return 0
    config, size = geometry.images.tower, geometry.dtype.itemsize
    mlp = (3 * config.intermediate_size + 4 * config.hidden_size) * size
    keys_in_reach = 3 * (config.window_size or 0) ** 2 * config.patches_per_token
    attention = 14 * config.hidden_size * size + 8 * config.num_heads * keys_in_reach
    patches = geometry.tile_buckets[-1] * config.patches_per_token
    return patches * max(mlp, attention) + 10 * min(MAX_SCORES, config.num_heads * patches**2)
