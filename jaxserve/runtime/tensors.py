"""Brings a caller's tensor to the device, without a copy where that is possible."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxserve.models.sharding import to_devices
from jaxserve.models.weights.arrays import is_torch, to_host

_ALIGNMENT = 64  # A view into a flat parameter can start anywhere, which XLA's kernels forbid.


def to_device(tensor: Any, dtypes: Sequence[np.dtype], sharding: jax.sharding.Sharding) -> Any:
    """In one of `dtypes`, the first if it must be cast. It may share memory with `tensor`.

    Nothing here compiles: PyTorch or NumPy does any casting.
    """
    local: set[Any] = sharding.addressable_devices
    device = min(local, key=lambda device: device.id)
    if is_torch(tensor) and tensor.is_cuda and device.platform == "gpu":
        tensor = _borrow(tensor, dtypes[0], device.local_hardware_id)
    if isinstance(tensor, jax.Array) and not tensor.is_fully_addressable:
        tensor = to_host(tensor, dtypes[0])
    # The memory plan has room for a copy in the first dtype only.
    is_here = isinstance(tensor, jax.Array) and tensor.devices() == sharding.device_set
    if not isinstance(tensor, jax.Array) or tensor.dtype not in (dtypes if is_here else dtypes[:1]):
        tensor = to_host(tensor, dtypes[0])
    return to_devices(tensor, sharding)


def _borrow(tensor: Any, dtype: np.dtype, card: int) -> jax.Array:
    torch = sys.modules["torch"]
    with torch.cuda.device(card):
        tensor = tensor.detach().to(f"cuda:{card}", getattr(torch, dtype.name)).contiguous()
        if tensor.data_ptr() % _ALIGNMENT:
            tensor = tensor.clone()
        return jnp.from_dlpack(tensor)
