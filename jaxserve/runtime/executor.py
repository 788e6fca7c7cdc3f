"""Compiles and runs a closed list of programs over named, donated device buffers."""

from __future__ import annotations

import contextlib
import functools
import gc
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from jaxserve.models.sharding import split
from jaxserve.runtime.compile_cache import ExecutableCache

GPU_COMPILER_OPTIONS: dict[str, Any] = {
    # cuBLAS's first choice of kernel is as fast as any that a search finds, and takes no time.
    # With no search, the ranks of a group also compile alike, and so draw the same tokens.
    "xla_gpu_enable_triton_gemm": False,
    "xla_gpu_autotune_level": 0,
    # Otherwise every layer reads the step's input where it lies, and since that moves from step to
    # step, every layer's node in the CUDA graph is recorded again.
    "xla_gpu_enable_dynamic_slice_fusion": False,
    # It counts the donated pages twice in a loop, and recomputes values to save what is not short.
    "xla_disable_hlo_passes": "rematerialization",
}

Key = tuple[str, int]

_LOWERING = threading.Lock()
_TRACEBACKS = "jax_traceback_in_locations_limit"


@contextlib.contextmanager
def _turn_to_lower() -> Iterator[None]:
    """Lowering is pure Python, and most of a cold start. In turns, the compiler gets work sooner.

    A third of it would go to collecting garbage, and to noting where each operation came from.
    """
    with _LOWERING:
        collects, frames = gc.isenabled(), jax.config.values[_TRACEBACKS]
        gc.disable()
        jax.config.update(_TRACEBACKS, 0)
        try:
            yield
        finally:
            jax.config.update(_TRACEBACKS, frames)
            if collects:
                gc.enable()


@dataclass(frozen=True)
class Program:
    """`function(*reads, *updates, *inputs)` returns `(*updates, result)`.

    `reads` and `updates` name buffers. Those updated are donated: XLA writes them in place.
    Every device of the mesh runs `function`, on its own slice of whatever is divided.
    """

    name: str
    size: int
    function: Callable[..., tuple[Any, ...]]
    inputs: tuple[Any, ...]  # their shapes
    reads: tuple[str, ...] = ()
    updates: tuple[str, ...] = ()
    # Set for a program that rewrites a weight: its first input, which is donated. These are the
    # bytes that its other inputs may take on the device.
    staging: int | None = None
    result_sharding: NamedSharding | None = None  # unless every device has the whole result


class Programs:
    """Serving, warm-up and the memory plan all go through this one list.

    Programs are compiled ahead for exact shapes, so a call can fail but never recompile.
    """

    def __init__(
        self,
        programs: Iterable[Program],
        shapes: dict[str, Any],
        mesh: Mesh,
        cache: ExecutableCache | None = None,
    ) -> None:
        self.list = {(program.name, program.size): program for program in programs}
        self.shapes, self.mesh, self._cache = shapes, mesh, cache
        self.sharding = split(mesh, None)  # of an array whose shape names none
        self.buffers: dict[str, Any] = {}
        self._compiled: dict[Key, jax.stages.Compiled] = {}
        self._compiling: dict[Key, Future[jax.stages.Compiled]] = {}

    @property
    def compilations(self) -> int:
        return len(self._compiled)

    def run(self, name: str, size: int, *inputs: Any) -> Any:
        """Queues a program on the device and returns without waiting for it."""
        program = self.list[name, size]
        buffers = (self.buffers[buffer] for buffer in program.reads + program.updates)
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
        self._compiling = {key: pool.submit(self._compile, key) for key in self.list}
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
        return made + (self.list[key].staging or 0)

    def warm_up(self) -> None:
        """Runs each program on zeros, since a first run loads kernels and records graphs.

        The largest go first, so that the allocator cuts the others' memory out of theirs.
        """
        steps = [key for key, program in self.list.items() if program.staging is None]

        # Made on the host: making them on the device would compile a program for each shape.
        @functools.lru_cache(maxsize=8)
        def zeros(shape: tuple[int, ...], dtype: Any) -> jax.Array:
            return jax.device_put(np.zeros(shape, dtype), self.sharding)

        for key in sorted(steps, key=self.workspace, reverse=True):
            inputs = jax.tree.map(lambda x: zeros(x.shape, x.dtype), self.list[key].inputs)
            jax.block_until_ready((self.run(*key, *inputs), self.buffers))

    def trace(self, key: Key) -> jax.stages.Traced:
        program = self.list[key]
        shapes = [self.shapes[name] for name in program.reads + program.updates]
        arguments = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding or self.sharding),
            (*shapes, *program.inputs),
        )

        def function(*arguments: Any) -> tuple[Any, ...]:
            return program.function(*arguments)

        inputs = jax.tree.map(lambda x: x.sharding, arguments)
        updated = inputs[len(program.reads) : len(shapes)]
        outputs = (*updated, program.result_sharding or self.sharding)
        in_specs, out_specs = jax.tree.map(lambda sharding: sharding.spec, (inputs, outputs))
        function.__name__ = f"{program.name}_{program.size}"  # as profiles will show it
        on_each_device = jax.shard_map(
            function, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
        )
        donated = tuple(range(len(program.reads), len(shapes) + (program.staging is not None)))
        return jax.jit(on_each_device, out_shardings=outputs, donate_argnums=donated).trace(
            *arguments
        )

    def _compile(self, key: Key) -> jax.stages.Compiled:
        def compile() -> jax.stages.Compiled:
            on_gpu = self.mesh.local_devices[0].platform == "gpu"
            with _turn_to_lower():
                lowered = self.trace(key).lower()
            # By default processes share out the tuning, and wait for one that hit the cache.
            alone = {"xla_gpu_shard_autotuning": False} if self.mesh.is_multi_process else {}
            return lowered.compile(GPU_COMPILER_OPTIONS | alone if on_gpu else None)

        return self._cache.get(f"{key[0]}_{key[1]}", compile) if self._cache else compile()

    def _zeros(self, shape: jax.ShapeDtypeStruct) -> jax.Array:
        return jnp.zeros(shape.shape, shape.dtype, device=shape.sharding or self.sharding)
