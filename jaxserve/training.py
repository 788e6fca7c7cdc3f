"""The engine's own model as a differentiable function, so that a trainer needs no second one."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxserve.models.context import Context
from jaxserve.models.decoder import Decoder, Layer
from jaxserve.models.layout import Weight
from jaxserve.models.spec import ModelConfig
from jaxserve.models.weights.blueprint import build
from jaxserve.ops.attention.qkv import QKV
from jaxserve.ops.delta.whole import WholeDelta
from jaxserve.ops.sampling.logprobs import scan_rows

__all__ = ["token_logprobs"]

Module = TypeVar("Module")


@partial(jax.jit, static_argnames=("config", "dtype", "chunk_size"))
def token_logprobs(
    config: ModelConfig,
    weights: Mapping[str, ArrayLike],
    tokens: ArrayLike,  # [batch, length], padded on the right with any ids
    *,
    temperature: ArrayLike = 1.0,
    dtype: DTypeLike | None = None,
    chunk_size: int = 1024,
    routed_experts: ArrayLike | None = None,  # [batch, length - 1, layers, top_k]
) -> Array:  # [batch, length] float32
    """The logprob of each token given those before it. The first column is zero.

    `config` is `LLM.model_config`, and `weights` is like `LLM.get_weights()`. The arithmetic is in
    `dtype`, by default that of the weights. Logits exist for `chunk_size` tokens at a time and
    activations for one layer at a time: the backward pass computes them again.

    `routed_experts` replaces the routers' choices, except where it is negative. The experts' shares
    still come from the routers, which so get their gradients.
    """
    tokens = jnp.asarray(tokens)
    if tokens.ndim != 2 or not tokens.size or not jnp.issubdtype(tokens.dtype, jnp.integer):
        raise ValueError(f"tokens must be [batch, length] ids, not {tokens.dtype}{tokens.shape}")
    if chunk_size < 1:
        raise ValueError(f"chunk_size must be at least 1, not {chunk_size}")
    replayed: Sequence[Array | None] = [None] * config.num_layers
    if routed_experts is not None:
        replayed = _by_layer(config, routed_experts, tokens.shape)
    given = _bind(config, weights)
    dtype = jnp.dtype(given.head.weight.get_value().dtype if dtype is None else dtype)
    model = _cast(given, dtype)

    batch, length = tokens.shape
    flat = tokens.ravel()
    positions = jnp.tile(jnp.arange(length), (config.position_axes, batch))
    attend = _CausalAttention(length, chunk_size)
    context = Context(rotations=model.rotations(positions), attend=attend, recur=WholeDelta(length))

    def run_layer(x: Array, inputs: tuple[Layer, Array | None]) -> tuple[Array, None]:
        layer, experts = inputs
        x, _ = layer.mix(x, None, context)
        x, _ = layer.feed_forward(x, context, experts)
        return x, None

    def score_chunk(x: Array, targets: Array) -> Array:
        # The head is cast for each chunk, so that its gradients add up in the given precision.
        logits = _cast(given.head, dtype)(x, context, dtype=jnp.float32) / temperature
        chosen = jnp.take_along_axis(logits, targets[:, None], axis=1, mode="clip")[:, 0]
        return chosen - jax.nn.logsumexp(logits, axis=1)

    # Rows are cast after the lookup, so that their gradients add up in the given precision.
    x = given.embed(flat, context).astype(dtype)
    inputs = zip(model.layers, replayed, strict=True)
    for _, alike in itertools.groupby(inputs, jax.tree.structure):
        layers = jax.tree.map(lambda *leaves: jnp.stack(leaves), *alike)
        x, _ = jax.lax.scan(jax.checkpoint(run_layer), x, layers)

    chunk = min(chunk_size, tokens.size)
    x = _padded(model.norm(x), chunk)
    targets = _padded(jnp.roll(flat, -1), chunk)
    scores = scan_rows(jax.checkpoint(score_chunk), x, targets, chunk)
    scores = scores[: tokens.size].reshape(batch, length)
    return jnp.pad(scores[:, :-1], ((0, 0), (1, 0)))


def _by_layer(config: ModelConfig, routed: ArrayLike, shape: tuple[int, ...]) -> list[Array]:
    """Each layer's [batch * length, top_k]. The last token predicts nothing, so it has none."""
    if config.experts is None:
        raise ValueError(f"routed_experts was given, but this {config.architecture} has no experts")
    routed = jnp.asarray(routed)
    wanted = (shape[0], shape[1] - 1, config.num_layers, config.experts.top_k)
    if routed.shape != wanted or not jnp.issubdtype(routed.dtype, jnp.integer):
        raise ValueError(
            f"routed_experts must be [batch, length - 1, layers, top_k] = {wanted} integers, "
            f"not {routed.dtype}{routed.shape}"
        )
    padded = jnp.pad(routed.astype(jnp.int32), ((0, 0), (0, 1), (0, 0), (0, 0)))
    return list(padded.reshape(-1, *wanted[2:]).swapaxes(0, 1))


def _bind(config: ModelConfig, tensors: Mapping[str, Any]) -> Decoder:
    """Joins tensors into the model's fused weights. The vision tower is left out."""
    blueprint = build(config, jnp.float32)
    blocks = {}
    filled: set[str] = set()
    for name, tensor in tensors.items():
        if blueprint.ignores(name):
            continue
        _, part = blueprint.place(name, tensor.shape)
        if not filled.isdisjoint(part.fills):
            raise ValueError(f"tensor {name!r} is a second copy of a weight; leave it out")
        filled.update(part.fills)
        blocks[part.name] = part.to_block(tensor)
    tower = set(jax.tree.leaves(blueprint.bind(blueprint.weights).vision))

    def join(weight: Weight) -> Array | None:
        if weight in tower:
            return None
        for name in weight.fills:
            if name not in filled:
                raise ValueError(f"weights lacks {name}")
        names = [part.name for part in weight.parts]
        if names[0] not in blocks:  # A stack of experts has come as a tensor for each.
            names = weight.fills
        joined = jnp.concatenate([blocks[name] for name in names], weight.fused_axis)
        return joined.reshape(weight.shape)

    return blueprint.bind([join(weight) for weight in blueprint.weights])


@jax.tree_util.register_static
@dataclass(frozen=True)
class _CausalAttention:
    """Dense attention within sequences of `length` tokens, for `chunk_size` positions at a time."""

    length: int
    chunk_size: int

    def __call__(self, qkv: QKV, cache: None, window: int | None) -> tuple[Array, None]:
        length = self.length
        # q is [batch, length, kv_heads, group, head_dim], and k and v have no group.
        q, k, v = (x.reshape(-1, length, *x.shape[1:]) for x in qkv.split())
        scale = q.shape[-1] ** -0.5
        einsum = partial(jnp.einsum, precision="highest" if q.dtype == jnp.float32 else None)
        chunk = math.ceil(length / math.ceil(length / self.chunk_size))  # even, to pad little
        reach = length if window is None else min(length, chunk + window - 1)

        def attend_from(arguments: tuple[Array, Array]) -> Array:
            start, queries = arguments
            first = jnp.clip(start + chunk - reach, 0, length - reach)
            keys, values = (jax.lax.dynamic_slice_in_dim(x, first, reach, axis=1) for x in (k, v))
            # Padding stands at the last position, so that it too sees a key.
            positions = jnp.minimum(start + jnp.arange(chunk), length - 1)
            distance = positions[:, None] - (first + jnp.arange(reach))
            is_seen = (distance >= 0) & (distance < (window or length))
            scores = einsum("qbhgd,bkhd->bhgqk", queries, keys, preferred_element_type=jnp.float32)
            weights = jax.nn.softmax(jnp.where(is_seen, scores * scale, -jnp.inf))
            return einsum("bhgqk,bkhd->qbhgd", weights.astype(v.dtype), values)

        by_position = _padded(q.swapaxes(0, 1), chunk)
        chunks = by_position.reshape(-1, chunk, *by_position.shape[1:])
        mixed = jax.lax.map(jax.checkpoint(attend_from), (jnp.arange(0, length, chunk), chunks))
        mixed = mixed.reshape(by_position.shape)[:length]
        return mixed.swapaxes(0, 1).reshape(-1, *q.shape[2:]), cache


def _cast(module: Module, dtype: DTypeLike) -> Module:
    return jax.tree.map(lambda leaf: leaf.astype(dtype), module)


def _padded(rows: Array, multiple: int) -> Array:
    return jnp.pad(rows, [(0, -len(rows) % multiple)] + [(0, 0)] * (rows.ndim - 1))
