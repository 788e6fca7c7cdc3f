"""A caller's tensors, from NumPy, JAX or PyTorch: checking, comparing and reading them.

PyTorch is never imported: whoever holds one of its tensors has done that already.
"""

from __future__ import annotations

import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxserve.models.sharding import split
from jaxserve.models.weights.scaled import Scaled

_TORCH_FLOATS = ("torch.bfloat16", "torch.float16", "torch.float32", "torch.float64")
_ROWS_AT_ONCE = 16384  # bounds the temporaries of a comparison


def is_torch(tensor: Any) -> bool:
    # The tokenizer's thread may be importing torch, whose module then has no `Tensor` yet.
    return isinstance(tensor, getattr(sys.modules.get("torch"), "Tensor", ()))


def check(name: str, tensor: Any) -> None:
    if isinstance(tensor, Scaled):
        return
    if is_torch(tensor):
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
            f"tensor {name!r} is {tensor.dtype}; it must be a float of 16 bits or more. FP8 is "
            "read from a checkpoint's folder, whose config.json must describe its quantization"
        )


def to_host(tensor: Any, dtype: np.dtype) -> np.ndarray:
    """The result may share memory with `tensor`."""
    if isinstance(tensor, Scaled):
        return tensor.dequantized(dtype)
    if is_torch(tensor):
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


def equal(first: Any, second: Any, dtype: np.dtype) -> bool:
    """Whether two tensors of one shape are equal in `dtype`. PyTorch's stay on their device."""
    if first is second:
        return True
    if not (is_torch(first) and is_torch(second)):
        bits = f"u{dtype.itemsize}"  # NumPy compares integers much faster than bfloat16.
        return np.array_equal(to_host(first, dtype).view(bits), to_host(second, dtype).view(bits))
    torch = sys.modules["torch"]
    form = dict(device=first.device, dtype=getattr(torch, dtype.name))
    ours = first.detach().split(_ROWS_AT_ONCE)
    theirs = second.detach().split(_ROWS_AT_ONCE)
    return all(torch.equal(a.to(**form), b.to(**form)) for a, b in zip(ours, theirs, strict=True))


def holds(weight: jax.Array, tensor: Any) -> bool:
    """Whether this process's shards of `weight` have the values of `tensor`."""
    if not is_torch(tensor):
        tensor = to_host(tensor, weight.dtype)
    for shard in weight.addressable_shards:
        ours = shard.data
        if is_torch(tensor) and tensor.is_cuda == (shard.device.platform == "gpu"):
            ours = sys.modules["torch"].from_dlpack(ours)  # a view, so nothing leaves the device
        if not equal(ours, tensor[shard.index], weight.dtype):
            return False
    return True


def _same(array: jax.Array) -> jax.Array:
    return array
