"""A model's weights as a flat list of arrays: their shapes, and where their values come from.

Compiled programs take that list, which is cheaper to pass than a tree, and `bind` it inside.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, Sharding
from jax.typing import DTypeLike

from jaxserve.models.decoder import Decoder
from jaxserve.models.sharding import split, to_devices
from jaxserve.models.spec import ModelConfig
from jaxserve.models.weights.layout import Part, Shape, Weight

# transformers 5 holds Qwen-VL's modules under other names than the published checkpoints have.
_RENAMED = {"model.language_model.": "model.", "model.visual.": "visual."}
_HEAD = "lm_head.weight"


class Blueprint:
    """A model's structure, and the shapes and sources of its weights."""

    def __init__(self, config: ModelConfig, dtype: DTypeLike, mesh: Mesh | None) -> None:
        self.config = config
        self.dtype = jnp.dtype(dtype)
        model = Decoder(config, mesh.size if mesh else 1)
        self.weights: list[Weight] = jax.tree.leaves(model)
        self.shapes: list[jax.ShapeDtypeStruct] = []
        for weight in self.weights:
            sharding = split(mesh, weight.shard_axis) if mesh else None
            self.shapes.append(jax.ShapeDtypeStruct(weight.shape, self.dtype, sharding=sharding))
        # Each tensor's published name, with the leaf that it goes into and its place there.
        self.parts: dict[str, tuple[int, Part]] = {
            part.name: (leaf, part)
            for leaf, weight in enumerate(self.weights)
            for part in weight.parts
        }
        self.embedding_name: str = model.embedding.weight.get_value().parts[0].name
        self._structure = jax.tree.structure(model)

    def bind(self, leaves: Sequence[Any]) -> Decoder:
        return jax.tree.unflatten(self._structure, leaves)

    def is_tied_head(self, name: str) -> bool:
        """Whether `name` is the output layer of a model that uses its embedding as one."""
        return name == _HEAD and self.config.tied_embeddings

    def locate(self, name: str, shape: Sequence[int]) -> tuple[int, Part] | None:
        """The leaf and part that a tensor fills; None for a buffer that we compute ourselves."""
        if name.endswith("rotary_emb.inv_freq"):
            return None
        published = self.embedding_name if self.is_tied_head(name) else name
        for new, old in _RENAMED.items():
            if published.startswith(new):
                published = old + published.removeprefix(new)
        if published not in self.parts:
            raise ValueError(
                f"tensor {name!r} is not a weight of this {self.config.architecture}; "
                f"its names are those of Hugging Face, such as {self.embedding_name!r}"
            )
        leaf, part = self.parts[published]
        if tuple(shape) != part.shape:
            raise ValueError(
                f"tensor {name!r} has shape {tuple(shape)}, but the config calls for {part.shape}"
            )
        return leaf, part


def build(config: ModelConfig, dtype: DTypeLike, mesh: Mesh | None = None) -> Blueprint:
    """Describe a model's weights, as divided over `mesh`. Nothing is allocated."""
    return Blueprint(config, dtype, mesh)


def load(blueprint: Blueprint, tensors: Iterable[tuple[str, np.ndarray]]) -> list[jax.Array]:
    """Fill every weight exactly once. A weight leaves the host as soon as its parts are in."""
    missing = dict.fromkeys(blueprint.parts)
    unfinished: dict[int, np.ndarray] = {}
    leaves: dict[int, jax.Array] = {}
    tied_head = None

    def fill(leaf: int, part: Part, tensor: np.ndarray) -> None:
        weight = blueprint.weights[leaf]
        if leaf not in unfinished:
            unfinished[leaf] = np.empty(weight.shape, blueprint.dtype)
        unfinished[leaf][part.index] = part.to_block(tensor)
        del missing[part.name]
        if not any(other.name in missing for other in weight.parts):
            leaves[leaf] = to_devices(unfinished.pop(leaf), blueprint.shapes[leaf].sharding)

    for name, tensor in tensors:
        found = blueprint.locate(name, tensor.shape)
        if found is None:
            continue
        leaf, part = found
        if not jnp.issubdtype(tensor.dtype, jnp.floating) or tensor.dtype.itemsize < 2:
            raise ValueError(f"tensor {name!r} is {tensor.dtype}; quantization is not supported")
        if blueprint.is_tied_head(name):
            tied_head = tensor
        elif part.name in missing:
            fill(leaf, part, tensor)
        else:
            raise ValueError(f"tensor {name!r} is in the checkpoint twice")

    if tied_head is not None:
        leaf, part = blueprint.parts[blueprint.embedding_name]
        if part.name in missing:
            fill(leaf, part, tied_head)
        elif not _holds(leaves[leaf], tied_head):
            raise ValueError(
                f"tensor {_HEAD!r} differs from {part.name!r} although tie_word_embeddings is "
                "true; if it was trained apart, set that to false in config.json"
            )
    if missing:
        more = f" and {len(missing) - 5} more" if len(missing) > 5 else ""
        raise ValueError(f"the checkpoint lacks {', '.join(list(missing)[:5])}{more}")
    return [leaves[leaf] for leaf in range(len(blueprint.weights))]


def _holds(weight: jax.Array, tensor: np.ndarray) -> bool:
    """Whether this process's shards of `weight` have the values of `tensor`."""
    return all(
        np.array_equal(shard.data, tensor[shard.index].astype(weight.dtype))
        for shard in weight.addressable_shards
    )


def dummy(blueprint: Blueprint) -> list[jax.Array]:
    """Weights drawn uniformly from ±0.001 on the device, as vLLM's `load_format="dummy"` has."""
    kinds = [(leaf.shape, leaf.sharding) for leaf in blueprint.shapes]

    def compile_for(kind: tuple[Shape, Sharding | None]) -> jax.stages.Compiled:
        shape, sharding = kind
        noise = functools.partial(_noise, shape, blueprint.dtype)
        return jax.jit(noise, out_shardings=sharding).lower(np.uint32(0)).compile()

    distinct = list(dict.fromkeys(kinds))
    with ThreadPoolExecutor() as pool:
        programs = dict(zip(distinct, pool.map(compile_for, distinct), strict=True))
    return [programs[kind](np.uint32(seed)) for seed, kind in enumerate(kinds, start=1)]


def _noise(shape: Shape, dtype: DTypeLike, seed: jax.Array) -> jax.Array:
    # A hash of each element's index is one small kernel with no temporary, unlike `jax.random`.
    bits = jax.lax.iota(jnp.uint32, math.prod(shape)) + seed * np.uint32(0x9E3779B9)
    for multiplier in (0x85EBCA6B, 0xC2B2AE35):
        bits = (bits ^ (bits >> 16)) * np.uint32(multiplier)
    return (bits.astype(jnp.float32) * (0.002 / 2**32) - 0.001).astype(dtype).reshape(shape)
