"""Compiles and runs a closed list of programs over named, donated device buffers."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# cuBLAS is as fast as XLA's own matrix kernels here, and compiles in a third of the time.
GPU_COMPILER_OPTIONS: dict[str, Any] = {"xla_gpu_enable_triton_gemm": False}

Key = tuple[str, int]


@dataclass(frozen=True)
class Program:
    """`function(*reads, *updates, *inputs)` returns `(*updates, result)`.

    `reads` and `updates` name buffers. Those updated are donated: XLA writes them in place.
    """

    name: str
    size: int
    function: Callable[..., tuple[Any, ...]]
    inputs: tuple[Any, ...]  # their shapes
    reads: tuple[str, ...] = ()
    updates: tuple[str, ...] = ()


class Programs:
    """Serving, warm-up and the memory plan all go through this one list.

    Programs are compiled ahead for exact shapes, so a call can fail but never recompile.
    """

    def __init__(
        self, programs: Iterable[Program], shapes: dict[str, Any], sharding: jax.sharding.Sharding
    ) -> None:
        self.list = {(program.name, program.size): program for program in programs}
        self.shapes, self.sharding = shapes, sharding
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
        """Fills with zeros every buffer that is missing."""
        for name in self.shapes.keys() - self.buffers.keys():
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
        return memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes

    def warm_up(self) -> None:
        """Runs each program on zeros, since a first run loads kernels and records graphs.

        The largest go first, so that the allocator cuts the others' memory out of theirs.
        """
        for key in sorted(self.list, key=self.workspace, reverse=True):
            inputs = jax.tree.map(self._zero_input, self.list[key].inputs)
            jax.block_until_ready(self.run(*key, *inputs))

    def trace(self, key: Key) -> jax.stages.Traced:
        program = self.list[key]
        shapes = [self.shapes[name] for name in program.reads + program.updates]
        arguments = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding or self.sharding),
            (*shapes, *program.inputs),
        )

        def function(*arguments: Any) -> tuple[Any, ...]:
            return program.function(*arguments)

        function.__name__ = f"{program.name}_{program.size}"  # as profiles will show it
        donated = tuple(range(len(program.reads), len(shapes)))
        return jax.jit(function, donate_argnums=donated).trace(*arguments)

    def _compile(self, key: Key) -> jax.stages.Compiled:
        devices: set[Any] = self.sharding.device_set
        on_gpu = any(device.platform == "gpu" for device in devices)
        return self.trace(key).lower().compile(GPU_COMPILER_OPTIONS if on_gpu else None)

    def _zeros(self, shape: jax.ShapeDtypeStruct) -> jax.Array:
        return jnp.zeros(shape.shape, shape.dtype, device=shape.sharding or self.sharding)

    def _zero_input(self, shape: jax.ShapeDtypeStruct) -> np.ndarray:
        # Made on the host: making them on the device would compile a program for each shape.
        return np.zeros(shape.shape, shape.dtype)
