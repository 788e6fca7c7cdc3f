"""A model's weights as a flat list of arrays: their shapes, and which tensors fill them.

Compiled programs take that list, which is cheaper to pass than a tree, and `bind` it inside.
A weight in FP8 is one entry of it, a `Quantized`.
"""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, Sharding
from jax.typing import DTypeLike

from jaxserve.models.decoder import Decoder
from jaxserve.models.layout import Part, Shape, Weight
from jaxserve.models.sharding import split
from jaxserve.models.spec import ModelConfig
from jaxserve.ops.fp8.quantized import FP8, MasterWeight, Quantized, quantize

# What DDP, TRL's value-head model, torch.compile, FSDP and activation checkpointing add to a name.
_WRAPPERS = re.compile(
    r"\b(module|pretrained_model|_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\."
)
_VALUE_HEADS = ("v_head.", "value_head.")
HEAD = "lm_head.weight"


def unwrapped(name: str) -> str:
    return _WRAPPERS.sub("", name)


class Blueprint:
    """A model's structure, and the shapes and sources of its weights."""

    def __init__(self, config: ModelConfig, dtype: DTypeLike, mesh: Mesh | None) -> None:
        self.config = config
        self.dtype = jnp.dtype(dtype)
        model = Decoder(config, mesh.size if mesh else 1)
        self.weights: list[Weight] = jax.tree.leaves(model)
        self._mesh = mesh
        in_layers = set(self._leaves_of(model.layers))
        self.shapes: list[Any] = [
            self._shape(weight, leaf in in_layers) for leaf, weight in enumerate(self.weights)
        ]
        # Each tensor's published name, with the leaf that it goes into and its place there.
        self.parts: dict[str, tuple[int, Part]] = {
            part.name: (leaf, part)
            for leaf, weight in enumerate(self.weights)
            for part in weight.parts
        }
        self.fills = [name for weight in self.weights for name in weight.fills]
        self._forms: dict[str, list[tuple[int, Part]]] = {}
        for leaf, weight in enumerate(self.weights):
            for part in weight.parts + weight.other_parts:
                self._forms.setdefault(part.name, []).append((leaf, part))
        self.embedding_name: str = model.embedding.weight.get_value().parts[0].name
        self.finishing_leaves = self._leaves_of(model.finishing_parts)
        self.trunk_leaves = self._leaves_of((model.embedding, model.layers))
        self._structure = jax.tree.structure(model)

    def _leaves_of(self, modules: Any) -> tuple[int, ...]:
        own = set(map(id, jax.tree.leaves(modules)))
        return tuple(leaf for leaf, weight in enumerate(self.weights) if id(weight) in own)

    def _shape(self, weight: Weight, is_in_layer: bool) -> jax.ShapeDtypeStruct | Quantized:
        def array(shape: Shape, dtype: DTypeLike, axis: int | None) -> jax.ShapeDtypeStruct:
            sharding = split(self._mesh, axis) if self._mesh else None
            return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)

        quantization = self.config.quantization
        if not (quantization and is_in_layer and quantization.covers(weight, self.config.renamed)):
            return array(weight.shape, self.dtype, weight.shard_axis)
        group = quantization.group(weight, self._mesh.size if self._mesh else 1)
        *outputs, inputs = weight.shape
        scales = array((-(-inputs // group), *outputs), jnp.float32, weight.scales_axis)
        return Quantized(array(weight.shape, FP8, weight.shard_axis), scales, group)

    def is_quantized(self, leaf: int) -> bool:
        return isinstance(self.shapes[leaf], Quantized)

    def sharding(self, leaf: int) -> Sharding | None:
        """That of the leaf's values."""
        shape = self.shapes[leaf]
        return (shape.values if self.is_quantized(leaf) else shape).sharding

    def as_stored(self, leaf: int, array: jax.Array) -> jax.Array | Quantized:
        """Quantizes a whole leaf on its devices, if it is one that is held in FP8."""
        if not self.is_quantized(leaf):
            return array
        # Waiting keeps unquantized leaves from piling up on the device.
        return jax.block_until_ready(_quantizer(self.shapes[leaf])(array))

    def as_trained(self, leaf: int, array: Any) -> Any:
        """Marks a trainer's leaf to be rounded as the engine's is, if that is held in FP8."""
        return MasterWeight(array, self.shapes[leaf].group) if self.is_quantized(leaf) else array

    def bind(self, leaves: Sequence[Any]) -> Decoder:
        return jax.tree.unflatten(self._structure, leaves)

    def published_name(self, name: str) -> str:
        """A tensor's name in the published checkpoints."""
        name = unwrapped(name)
        for other, published in self.config.renamed:
            if name.startswith(other):
                return published + name.removeprefix(other)
        return name

    def is_tied_head(self, name: str) -> bool:
        """Whether `name` is the output layer of a model that uses its embedding as one."""
        return self.config.tied_embeddings and self.published_name(name) == HEAD

    def is_tied(self, name: str) -> bool:
        """Whether `name` is either end of a tied table."""
        ends = (HEAD, self.embedding_name)
        return self.config.tied_embeddings and self.published_name(name) in ends

    def ignores(self, name: str) -> bool:
        """Whether a tensor cannot affect the logits: a buffer, a value head, an unused tower."""
        name = self.published_name(name)
        unused = _VALUE_HEADS + self.config.unused_prefixes
        return name.endswith("rotary_emb.inv_freq") or name.startswith(unused)

    def place(self, name: str, shape: Sequence[int]) -> tuple[int, Part]:
        """The leaf and the part that a tensor fills."""
        published = self.embedding_name if self.is_tied_head(name) else self.published_name(name)
        if published not in self._forms:
            raise ValueError(
                f"tensor {name!r} is not a weight of this {self.config.architecture}; "
                f"its names are those of Hugging Face, such as {self.embedding_name!r}"
            )
        forms = self._forms[published]
        for leaf, part in forms:
            if tuple(shape) == part.shape:
                return leaf, part
        wanted = " or ".join(str(part.shape) for _, part in forms)
        raise ValueError(
            f"tensor {name!r} has shape {tuple(shape)}, but the config calls for {wanted}"
        )


def build(config: ModelConfig, dtype: DTypeLike, mesh: Mesh | None = None) -> Blueprint:
    """Describe a model's weights, as divided over `mesh`. Nothing is allocated."""
    return Blueprint(config, dtype, mesh)


@functools.lru_cache(maxsize=32)
def _quantizer(shape: Quantized) -> Callable[[jax.Array], Quantized]:
    """Each device quantizes its own slice."""
    function = functools.partial(quantize, group=shape.group)
    if shape.values.sharding is None:
        return jax.jit(function)
    mesh = shape.values.sharding.mesh
    specs = jax.tree.map(lambda array: array.sharding.spec, shape)
    return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=specs.values, out_specs=specs))
