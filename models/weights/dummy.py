"""Random weights, for `load_format="dummy"`."""

import functools
import math
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding
from jax.typing import DTypeLike

from jaxserve.models.layout import Shape
from jaxserve.models.weights.blueprint import Blueprint


def dummy_weights(blueprint: Blueprint) -> list[Any]:
    """Weights drawn uniformly from ±0.001 on the device, as vLLM's are."""
    kinds = [(array.shape, blueprint.sharding(leaf)) for leaf, array in enumerate(blueprint.shapes)]

    def compile_for(kind: tuple[Shape, Sharding | None]) -> jax.stages.Compiled:
        shape, sharding = kind
        noise = functools.partial(_noise, shape, blueprint.dtype)
        return jax.jit(noise, out_shardings=sharding).lower(np.uint32(0)).compile()

    distinct = list(dict.fromkeys(kinds))
    with ThreadPoolExecutor() as pool:
        programs = dict(zip(distinct, pool.map(compile_for, distinct), strict=True))
    return [
        blueprint.as_stored(leaf, programs[kind](np.uint32(leaf + 1)))
        for leaf, kind in enumerate(kinds)
    ]


def _noise(shape: Shape, dtype: DTypeLike, seed: jax.Array) -> jax.Array:
    # A hash of each element's index is one small kernel with no temporary, unlike `jax.random`.
    bits = jax.lax.iota(jnp.uint32, math.prod(shape)) + seed * np.uint32(0x9E3779B9)
    for multiplier in (0x85EBCA6B, 0xC2B2AE35):
        bits = (bits ^ (bits >> 16)) * np.uint32(multiplier)
    return (bits.astype(jnp.float32) * (0.002 / 2**32) - 0.001).astype(dtype).reshape(shape)
