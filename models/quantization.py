"""How a model's weights are quantized."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Quantization:
    """FP8 weights and activations."""
