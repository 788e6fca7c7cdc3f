"""Owns the device: plans its memory, brings it up, and frees it."""

from __future__ import annotations

import gc
from functools import partial

import jax

from jaxserve.config import EngineConfig
from jaxserve.core.beams import MAX_STOP_IDS
from jaxserve.models.sharding import check_size
from jaxserve.models.weights import blueprint as weights
from jaxserve.models.weights import reader
from jaxserve.models.weights.adapter_layout import AdapterLayout
from jaxserve.models.weights.checkpoint import Checkpoint
from jaxserve.models.weights.dummy import dummy_weights
from jaxserve.runtime.compile_cache import executable_cache
from jaxserve.runtime.devices.cuda import Cards
from jaxserve.runtime.devices.distributed import group_mesh
from jaxserve.runtime.devices.mesh import KEPT_BY_JAX, choose_mesh
from jaxserve.runtime.executor import Executor
from jaxserve.runtime.geometry import Geometry
from jaxserve.runtime.launcher import Launcher
from jaxserve.runtime.memory import Planner
from jaxserve.runtime.programs.adapters import adapter_programs
from jaxserve.runtime.programs.beams import beam_programs
from jaxserve.runtime.programs.drafts import draft_programs
from jaxserve.runtime.programs.model import model_programs
from jaxserve.runtime.programs.sampler import sampler_programs
from jaxserve.runtime.programs.slots import slot_programs
from jaxserve.runtime.programs.state import state_shapes
from jaxserve.runtime.programs.vision import vision_programs
from jaxserve.runtime.programs.weights import weight_programs


class Runner:
    def __init__(self, config: EngineConfig, checkpoint: Checkpoint) -> None:
        """Plans the memory, refusing what cannot fit. Nothing is loaded until `start`."""
        self.config = config
        self.checkpoint = checkpoint
        check_size(checkpoint.config, config.tensor_parallel_size)
        if config.distributed_executor_backend:
            mesh = group_mesh(config)
        else:
            mesh = choose_mesh(config.devices, config.tensor_parallel_size)
        geometry = Geometry.resolve(config, checkpoint, mesh)
        self.blueprint = weights.build(geometry.model, geometry.dtype, mesh)
        self.card = Cards(mesh.local_devices) if geometry.on_gpu else None
        if config.enable_sleep_mode and self.card and self.card.keeps_freed_memory:
            raise ValueError(f"enable_sleep_mode=True cannot be honoured. {KEPT_BY_JAX}")
        self.planner = Planner(config, geometry, partial(_executor, self.blueprint), self.card)

    @property
    def geometry(self) -> Geometry:
        return self.planner.geometry

    @property
    def executor(self) -> Executor:
        return self.planner.executor

    def start(self) -> None:
        """Loads the weights. A GPU compiles everything meanwhile; a CPU does so at first use."""
        try:
            if self.card:
                self.executor.start_compiling()
            loaded = self._read_weights()
            if self.card:
                self.planner.confirm()
                self.card.release()
        finally:
            self.executor.stop_compiling()
        self.executor.buffers["weights"] = loaded
        self.allocate()
        if self.card:
            self.executor.warm_up()
            gc.collect()  # Compiling leaves so many objects that this would soon stall a step.

    def _read_weights(self) -> list[jax.Array]:
        if self.config.load_format == "dummy":
            return dummy_weights(self.blueprint)
        return reader.load(self.blueprint, self.checkpoint.tensors())

    def allocate(self) -> None:
        """Makes the pages and the other buffers of a step."""
        if self.card:
            self.card.retain(self.planner.plan.allocated)
        with jax.default_device(self.geometry.device):  # zeros are first made there
            self.executor.allocate()
        self.launcher = Launcher(self.geometry, self.executor, self.config.shared_prefix_attention)

    def free(self, keep_weights: bool) -> None:
        """Drops the buffers, whose contents are lost, and returns their memory to the driver."""
        kept = {"weights"} if keep_weights else set()
        self.executor.free(self.executor.buffers.keys() - kept)
        if self.card:
            self.card.retain(0)
            self.card.release()


def adapter_layout(blueprint: weights.Blueprint, geometry: Geometry) -> AdapterLayout:
    return AdapterLayout(blueprint, geometry.mesh, geometry.max_loras, geometry.max_lora_rank)


def _executor(blueprint: weights.Blueprint, geometry: Geometry) -> Executor:
    """The closed list of programs. Those that take longest to compile come first."""
    layout = adapter_layout(blueprint, geometry)
    state = state_shapes(geometry, layout)
    programs = [
        *sampler_programs(geometry, layout),
        *beam_programs(geometry, MAX_STOP_IDS),
        *vision_programs(geometry, blueprint),
        *model_programs(geometry, layout),
        *slot_programs(geometry, state),
        *draft_programs(geometry),
        *adapter_programs(layout),
        *weight_programs(blueprint),
    ]
    cache = executable_cache(list(geometry.mesh.devices), geometry)
    return Executor(programs, state, geometry.mesh, cache)
