"""A caller's tensors, from NumPy, JAX or PyTorch, as arrays that we can read.

PyTorch is never imported: whoever holds one of its tensors has done that already.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxserve.models.sharding import split, to_devices

_TORCH_FLOATS = ("torch.bfloat16", "torch.float16", "torch.float32", "torch.float64")
_ALIGNMENT = 64  # A view into a flat parameter can start anywhere, which XLA's kernels forbid.


def check(name: str, tensor: Any) -> None:
    if _is_torch(tensor):
        if hasattr(tensor, "full_tensor") or tensor.is_meta or tensor.is_sparse:
            raise ValueError(f"tensor {name!r} is sharded, sparse or empty; pass the whole of it")
        is_float = str(tensor.dtype) in _TORCH_FLOATS
    elif isinstance(tensor, np.ndarray | jax.Array):
        if isinstance(tensor, jax.Array) and tensor.is_deleted():
            raise ValueError(f"tensor {name!r} has been deleted or donated")
        is_float = jnp.issubdtype(tensor.dtype, jnp.floating) and tensor.dtype.itemsize >= 2
    else:
        kind = type(tensor).__name__
        raise ValueError(f"tensor {name!r} must be a JAX, NumPy or PyTorch array, not {kind}")
    if not is_float:
        raise ValueError(
            f"tensor {name!r} is {tensor.dtype}; it must be a float of 16 bits or more"
        )


def to_host(tensor: Any, dtype: np.dtype) -> np.ndarray:
    """The result may share memory with `tensor`."""
    if _is_torch(tensor):
        torch = sys.modules["torch"]
        flat = tensor.detach().to("cpu", getattr(torch, dtype.name)).contiguous().view(-1)
        return flat.view(torch.uint8).numpy().view(dtype).reshape(tuple(tensor.shape))
    if isinstance(tensor, jax.Array):
        if not (tensor.is_fully_addressable or tensor.is_fully_replicated):
            # Every process that holds a part of it must be making this call.
            whole = split(tensor.sharding.mesh, None)  # type: ignore[attr-defined]
            tensor = jax.jit(_same, out_shardings=whole)(tensor)
        # An array keeps its host copy once it has been read, so it is read through an alias.
        shards = [shard.data for shard in tensor.addressable_shards]
        tensor = jax.make_array_from_single_device_arrays(tensor.shape, tensor.sharding, shards)
    return np.asarray(tensor).astype(dtype, copy=False)


def to_device(tensor: Any, dtypes: Sequence[np.dtype], sharding: jax.sharding.Sharding) -> Any:
    """In one of `dtypes`, the first if it must be cast. It may share memory with `tensor`.

    Nothing here compiles: PyTorch or NumPy does any casting.
    """
    local: set[Any] = sharding.addressable_devices
    device = min(local, key=lambda device: device.id)
    if _is_torch(tensor) and tensor.is_cuda and device.platform == "gpu":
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


def _same(array: jax.Array) -> jax.Array:
    return array


def _is_torch(tensor: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(tensor, torch.Tensor)
