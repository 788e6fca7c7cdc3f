"""The few things that we must ask of the CUDA driver, because JAX has no call for them."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
import numpy as np

_POINTER_ATTRIBUTE_MEMPOOL_HANDLE = 17
_MEMPOOL_ATTR_RELEASE_THRESHOLD = 4


def supported_cuda() -> int:
    """The newest CUDA that the driver supports, as in 12080 for 12.8; 0 without a driver."""
    cuda = ctypes.c_int()
    with contextlib.suppress(OSError):
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(cuda))
    return cuda.value


@functools.cache
def driver_version() -> str:
    """The CUDA version that the driver supports and, where the system shows it, its own."""
    release = ""
    with contextlib.suppress(OSError):
        release = Path("/sys/module/nvidia/version").read_text()
    return f"{supported_cuda()} {release}"


class Cards:
    """The GPUs that this process drives, as one: the least that any of them has."""

    def __init__(self, devices: Sequence[jax.Device]) -> None:
        self._cards = [Card(device) for device in devices]
        self.can_release = all(card.can_release for card in self._cards)
        self.keeps_freed_memory = any(card.keeps_freed_memory for card in self._cards)

    def memory(self) -> tuple[int, int]:
        free, total = zip(*(card.memory() for card in self._cards), strict=True)
        return min(free), min(total)

    def available(self) -> int:
        return min(card.available() for card in self._cards)

    def retain(self, size: int) -> None:
        for card in self._cards:
            card.retain(size)

    def release(self) -> None:
        for card in self._cards:
            card.release()


class Card:
    def __init__(self, device: jax.Device) -> None:
        self._driver = ctypes.CDLL("libcuda.so.1")
        self._device = device
        self._handle = ctypes.c_int()
        self._call("cuDeviceGet", ctypes.byref(self._handle), device.local_hardware_id)
        # The stream-ordered pool that JAX allocates from; null under any allocator but cuda_async.
        self._pool = ctypes.c_void_p()
        probe = jax.device_put(np.zeros(1024, np.int32), device).block_until_ready()
        with self._context():
            self._driver.cuPointerGetAttribute(
                ctypes.byref(self._pool),
                _POINTER_ATTRIBUTE_MEMPOOL_HANDLE,
                ctypes.c_uint64(probe.unsafe_buffer_pointer()),
            )

    @property
    def can_release(self) -> bool:
        """Whether memory that JAX frees can go back to the driver."""
        return bool(self._pool)

    @property
    def keeps_freed_memory(self) -> bool:
        """Whether JAX keeps what it frees. Its `platform` allocator has no pool, and does not."""
        return not self._pool and os.environ.get("XLA_PYTHON_CLIENT_ALLOCATOR") != "platform"

    def memory(self) -> tuple[int, int]:
        """Free and total bytes, by the driver's count."""
        free = ctypes.c_size_t()
        total = ctypes.c_size_t()
        with self._context():
            self._call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
        return free.value, total.value

    def available(self) -> int:
        """Bytes that JAX could still allocate."""
        self.release()
        stats = {} if self.can_release else self._device.memory_stats() or {}
        if not stats.get("bytes_limit"):
            return self.memory()[0]
        pooled = max(stats.get("pool_bytes", 0), stats["bytes_in_use"])
        return min(stats["bytes_limit"], pooled + self.memory()[0]) - stats["bytes_in_use"]

    def retain(self, size: int) -> None:
        """Lets the pool keep up to `size` bytes between steps.

        Left alone it hands back whatever is unused each time the host waits, and every step then
        pays to map its temporaries again.
        """
        if self._pool:
            threshold = ctypes.byref(ctypes.c_uint64(size))
            self._call(
                "cuMemPoolSetAttribute", self._pool, _MEMPOOL_ATTR_RELEASE_THRESHOLD, threshold
            )

    def release(self) -> None:
        """Returns to the driver all that JAX has freed."""
        if self._pool:
            # Deleted arrays reach the pool only once a later operation has been waited for.
            jax.device_put(np.zeros(1, np.int32), self._device).block_until_ready()
            with self._context():
                self._call("cuCtxSynchronize")
                self._call("cuMemPoolTrimTo", self._pool, ctypes.c_size_t(0))

    @contextlib.contextmanager
    def _context(self) -> Iterator[None]:
        context = ctypes.c_void_p()
        self._call("cuDevicePrimaryCtxRetain", ctypes.byref(context), self._handle)
        self._call("cuCtxPushCurrent_v2", context)
        try:
            yield
        finally:
            self._call("cuCtxPopCurrent_v2", ctypes.byref(context))
            self._call("cuDevicePrimaryCtxRelease_v2", self._handle)

    def _call(self, function: str, *arguments: object) -> None:
        status = getattr(self._driver, function)(*arguments)
        if status:
            raise RuntimeError(f"the CUDA driver's {function} failed with error {status}")
