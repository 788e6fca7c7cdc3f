"""The programs that run the vision tower, and hand a step the image features that it needs."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct

from jaxserve.models.towers.patches import Patches, blank_patches
from jaxserve.models.weights.blueprint import Blueprint
from jaxserve.ops.attention.vision import MAX_SCORES
from jaxserve.runtime.geometry import Geometry
from jaxserve.runtime.programs.program import Program
from jaxserve.runtime.programs.state import ints
from jaxserve.vision.config import ImageConfig


def vision_programs(geometry: Geometry, blueprint: Blueprint) -> Iterator[Program]:
    images = geometry.images
    if not images or not geometry.image_buckets:
        return
    for size in reversed(geometry.image_buckets):
        blank = blank_patches(images.tower, size), np.zeros(size, np.int32)
        yield Program(
            "tower",
            size,
            partial(tower, blueprint, images),
            inputs=jax.tree.map(lambda x: ShapeDtypeStruct(x.shape, x.dtype), blank),
            reads=("weights",),
            updates=("image_features",),
        )
    yield Program(
        "gather_features",
        geometry.max_tokens,
        gather_features,
        inputs=(ints(geometry.max_tokens),),
        reads=("image_features",),
        updates=("hidden", "deepstack"),
    )


def tower(
    blueprint: Blueprint,
    images: ImageConfig,
    weights: list[Array],
    features: Array,
    patches: Patches,
    targets: Array,
) -> tuple[Array, None]:
    """Encodes one image into the rows `targets` [tokens] of `features`."""
    vision = blueprint.bind(weights).vision
    assert vision is not None
    encoded = vision(patches, images.gain, images.offset)
    return features.at[targets].set(encoded, mode="drop"), None


def gather_features(
    features: Array, hidden: Array, deepstack: list[Array], sources: Array
) -> tuple[Array, list[Array], None]:
    """Row t of each buffer becomes its part of `features[sources[t]]`, unless that is negative."""
    rows = jnp.take(features, sources, axis=0, mode="clip")
    parts = jnp.split(rows, 1 + len(deepstack), axis=1) if deepstack else [rows]
    hidden, *deepstack = (
        jnp.where(sources[:, None] >= 0, part, buffer)
        for part, buffer in zip(parts, [hidden, *deepstack], strict=True)
    )
    return hidden, deepstack, None


def estimate_tower_workspace(geometry: Geometry) -> int:
    """A first guess, which the memory plan checks against the compiled programs."""
    if not geometry.images or not geometry.image_buckets:
        return 0
    config = geometry.images.tower
    size = geometry.dtype.itemsize
    mlp = (3 * config.intermediate_size + 4 * config.hidden_size) * size
    keys_in_reach = 3 * (config.window_size or 0) ** 2 * config.patches_per_token
    attention = 14 * config.hidden_size * size + 8 * config.num_heads * keys_in_reach
    patches = geometry.image_buckets[-1] * config.patches_per_token
    return patches * max(mlp, attention) + 10 * min(MAX_SCORES, config.num_heads * patches**2)
