"""Where the weights are: on the device, parked on the host, or nowhere."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

from jaxserve.models.layout import Part
from jaxserve.models.sharding import to_devices
from jaxserve.models.weights import arrays
from jaxserve.models.weights.blueprint import Blueprint
from jaxserve.models.weights.reader import write_on_host
from jaxserve.models.weights.scaled import Scaled
from jaxserve.ops.fp8.quantized import FP8
from jaxserve.runtime import tensors
from jaxserve.runtime.executor import Executor
from jaxserve.runtime.programs.weights import blank_key, source_dtypes, write_key


class WeightStore:
    def __init__(self, blueprint: Blueprint, executor: Executor) -> None:
        self.blueprint = blueprint
        self.executor = executor
        self.missing: set[str] = set()  # tensors whose place on the device holds nothing valid
        self._shardings = jax.tree.map(lambda array: array.sharding, self.leaves)
        # Host copies of the leaves. A GPU's outlast waking, to be used again if nothing changes.
        self._parked: dict[int, Any] = {}
        # A CPU's arrays are host memory, which NumPy can copy with nothing to compile.
        self.in_host_memory = all(map(_is_host_memory, jax.tree.leaves(self._shardings)))

    @property
    def leaves(self) -> list[Any]:
        return self.executor.buffers["weights"]

    def park(self) -> None:
        """Brings the host's copy up to date. The device's is left for the caller to free."""
        copy = np.array if self.in_host_memory else _pinned
        copies = {
            index: jax.tree.map(copy, leaf)
            for index, leaf in enumerate(self.leaves)
            if index not in self._parked and not _is_deleted(leaf)
        }
        self._parked |= jax.block_until_ready(copies)

    def forget(self) -> None:
        self.missing = set(self.blueprint.fills)
        self._parked.clear()

    def restore(self) -> None:
        """Starts to put the weights back on the device, with blanks for those that were dropped."""
        self.executor.buffers["weights"] = [
            jax.tree.map(to_devices, self._parked[index], sharding)
            if index in self._parked
            else self._blank(index)
            for index, sharding in enumerate(self._shardings)
        ]

    def settle(self) -> None:
        """Once the weights are back, drops a CPU's parked copies, which would double its memory."""
        if self.in_host_memory:
            self._parked.clear()

    def read(self, index: int, part: Part) -> np.ndarray:
        """A copy of one tensor, in the engine's dtype."""
        return arrays.to_host(self.read_stored(index, part), self.blueprint.dtype)

    def read_stored(self, index: int, part: Part) -> np.ndarray | Scaled:
        """A copy of one tensor. It is cut out on the host, where that compiles nothing."""
        leaf = jax.tree.map(lambda array: arrays.to_host(array, array.dtype), self.leaves[index])
        if self.blueprint.is_quantized(index):
            return Scaled.cut_from(leaf, part)
        return part.cut_from(leaf).copy()

    def holds(self, index: int, tensor: Any) -> bool:
        """Whether a leaf that is one whole tensor equals `tensor`."""
        return arrays.holds(self.leaves[index], tensor)

    def write(self, index: int, part: Part, tensor: Any) -> None:
        """Copies one tensor into its leaf. The caller may change or free it on return."""
        leaf = self.leaves[index]
        if _is_deleted(leaf):
            leaf = self._blank(index)
        self._parked.pop(index, None)
        valid = set(part.fills)
        if self.in_host_memory:
            values = jax.tree.map(np.array, leaf)
            write_on_host(values, part, tensor, self.blueprint.dtype)
            leaf = jax.device_put(values, self._shardings[index])
        else:
            tensor, dtype = self._to_device(index, part, tensor)
            key = write_key(self.blueprint.shapes[index], part, dtype)
            # The leaf is donated, so a failure from here on may take all of its tensors with it.
            valid |= set(self.blueprint.weights[index].fills) - self.missing
            self.missing |= valid
            leaf = self.executor.run(*key, leaf, tensor, np.array(part.start, np.int32))
        self.leaves[index] = jax.block_until_ready(leaf)
        self.missing -= valid

    def _to_device(self, index: int, part: Part, tensor: Any) -> tuple[Any, np.dtype]:
        """A tensor in FP8 stays so if the leaf can hold its scales. If not, it is dequantized."""
        sharding = self.executor.sharding
        if isinstance(tensor, Scaled) and self.blueprint.is_quantized(index):
            block = tensor.to_block(part, self.blueprint.shapes[index].group)
            if block is not None:
                return jax.tree.map(lambda array: to_devices(array, sharding), block), FP8
        tensor = tensors.to_device(tensor, source_dtypes(self.blueprint), sharding)
        return tensor, tensor.dtype

    def _blank(self, index: int) -> Any:
        shape = self.blueprint.shapes[index]
        if self.in_host_memory:
            zeros = jax.tree.map(lambda array: np.zeros(array.shape, array.dtype), shape)
            return jax.device_put(zeros, self._shardings[index])
        return self.executor.run(*blank_key(shape), np.zeros((), self.blueprint.dtype))


def _is_deleted(leaf: Any) -> bool:
    return any(array.is_deleted() for array in jax.tree.leaves(leaf))


def _is_host_memory(sharding: Any) -> bool:
    on_cpu = all(device.platform == "cpu" for device in sharding.device_set)
    return on_cpu and sharding.is_fully_addressable


def _pinned(array: jax.Array) -> jax.Array:
    # XLA pools pinned memory, so only the first sleep pays for locking the pages.
    return to_devices(array, array.sharding.with_memory_kind("pinned_host"))
