"""Where the weights are: on the device, parked on the host, or nowhere."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np

from jaxserve.models.layout import Part
from jaxserve.models.sharding import to_devices
from jaxserve.models.weights import arrays
from jaxserve.models.weights.blueprint import Blueprint
from jaxserve.runtime import tensors
from jaxserve.runtime.executor import Executor
from jaxserve.runtime.programs.weights import blank_key, source_dtypes, write_key


class WeightStore:
    def __init__(self, blueprint: Blueprint, executor: Executor) -> None:
        self.blueprint = blueprint
        self.executor = executor
        self.missing: set[str] = set()  # tensors whose place on the device holds nothing valid
        self._shardings = [leaf.sharding for leaf in self.leaves]
        # Host copies of the leaves. A GPU's outlast waking, to be used again if nothing changes.
        self._parked: dict[int, Any] = {}
        # A CPU's arrays are host memory, which NumPy can copy with nothing to compile.
        self.in_host_memory = all(map(_is_host_memory, self._shardings))

    @property
    def leaves(self) -> list[jax.Array]:
        return self.executor.buffers["weights"]

    def park(self) -> None:
        """Brings the host's copy up to date. The device's is left for the caller to free."""
        copies = {
            index: np.array(leaf) if self.in_host_memory else to_devices(leaf, _pinned(leaf))
            for index, leaf in enumerate(self.leaves)
            if index not in self._parked and not leaf.is_deleted()
        }
        self._parked |= jax.block_until_ready(copies)

    def forget(self) -> None:
        self.missing = set(self.blueprint.fills)
        self._parked.clear()

    def restore(self) -> None:
        """Starts to put the weights back on the device, with blanks for those that were dropped."""
        self.executor.buffers["weights"] = [
            to_devices(self._parked[index], sharding)
            if index in self._parked
            else self._blank(index)
            for index, sharding in enumerate(self._shardings)
        ]

    def settle(self) -> None:
        """For when the weights are back."""
        if self.in_host_memory:
            self._parked.clear()

    def read(self, index: int, part: Part) -> np.ndarray:
        """A copy of one tensor. It is cut out on the host, where that compiles nothing."""
        leaf = arrays.to_host(self.leaves[index], self.blueprint.dtype)
        return part.cut_from(leaf).copy()

    def holds(self, index: int, tensor: Any) -> bool:
        """Whether a leaf that is one whole tensor equals `tensor`."""
        return arrays.holds(self.leaves[index], tensor)

    def write(self, index: int, part: Part, tensor: Any) -> None:
        """Copies one tensor into its leaf. The caller may change or free it on return."""
        leaf = self.leaves[index]
        if leaf.is_deleted():
            leaf = self._blank(index)
        self._parked.pop(index, None)
        valid = set(part.fills)
        if self.in_host_memory:
            values = np.array(leaf)
            values[part.index] = part.to_block(arrays.to_host(tensor, self.blueprint.dtype))
            leaf = jax.device_put(values, self._shardings[index])
        else:
            dtypes = source_dtypes(self.blueprint)
            tensor = tensors.to_device(tensor, dtypes, self.executor.sharding)
            key = write_key(self.blueprint.shapes[index], part, tensor.dtype)
            # The leaf is donated, so a failure from here on may take all of its tensors with it.
            valid |= set(self.blueprint.weights[index].fills) - self.missing
            self.missing |= valid
            leaf = self.executor.run(*key, leaf, tensor, np.array(part.start, np.int32))
        self.leaves[index] = leaf.block_until_ready()
        self.missing -= valid

    def _blank(self, index: int) -> jax.Array:
        shape = self.blueprint.shapes[index]
        if self.in_host_memory:
            return jax.device_put(np.zeros(shape.shape, shape.dtype), self._shardings[index])
        return self.executor.run(*blank_key(shape), np.zeros((), shape.dtype))


def _is_host_memory(sharding: Any) -> bool:
    on_cpu = all(device.platform == "cpu" for device in sharding.device_set)
    return on_cpu and sharding.is_fully_addressable


def _pinned(leaf: jax.Array) -> jax.sharding.Sharding:
    # XLA pools pinned memory, so only the first sleep pays for locking the pages.
    return leaf.sharding.with_memory_kind("pinned_host")
