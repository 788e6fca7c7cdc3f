"""Queues a step's programs on the device, and reads back what they gave.

A step of plain decoding is two programs, `forward` and `sample`. The others run only when there is
a new sequence, a shared page, an image, a changed mask, a beam or a prompt to score.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

import jax
import numpy as np

from jaxserve.core.beams import MAX_STOP_IDS
from jaxserve.core.plan import (
    NO_TOKEN_LEFT,
    NOT_FINITE,
    Inheritance,
    Plan,
    Ranking,
    Result,
    Sampling,
)
from jaxserve.models.sharding import to_devices
from jaxserve.ops.sampling.drafts import REJECTED
from jaxserve.ops.sampling.draw import EMPTY
from jaxserve.ops.sampling.survivors import Survivors
from jaxserve.runtime.batch import BatchPacker
from jaxserve.runtime.executor import Executor
from jaxserve.runtime.geometry import Geometry, bucket
from jaxserve.runtime.images import ImageEncoder
from jaxserve.runtime.programs.inputs import rank_packing
from jaxserve.runtime.programs.sampler import SampleResult
from jaxserve.runtime.routed_experts import RoutedExperts
from jaxserve.runtime.slots import SlotWriter


@dataclass(slots=True)
class Launch:
    """A step that the device may still be working on."""

    draws: int
    max_drafts: int
    scores: list[jax.Array]
    sampled: jax.Array | None = None  # as in `SampleResult`
    survivors: Survivors | None = None
    rankings: jax.Array | None = None
    errors: dict[int, str] = field(default_factory=dict)
    record_experts: Callable[[], Callable[[int, int, int], np.ndarray]] | None = None

    def wait(self) -> Result:
        result = Result()
        if self.record_experts:
            result.routed = self.record_experts()
        if self.scores:
            result.scores = np.concatenate(self.scores)
        if self.rankings is not None:
            result.rankings = np.asarray(self.rankings)
        if self.sampled is not None:
            sampled = np.asarray(self.sampled)[: self.draws]
            result.tokens = sampled[:, 0].tolist()
            if self.max_drafts:
                result.drafts = sampled[:, 1 : 1 + self.max_drafts].tolist()
            result.logprobs = sampled[:, 1 + self.max_drafts :].tobytes()
            result.logprob_stride = len(result.logprobs) // self.draws
            result.errors = _failed_draws(result.tokens) | self.errors
        if self.survivors is not None:
            result.survivors = _survivor_ids(self.survivors, self.draws)
        return result


class Launcher:
    """It mirrors some of the device's state, so it is made anew whenever the buffers are."""

    def __init__(self, geometry: Geometry, executor: Executor, share_prefixes: bool) -> None:
        self._geometry = geometry
        self._executor = executor
        self._packer = BatchPacker(geometry, share_prefixes)
        self._slots = SlotWriter(geometry, executor)
        self._experts = RoutedExperts(geometry) if geometry.lists_experts else None
        self.images = ImageEncoder(geometry, executor)

    def forward(self, plan: Plan) -> Launch:
        """Queues the forward pass, which may read tokens that the host has not seen yet."""
        geometry = self._geometry
        if plan.admissions:
            self._slots.admit(plan.admissions)
        if plan.inheritances:
            self._inherit(plan.inheritances)
        if plan.copies:
            copies = [plan.copies, plan.frame_copies] if geometry.frames else [plan.copies]
            self._copy("copy", copies, geometry.copy_buckets, geometry.pages)
        if plan.state_copies:
            sizes = geometry.state_copy_buckets
            self._copy("copy_states", [plan.state_copies], sizes, geometry.state_rows)
        batch = self._packer.pack(plan)
        if plan.images:
            self.images.gather(plan.images, batch.offsets)
        routed = self._executor.run("forward", batch.size, batch.packed)
        scores = self._score(plan, batch.offsets) if plan.scorings else []
        launch = Launch(len(plan.draws), geometry.max_drafts, scores)
        if self._experts:
            jax.tree.map(_start_reading, routed)
            launch.record_experts = partial(self._experts.record, plan, routed)
        return launch

    def sample(self, launch: Launch, sampling: Sampling) -> None:
        """Queues the draws that follow the latest forward pass."""
        if not launch.draws:
            return
        if sampling.mask_slots:
            self._slots.set_masks(sampling.mask_slots, sampling.masks)
        if sampling.cuts:
            self._cut_drafts(sampling.cuts)
        if sampling.processors:
            sampled = self._sample_with_processors(launch, sampling.processors)
        else:
            size = bucket(self._geometry.row_buckets, launch.draws)
            sampled = self._executor.run("sample", size)
        if isinstance(sampled, tuple):
            sampled, launch.survivors = sampled
            _start_reading(launch.survivors.listed)
        launch.sampled = _start_reading(sampled)
        if sampling.rankings:
            launch.rankings = _start_reading(self._rank(sampling.rankings))

    def _copy(
        self, program: str, kinds: list[dict[int, int]], sizes: tuple[int, ...], end: int
    ) -> None:
        size = bucket(sizes, max(map(len, kinds)))
        pairs = np.zeros((len(kinds), 2, size), np.int32)
        pairs[:, 1] = end  # past the end: not written
        for rows, copies in zip(pairs, kinds, strict=True):
            rows[:, : len(copies)] = list(copies.values()), list(copies)
        self._executor.run(program, size, pairs.reshape(-1, size))

    def _cut_drafts(self, draws: list[int]) -> None:
        is_cut = np.zeros(self._geometry.row_buckets[-1], np.int32)
        is_cut[draws] = 1
        self._executor.run("cut_drafts", 1, is_cut)

    def _score(self, plan: Plan, offsets: np.ndarray) -> list[jax.Array]:
        """Prompt logprobs, in as many calls as the positions take. Only the last is padded."""
        parts = []
        for chunk, offset, tokens, _, temperature in plan.scorings:
            rows = offsets[chunk] + offset + np.arange(len(tokens))
            parts.append((rows, tokens, np.full(len(tokens), temperature, "f4").view(np.int32)))
        pairs = np.hstack(parts)[: 2 + self._geometry.scores_with_temperature]
        most = self._geometry.max_logprobs
        top = most if any(scoring.top > 1 for scoring in plan.scorings) else min(1, most)
        sizes = self._geometry.score_buckets
        tables = []
        while pairs.size:
            left = pairs.shape[1]
            size = max((size for size in sizes if 0.7 * size <= left), default=sizes[0])
            padded = np.zeros((len(pairs), size), np.int32)
            padded[:, : min(left, size)] = pairs[:, :size]
            tables.append(_start_reading(self._executor.run(f"score_top{top}", size, padded)))
            pairs = pairs[:, size:]
        return tables

    def _sample_with_processors(
        self, launch: Launch, processors: Mapping[int, Callable[[np.ndarray], np.ndarray]]
    ) -> SampleResult:
        """The slow path: waits for the logits, and hands them to the caller's functions."""
        size = bucket(self._geometry.processor_buckets, launch.draws)
        raw, constrained = self._executor.run("logits", size)
        logits = np.array(constrained)
        constrained.delete()
        for draw, process in processors.items():
            values = logits[draw, : self._geometry.model.vocab_size]
            try:
                values[:] = process(values)
            except Exception as error:
                launch.errors[draw] = f"a logits processor raised {type(error).__name__}: {error}"
        processed = to_devices(logits, self._executor.sharding)
        # The logits take the room of the workspace, so they must be gone before the next program.
        return jax.block_until_ready(self._executor.run("draw", size, raw, processed))

    def _rank(self, rankings: list[Ranking]) -> jax.Array:
        size = bucket(self._geometry.copy_buckets, sum(len(search.slots) for search in rankings))
        packing = rank_packing(size, MAX_STOP_IDS)
        packed = packing.zeros()
        inputs = packing.unpack(packed)
        inputs.slots[:] = self._geometry.max_sequences
        inputs.first[:] = np.arange(size)
        inputs.stop_ids[:] = -1
        first = 0
        for slots, logprobs, stop_ids in rankings:
            rows = slice(first, first + len(slots))
            inputs.slots[rows] = slots
            inputs.first[rows] = first
            inputs.logprobs.view(np.float32)[rows] = logprobs
            inputs.stop_ids[rows, : len(stop_ids)] = stop_ids
            first = rows.stop
        return self._executor.run("rank", size, packed)

    def _inherit(self, inheritances: list[Inheritance]) -> None:
        size = bucket(self._geometry.copy_buckets, len(inheritances))
        fields = np.zeros((3, size), np.int32)
        fields[0] = self._geometry.max_sequences  # past the end: not written
        fields[:, : len(inheritances)] = list(zip(*inheritances, strict=True))
        self._executor.run("inherit", size, fields)


def _start_reading(array: jax.Array) -> jax.Array:
    array.copy_to_host_async()
    return array


def _survivor_ids(survivors: Survivors, draws: int) -> list[bytes]:
    """For each draw, the ids in ascending order, as int32."""
    listed = np.asarray(survivors.listed)[:draws]
    counts = listed[:, 0]
    ids = np.sort(listed[:, 1:].view(np.uint32), axis=1)  # The padding comes last.
    found = [row[:count].tobytes() for row, count in zip(ids, counts.tolist(), strict=True)]
    for draw in np.flatnonzero(counts > (listed[:, 1:] >= 0).sum(axis=1)):
        bits = np.asarray(survivors.bits)[draw]
        flags = np.unpackbits(bits.view(np.uint8), bitorder="little").view(bool)
        found[draw] = np.flatnonzero(flags).astype(np.int32).tobytes()
    return found


def _failed_draws(tokens: list[int]) -> dict[int, str]:
    if min(tokens) >= 0:
        return {}
    failed = ((draw, token) for draw, token in enumerate(tokens) if REJECTED < token < 0)
    return {draw: NO_TOKEN_LEFT if token == EMPTY else NOT_FINITE for draw, token in failed}
