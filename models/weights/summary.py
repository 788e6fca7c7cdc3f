"""What the start-up log says of a quantized model."""

import jax

from jaxserve.models.weights.blueprint import Blueprint
from jaxserve.ops.backend import Backend
from jaxserve.ops.fp8.quantized import Quantized
from jaxserve.ops.quantized_linear import has_kernel


def describe_quantization(blueprint: Blueprint, backend: Backend) -> str:
    slices = [_slice(shape) for shape in blueprint.shapes if isinstance(shape, Quantized)]
    if not slices:
        return f"No product takes FP8 inputs, so all weights are held in {blueprint.dtype}."
    held = f"{len(slices)} weights are in FP8"
    left = sum(not has_kernel(backend, weight) for weight in slices)
    if left == len(slices):
        return f"{held}. Plain XLA dequantizes them for each product, which saves no time."
    if left:
        return f"{held}. The hopper kernels cannot take {left}, which plain XLA dequantizes."
    return f"{held}, and the hopper kernels multiply them."


def _slice(weight: Quantized) -> Quantized:
    """The shapes on one device."""
    return jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.sharding.shard_shape(x.shape), x.dtype), weight
    )
