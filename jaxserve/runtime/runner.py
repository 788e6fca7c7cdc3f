"""Owns the device: brings it up, and turns plans into launched programs."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

import jax
import numpy as np

from jaxserve.config import EngineConfig
from jaxserve.core.plan import NO_TOKEN_LEFT, NOT_FINITE, Plan, Result
from jaxserve.models.sharding import check_size
from jaxserve.models.weights import blueprint as weights
from jaxserve.models.weights.checkpoint import Checkpoint
from jaxserve.ops.sampling.draw import EMPTY
from jaxserve.runtime.batch import Batch
from jaxserve.runtime.burst import burst_programs
from jaxserve.runtime.compile_cache import ExecutableCache, enable_jax_cache
from jaxserve.runtime.devices.cuda import Cards
from jaxserve.runtime.devices.distributed import group_mesh
from jaxserve.runtime.devices.mesh import KEPT_BY_JAX, choose_mesh
from jaxserve.runtime.executor import Programs
from jaxserve.runtime.geometry import Geometry, bucket
from jaxserve.runtime.memory import Planner
from jaxserve.runtime.programs.model import buffer_shapes, model_programs
from jaxserve.runtime.programs.sampler import sampler_programs
from jaxserve.runtime.programs.weights import weight_programs
from jaxserve.runtime.sampler import Drawn, Draws
from jaxserve.runtime.vision import TileCache, vision_buffers, vision_programs


@dataclass
class Launch:
    """A step that the device may still be working on."""

    plan: Plan
    drawn: Drawn | None
    scores: list[jax.Array]

    def __post_init__(self) -> None:
        drawn = vars(self.drawn).values() if self.drawn else ()
        for array in (*drawn, *self.scores):
            if isinstance(array, jax.Array):
                array.copy_to_host_async()

    def wait(self) -> Result:
        result = Result(scores=np.concatenate(self.scores) if self.scores else None)
        if not (drawn := self.drawn):
            return result
        count, steps = len(self.plan.draws), self.plan.steps
        tokens = np.asarray(drawn.tokens)[:count].reshape(count, steps)
        result.tokens = tokens.tolist()
        for row in np.flatnonzero(tokens.min(axis=1) < 0).tolist():
            step = int(np.argmax(tokens[row] < 0))
            result.errors[row] = NO_TOKEN_LEFT if tokens[row, step] == EMPTY else NOT_FINITE
            del result.tokens[row][step:]
        for row, error in drawn.errors.items():
            result.errors[row], result.tokens[row] = error, []
        if drawn.logprobs is not None:
            result.logprobs = np.asarray(drawn.logprobs)[:count].reshape(count, steps, -1)
        if drawn.candidates is not None:
            result.candidates = np.asarray(drawn.candidates)
        if drawn.rankings is not None:
            result.rankings = np.asarray(drawn.rankings)
        return result


class Runner:
    def __init__(self, config: EngineConfig, checkpoint: Checkpoint) -> None:
        """Plans the memory, refusing what cannot fit. Nothing is loaded until `start`."""
        self.config, self.checkpoint = config, checkpoint
        check_size(checkpoint.config, config.tensor_parallel_size)
        if config.distributed_executor_backend:
            mesh = group_mesh(config)
        else:
            mesh = choose_mesh(config.devices, config.tensor_parallel_size)
        geometry = Geometry.resolve(config, checkpoint, mesh)
        self.blueprint = weights.build(geometry.model, geometry.dtype, mesh)
        self.card = Cards(mesh.local_devices) if geometry.on_gpu else None
        if not geometry.on_gpu:
            enable_jax_cache()
        if config.enable_sleep_mode and self.card and self.card.is_hoarded:
            raise ValueError(f"enable_sleep_mode=True cannot be honoured. {KEPT_BY_JAX}")
        self.planner = Planner(config, geometry, partial(_programs, self.blueprint), self.card)

    @property
    def geometry(self) -> Geometry:
        return self.planner.geometry

    @property
    def programs(self) -> Programs:
        return self.planner.programs

    def start(self) -> None:
        """Loads the weights. A GPU compiles everything meanwhile; a CPU does so at first use."""
        try:
            if self.card:
                self.programs.start_compiling()
            loaded = self._read_weights()
            if self.card:
                self.planner.confirm()
                self.card.release()
        finally:
            self.programs.stop_compiling()
        self.programs.buffers["weights"] = loaded
        self.allocate()
        if self.card:
            self.programs.warm_up()

    def _read_weights(self) -> list[jax.Array]:
        if self.config.load_format == "dummy":
            return weights.dummy(self.blueprint)
        return weights.load(self.blueprint, self.checkpoint.tensors())

    def allocate(self) -> None:
        """Makes the pages and the other buffers of a step."""
        if self.card:
            self.card.retain(self.planner.plan.allocated)
        with jax.default_device(self.geometry.device):  # zeros are first made there
            self.programs.allocate()
        self.tiles = TileCache(self.geometry, self.programs)

    def free(self, keep_weights: bool) -> None:
        """Drops the buffers, whose contents are lost, and returns their memory to the driver."""
        self.programs.free(self.programs.buffers.keys() - ({"weights"} if keep_weights else set()))
        if self.card:
            self.card.retain(0)
            self.card.release()

    def launch(self, plan: Plan) -> Launch:
        """Queues all of a step's programs, and returns without waiting for them."""
        if plan.copies:
            self._copy(plan.copies)
        batch = Batch(self.geometry, plan, self.config.shared_prefix_attention)
        if plan.steps > 1:
            return Launch(plan, self._draws(plan, batch, batch.size).burst(batch.packed), [])
        if self.geometry.tile_buckets:
            self.tiles.place(plan.chunks, batch.offsets)
        self.programs.run("forward", batch.size, batch.packed)
        scores = self._score(plan, batch) if plan.scorings else []
        size = bucket(self.geometry.row_buckets, len(plan.draws))
        return Launch(plan, self._draws(plan, batch, size).launch() if plan.draws else None, scores)

    def _draws(self, plan: Plan, batch: Batch, size: int) -> Draws:
        chunks = [plan.chunks[index] for index in plan.draws]
        rows = batch.offsets[plan.draws] + [chunk.stop - chunk.start - 1 for chunk in chunks]
        return Draws(self.geometry, self.programs, chunks, rows, size)

    def _copy(self, copies: dict[int, int]) -> None:
        size = bucket(self.geometry.row_buckets, len(copies))
        pairs = np.zeros((2, size), np.int32)
        pairs[1] = self.geometry.pages  # past the end: not written
        pairs[:, : len(copies)] = list(copies.values()), list(copies)
        self.programs.run("copy", size, pairs)

    def _score(self, plan: Plan, batch: Batch) -> list[jax.Array]:
        """Prompt logprobs, in as many calls as the positions take. Only the last is padded."""
        parts = []
        for scoring in plan.scorings:
            chunk = plan.chunks[scoring.chunk]
            before = np.arange(scoring.start, scoring.stop) - 1
            rows = batch.offsets[scoring.chunk] + before - chunk.start
            parts.append((rows, chunk.sequence.prompt.tokens[scoring.start : scoring.stop]))
        pairs = np.hstack(parts)
        most, buckets = self.geometry.max_logprobs, self.geometry.score_buckets
        top = most if any(scoring.top > 1 for scoring in plan.scorings) else min(1, most)
        tables = []
        while left := pairs.shape[1]:
            size = max((size for size in buckets if 0.7 * size <= left), default=buckets[0])
            padded = np.zeros((2, size), np.int32)
            padded[:, : min(left, size)], pairs = pairs[:, :size], pairs[:, size:]
            tables.append(self.programs.run(f"score_top{top}", size, padded))
        return tables


def _programs(blueprint: weights.Blueprint, geometry: Geometry) -> Programs:
    programs = [
        *burst_programs(geometry, blueprint),
        *model_programs(geometry, blueprint),
        *sampler_programs(geometry),
    ]
    programs += vision_programs(geometry, blueprint)
    programs += weight_programs(blueprint)
    shapes = buffer_shapes(geometry, blueprint) | vision_buffers(geometry)
    cache = ExecutableCache(list(geometry.mesh.devices), geometry) if geometry.on_gpu else None
    return Programs(programs, shapes, geometry.mesh, cache)
