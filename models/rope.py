"""A checkpoint's rotary settings, and the frequencies that they stand for."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True, order=True)  # ordered, so that it can be a key in a pytree
class RopeConfig:
    frequencies: tuple[float, ...]  # radians per position, for each pair of a head's features
    sections: tuple[int, ...]  # how many of them follow each position axis
    scale: float  # YaRN's attention factor, which multiplies the queries and the keys
    max_positions: int
    interleaved: bool = False  # whether the axes take turns, and do not each have a run

    @classmethod
    def from_dict(
        cls, text: Mapping[str, Any], head_dim: int, interleaved: bool = False
    ) -> "RopeConfig":
        """Read `rope_theta` with `rope_scaling`, or transformers 5's `rope_parameters`."""
        given = text.get("rope_scaling") or text.get("rope_parameters") or {}
        trained = text["max_position_embeddings"]
        rope = {
            "rope_type": given.get("type", "default"),
            "rope_theta": text["rope_theta"],
            "partial_rotary_factor": text.get("partial_rotary_factor") or 1,
            "original_max_position_embeddings": trained,
            "mrope_section": text.get("mrope_section", [head_dim // 2]),
            **{key: value for key, value in given.items() if value is not None},
        }
        if rope["rope_theta"] is None:
            raise ValueError("rope_theta must be a number above 0; got None")
        _check_supported(rope, head_dim, interleaved)

        frequencies = plain_frequencies(rope["rope_theta"], head_dim)
        scale = 1.0
        max_positions = trained
        try:
            if rope["rope_type"] == "linear":
                frequencies = frequencies / rope["factor"]
                max_positions = trained * rope["factor"]
            elif rope["rope_type"] == "llama3":
                frequencies = _slow_down(frequencies, rope["factor"], _llama3(frequencies, rope))
            elif rope["rope_type"] == "yarn":
                original = rope["original_max_position_embeddings"]
                factor = rope.get("factor", trained / original)
                frequencies = _slow_down(frequencies, factor, _yarn(head_dim, rope))
                scale = _yarn_scale(factor, rope)
                max_positions = max(trained, original * factor)
        except KeyError as error:
            raise ValueError(f"rope_type={rope['rope_type']!r} needs the field {error}") from None
        return cls(
            frequencies=tuple(frequencies.tolist()),
            sections=tuple(rope["mrope_section"]),
            scale=scale,
            max_positions=int(max_positions),
            interleaved=interleaved,
        )


def plain_frequencies(theta: float, width: int) -> np.ndarray:
    # In float32, as in training: a long context magnifies even the rounding of these.
    return 1 / np.float32(theta) ** (np.arange(0, width, 2, dtype=np.float32) / width)


def _check_supported(rope: Mapping[str, Any], head_dim: int, interleaved: bool) -> None:
    if rope["rope_type"] not in ("default", "mrope", "linear", "llama3", "yarn"):
        raise ValueError(
            f"rope_type={rope['rope_type']!r} is not supported; "
            "use a checkpoint with default, linear, llama3 or yarn rope"
        )
    if rope["partial_rotary_factor"] != 1:
        raise ValueError(f"partial_rotary_factor={rope['partial_rotary_factor']} is not supported")
    if rope.get("mrope_interleaved") and not interleaved:
        raise ValueError("mrope_interleaved=True is not supported for this architecture")
    if interleaved and len(rope["mrope_section"]) != 3:
        raise ValueError(f"mrope_section={rope['mrope_section']} must have 3 entries")
    nested = [key for key, value in rope.items() if isinstance(value, Mapping)]
    if nested:
        raise ValueError(f"rope_parameters that differ by layer type ({nested}) are not supported")
    if sum(rope["mrope_section"]) != head_dim // 2:
        raise ValueError(
            f"mrope_section={rope['mrope_section']} must add up to {head_dim // 2}, half a head"
        )


def _slow_down(frequencies: np.ndarray, factor: float, share: np.ndarray) -> np.ndarray:
    """Move each frequency its `share` of the way to being `factor` times slower."""
    share = np.clip(share, 0, 1).astype(np.float32)
    return frequencies * (1 - share) + frequencies / factor * share


def _llama3(frequencies: np.ndarray, rope: Mapping[str, Any]) -> np.ndarray:
    """Slow the pairs that turned only a few times over the original context."""
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    low = rope["low_freq_factor"]
    high = rope["high_freq_factor"]
    return (high - turns) / max(high - low, 1e-9)


def _yarn(head_dim: int, rope: Mapping[str, Any]) -> np.ndarray:
    """The same idea, with a ramp that is linear in the pair's index."""

    def pair_that_turns(times: float) -> float:
        period = rope["original_max_position_embeddings"] / (2 * math.pi * times)
        return head_dim / 2 * math.log(period, rope["rope_theta"])

    first = pair_that_turns(rope.get("beta_fast") or 32)
    last = pair_that_turns(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        first = math.floor(first)
        last = math.ceil(last)
    first = max(first, 0)
    last = min(last, head_dim - 1)
    return (np.arange(head_dim // 2) - first) / (last - first or 0.001)


def _yarn_scale(factor: float, rope: Mapping[str, Any]) -> float:
    if "attention_factor" in rope:
        return rope["attention_factor"]
    growth = 0.1 * math.log(max(factor, 1))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return (1 + growth * rope["mscale"]) / (1 + growth * rope["mscale_all_dim"])
    return 1 + growth
