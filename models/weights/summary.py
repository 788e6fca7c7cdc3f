"""What the start-up log says of a quantized model."""

from jaxserve.models.weights.blueprint import Blueprint
from jaxserve.ops.backend import Backend
from jaxserve.ops.fp8.quantized import Quantized


def describe_quantization(blueprint: Blueprint, backend: Backend) -> str:
    count = sum(isinstance(shape, Quantized) for shape in blueprint.shapes)
    if not count:
        return f"No product takes FP8 inputs, so all weights are held in {blueprint.dtype}."
    return f"{count} weights are in FP8, and plain XLA dequantizes them for each product."
