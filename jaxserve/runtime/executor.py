"""Compiles and runs a closed list of programs over named, donated device buffers."""

from __future__ import annotations

import functools
import gc
import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxserve.models.sharding import split
from jaxserve.runtime.compile_cache import ExecutableCache
from jaxserve.runtime.programs.program import Key, Program
from jaxserve.runtime.programs.state import State

GPU_COMPILER_OPTIONS: dict[str, Any] = {
    # cuBLAS's first choice of kernel is as fast as any that a search finds, and takes no time.
    # With no search, the ranks of a group also compile alike, and so draw the same tokens.
    "xla_gpu_enable_triton_gemm": False,
    "xla_gpu_autotune_level": 0,
    # Otherwise every layer reads the step's input where it lies, and since that moves from step to
    # step, every layer's node in the CUDA graph is recorded again.
    "xla_gpu_enable_dynamic_slice_fusion": False,
    # The first counts donated KV twice, and so rematerializes needlessly. The second turns updates
    # of a slice into copies that cannot join a CUDA graph, and each would cut the graph in two.
    "xla_disable_hlo_passes": "rematerialization,dynamic-slice-annotator",
    # XLA's defaults and WHILE, which puts the sampler's loops in its graph. Otherwise the host
    # would wait for the whole forward pass, to read whether a loop runs.
    "xla_gpu_enable_command_buffer": (
        "CONDITIONAL,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,FUSION,WHILE"
    ),
    "xla_gpu_graph_min_graph_size": 2,
}
# This pass would move a stage that `update_if` skips out of its loop, so that it always ran.
CPU_COMPILER_OPTIONS: dict[str, Any] = {
    "xla_disable_hlo_passes": "while-loop-invariant-code-motion"
}

_LOWERING = threading.Lock()
_TRACEBACKS = "jax_traceback_in_locations_limit"


def _lower(trace: Callable[[], jax.stages.Traced]) -> jax.stages.Lowered:
    """Lowers one program at a time, so that each reaches the compiler as soon as it can.

    Lowering is pure Python, and most of a cold start. Garbage collection and the recording of
    tracebacks would take a third of it, so both are turned off.
    """
    with _LOWERING:
        collects = gc.isenabled()
        frames = jax.config.values[_TRACEBACKS]
        try:
            gc.disable()
            jax.config.update(_TRACEBACKS, 0)
            return trace().lower()
        finally:
            if collects:
                gc.enable()
            jax.config.update(_TRACEBACKS, frames)


def _given(program: Program, buffers: dict[str, Any]) -> list[Any]:
    """A program's arguments before its inputs. If it reads weights, they come first."""
    given = [buffers[name] for name in program.reads + program.updates]
    if program.leaves is not None:
        given[0] = [given[0][leaf] for leaf in program.leaves]
    return given


class Executor:
    """Serving, warm-up and the memory plan all go through this one list.

    Programs are compiled ahead for exact shapes, so a call can fail but never recompile.
    """

    def __init__(
        self,
        programs: Iterable[Program],
        state: State,
        mesh: Mesh,
        cache: ExecutableCache | None = None,
    ) -> None:
        self.programs = {(program.name, program.size): program for program in programs}
        self.shapes: dict[str, Any] = state._asdict()
        self.mesh = mesh
        self._cache = cache
        self.sharding = split(mesh, None)  # of an array whose shape names none
        self.buffers: dict[str, Any] = {}
        self._compiled: dict[Key, jax.stages.Compiled] = {}
        self._compiling: dict[Key, Future[jax.stages.Compiled]] = {}

    @property
    def compilations(self) -> int:
        return len(self._compiled)

    def run(self, name: str, size: int, *inputs: Any) -> Any:
        """Queues a program on the device and returns without waiting for it."""
        program = self.programs[name, size]
        buffers = _given(program, self.buffers)
        *updated, result = self.compiled((name, size))(*buffers, *inputs)
        self.buffers.update(zip(program.updates, updated, strict=True))
        return result

    def allocate(self) -> None:
        """Fills with zeros every buffer that is missing, other than the weights."""
        for name in self.shapes.keys() - self.buffers.keys() - {"weights"}:
            self.buffers[name] = jax.tree.map(self._zeros, self.shapes[name])

    def free(self, names: Iterable[str]) -> None:
        for name in list(names):
            for array in jax.tree.leaves(self.buffers.pop(name, None)):
                if not array.is_deleted():
                    array.delete()

    def start_compiling(self) -> None:
        """Compiles everything in the background. Only tracing needs the interpreter lock."""
        pool = ThreadPoolExecutor(min(16, os.cpu_count() or 1), "jaxserve-compile")
        self._compiling = {key: pool.submit(self._compile, key) for key in self.programs}
        pool.shutdown(wait=False)

    def stop_compiling(self) -> None:
        for future in self._compiling.values():
            future.cancel()

    def compiled(self, key: Key) -> jax.stages.Compiled:
        if key not in self._compiled:
            future = self._compiling.pop(key, None)
            self._compiled[key] = future.result() if future else self._compile(key)
        return self._compiled[key]

    def workspace(self, key: Key) -> int:
        """Bytes that a program needs beyond its arguments. A lost donation would show here."""
        memory = self.compiled(key).memory_analysis()
        assert memory is not None
        made = memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
        return made + (self.programs[key].staging or 0)

    def warm_up(self) -> None:
        """Runs each program on zeros, since a first run loads kernels and records graphs.

        The largest go first, so that the allocator cuts the others' memory out of theirs.
        """
        steps = [key for key, program in self.programs.items() if not program.rewrites]

        # Made on the host: making them on the device would compile a program for each shape.
        @functools.lru_cache(maxsize=8)
        def zeros(shape: tuple[int, ...], dtype: Any) -> jax.Array:
            return jax.device_put(np.zeros(shape, dtype), self.sharding)

        for key in sorted(steps, key=self.workspace, reverse=True):
            inputs = jax.tree.map(lambda x: zeros(x.shape, x.dtype), self.programs[key].inputs)
            jax.block_until_ready((self.run(*key, *inputs), self.buffers))

    def trace(self, key: Key) -> jax.stages.Traced:
        program = self.programs[key]
        shapes = _given(program, self.shapes)
        arguments = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding or self.sharding),
            (*shapes, *program.inputs),
        )

        def function(*arguments: Any) -> tuple[Any, ...]:
            if program.leaves is None:
                return program.function(*arguments)
            given = dict(zip(program.leaves, arguments[0], strict=True))
            weights = [given.get(leaf) for leaf in range(len(self.shapes["weights"]))]
            return program.function(weights, *arguments[1:])

        inputs = jax.tree.map(lambda x: x.sharding, arguments)
        updated = inputs[len(program.reads) : len(shapes)]
        outputs = (*updated, program.result_sharding or self.sharding)
        in_specs, out_specs = jax.tree.map(lambda sharding: sharding.spec, (inputs, outputs))
        function.__name__ = f"{program.name}_{program.size}"  # as profiles will show it
        on_each_device = jax.shard_map(
            function, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
        )
        donated = tuple(range(len(program.reads), len(shapes) + program.rewrites))
        return jax.jit(on_each_device, out_shardings=outputs, donate_argnums=donated).trace(
            *arguments
        )

    def _compile(self, key: Key) -> jax.stages.Compiled:
        def compile() -> jax.stages.Compiled:
            on_gpu = self.mesh.local_devices[0].platform == "gpu"
            lowered = _lower(lambda: self.trace(key))
            # By default processes share out the tuning, and wait for one that hit the cache.
            alone = {"xla_gpu_shard_autotuning": False} if self.mesh.is_multi_process else {}
            return lowered.compile(GPU_COMPILER_OPTIONS | alone if on_gpu else CPU_COMPILER_OPTIONS)

        return self._cache.get(f"{key[0]}_{key[1]}", compile) if self._cache else compile()

    def _zeros(self, shape: jax.ShapeDtypeStruct) -> jax.Array:
        return jnp.zeros(shape.shape, shape.dtype, device=shape.sharding or self.sharding)
