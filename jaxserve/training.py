"""The engine's own model as a differentiable function, so that a trainer needs no second one."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxserve.models.config import ModelConfig
from jaxserve.models.decoder import Decoder, Layer
from jaxserve.models.layers import project
from jaxserve.models.weights.blueprint import build
from jaxserve.models.weights.layout import Weight
from jaxserve.ops.sampling.logprobs import scan_rows

__all__ = ["token_logprobs"]


@partial(jax.jit, static_argnames=("config", "dtype", "chunk_size"))
def token_logprobs(
    config: ModelConfig,
    weights: Mapping[str, ArrayLike],
    tokens: ArrayLike,  # [batch, length], padded on the right with any ids
    *,
    temperature: ArrayLike = 1.0,
    dtype: DTypeLike | None = None,
    chunk_size: int = 1024,
) -> Array:  # [batch, length] float32
    """The logprob of each token given those before it. The first column is zero.

    `config` is `LLM.model_config`, and `weights` is like `LLM.get_weights()`. The arithmetic is in
    `dtype`, by default that of the weights. Logits exist for `chunk_size` tokens at a time and
    activations for one layer at a time: the backward pass computes them again.
    """
    tokens = jnp.asarray(tokens)
    if tokens.ndim != 2 or not tokens.size or not jnp.issubdtype(tokens.dtype, jnp.integer):
        raise ValueError(f"tokens must be [batch, length] ids, not {tokens.dtype}{tokens.shape}")
    if chunk_size < 1:
        raise ValueError(f"chunk_size must be at least 1, not {chunk_size}")
    if config.sliding_window is not None and tokens.shape[1] > config.sliding_window:
        raise ValueError(
            f"tokens has rows of {tokens.shape[1]}, longer than the model's sliding_window of "
            f"{config.sliding_window}, and sliding attention is not supported"
        )
    given = _bind(config, weights)
    head = (given.embedding if given.head is None else given.head).get_value()
    dtype = jnp.dtype(head.dtype if dtype is None else dtype)
    model: Decoder = jax.tree.map(lambda leaf: leaf.astype(dtype), given)

    batch, length = tokens.shape
    positions = jnp.tile(jnp.arange(length), (config.position_axes, batch))
    rotation = model.rotation(positions)
    attend = jax.tree_util.Partial(partial(_causal_attention, length, chunk_size))

    def through(x: Array, layer: Layer) -> tuple[Array, None]:
        return layer.feed_forward(layer.attention(x, rotation, None, attend)[0]), None

    # Lookups and logits use the tables as given, so that their gradients add up in that precision.
    def chosen(x: Array, following: Array) -> Array:
        logits = project(x, head.astype(dtype), dtype=jnp.float32) / temperature
        picked = jnp.take_along_axis(logits, following[:, None], axis=1, mode="clip")[:, 0]
        return picked - jax.nn.logsumexp(logits, axis=1)

    layers = jax.tree.map(lambda *leaves: jnp.stack(leaves), *model.layers)
    x, _ = jax.lax.scan(jax.checkpoint(through), given.embed(tokens.ravel()).astype(dtype), layers)
    chunk = min(chunk_size, tokens.size)
    x, following = (_padded(rows, chunk) for rows in (model.norm(x), jnp.roll(tokens.ravel(), -1)))
    scores = scan_rows(jax.checkpoint(chosen), x, following, chunk)[: tokens.size]
    return jnp.pad(scores.reshape(batch, length)[:, :-1], ((0, 0), (1, 0)))


def _bind(config: ModelConfig, tensors: Mapping[str, Any]) -> Decoder:
    """Joins tensors into the model's fused weights. The vision tower is left out."""
    blueprint, blocks = build(config, jnp.float32), {}
    for name, tensor in tensors.items():
        if place := blueprint.locate(name, tensor.shape):
            if place[1].name in blocks:
                raise ValueError(f"tensor {name!r} is a second copy of a weight; leave it out")
            blocks[place[1].name] = tensor.reshape(place[1].block)
    tower = set(jax.tree.leaves(blueprint.bind(blueprint.weights).vision))

    def joined(weight: Weight) -> Array:
        if lacking := [part.name for part in weight.parts if part.name not in blocks]:
            raise ValueError(f"weights lacks {lacking[0]}")
        axis = next((axis for axis, at in enumerate(weight.parts[-1].start) if at), 0)
        return jnp.concatenate([blocks[part.name] for part in weight.parts], axis)

    return blueprint.bind([None if w in tower else joined(w) for w in blueprint.weights])


def _causal_attention(
    length: int,
    chunk_size: int,
    q: Array,  # [batch * length, kv_heads, group, head_dim]
    k: Array,  # [batch * length, kv_heads, head_dim]
    v: Array,
    cache: None,
) -> tuple[Array, None]:
    """Dense attention, for `chunk_size` positions of each sequence at a time."""
    queries, k, v = (x.reshape(-1, length, *x.shape[1:]) for x in (q, k, v))
    product = partial(jnp.einsum, precision="highest" if q.dtype == jnp.float32 else None)

    def one_position(arguments: tuple[Array, Array]) -> Array:
        position, query = arguments
        scores = product("bhgd,bkhd->bhgk", query, k, preferred_element_type=jnp.float32)
        scores = jnp.where(jnp.arange(length) <= position, scores * q.shape[-1] ** -0.5, -jnp.inf)
        return product("bhgk,bkhd->bhgd", jax.nn.softmax(scores).astype(v.dtype), v)

    by_position = jnp.arange(length), queries.swapaxes(0, 1)
    mixed = jax.lax.map(jax.checkpoint(one_position), by_position, batch_size=chunk_size)
    return mixed.swapaxes(0, 1).reshape(q.shape), cache


def _padded(rows: Array, multiple: int) -> Array:
    return jnp.pad(rows, [(0, -len(rows) % multiple)] + [(0, 0)] * (rows.ndim - 1))
