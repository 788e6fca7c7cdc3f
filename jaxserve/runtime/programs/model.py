"""The programs that run the model, and the buffers that they keep on the device."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct

from jaxserve.models.context import Cache, Context, ImageFeatures
from jaxserve.models.decoder import Decoder
from jaxserve.models.sharding import split
from jaxserve.models.spec import BufferSpec
from jaxserve.models.weights.blueprint import Blueprint
from jaxserve.ops.attention import kv
from jaxserve.ops.attention.paged import PagedAttention
from jaxserve.ops.sampling.logits import Logits
from jaxserve.ops.sampling.logprobs import logprob_table, scan_rows
from jaxserve.runtime.executor import Program
from jaxserve.runtime.geometry import Geometry
from jaxserve.runtime.layouts import draws_layout, tokens_layout

Weights = list[Array]


def buffer_shapes(geometry: Geometry, blueprint: Blueprint) -> dict[str, Any]:
    """Devices divide the weights and the KV heads. Each has the whole of the other buffers."""
    model, mesh = geometry.model, geometry.mesh

    def cache_shape(buffer: BufferSpec) -> ShapeDtypeStruct:
        shape = buffer.shape(geometry.pages, mesh.size)
        return ShapeDtypeStruct(shape, buffer.dtype, sharding=split(mesh, buffer.shard_axis))

    return {
        "weights": blueprint.shapes,
        "kv": [tuple(map(cache_shape, cache.buffers)) for cache in geometry.caches],
        # Token ids are paged like keys, so the history behind the penalties follows every fork.
        "history": ShapeDtypeStruct((geometry.pages, geometry.page_size), jnp.int32),
        "hidden": ShapeDtypeStruct((geometry.max_tokens, model.hidden_size), geometry.dtype),
        "drawn": ShapeDtypeStruct((geometry.row_buckets[-1],), jnp.int32),
    }


def model_programs(geometry: Geometry, blueprint: Blueprint) -> Iterator[Program]:
    for size in reversed(geometry.token_buckets):
        yield Program(
            "forward",
            size,
            partial(forward, geometry, blueprint, size),
            inputs=(tokens_layout(geometry, size).shape,),
            reads=("weights", "drawn"),
            updates=("kv", "history", "hidden"),
        )
    for size in geometry.row_buckets:
        pairs = ShapeDtypeStruct((2, size), jnp.int32)
        yield Program("copy", size, copy, (pairs,), updates=("kv", "history"))
        draws = draws_layout(size).shape
        yield Program("head", size, partial(head, blueprint, size), (draws,), ("weights", "hidden"))
    for size in geometry.score_buckets:
        pairs = ShapeDtypeStruct((2, size), jnp.int32)
        for top in {min(1, geometry.max_logprobs), geometry.max_logprobs}:
            function = partial(score, blueprint, top, min(size, geometry.score_chunk))
            yield Program(f"score_top{top}", size, function, (pairs,), ("weights", "hidden"))


def forward(
    geometry: Geometry,
    blueprint: Blueprint,
    size: int,
    weights: Weights,
    drawn: Array,
    caches: list[Cache],
    history: Array,
    hidden: Array,
    packed: Array,
) -> tuple[list[Array], Array, Array, None]:
    """Runs `size` tokens through the model, into the pages and the first rows of `hidden`."""
    model, batch = blueprint.bind(weights), tokens_layout(geometry, size).read(packed)
    tokens = resolve(batch.tokens, drawn)
    history = record(history, batch.slots, tokens)
    images = ImageFeatures(hidden[:size], batch.is_image > 0) if geometry.model.vision else None
    context = paged_context(geometry, model, batch, images)
    x, caches = model.trunk(model.embed(tokens, context), caches, context)
    # Not `.at[:size]`, which crashes jaxlib 0.11's partitioner when that is all of `hidden`.
    return caches, history, jax.lax.dynamic_update_slice(hidden, x, (0, 0)), None


def paged_context(
    geometry: Geometry, model: Decoder, batch: SimpleNamespace, images: ImageFeatures | None = None
) -> Context:
    """Attention over the pages, and the fastest kernels that the device has."""
    kernel = geometry.attention(len(batch.slots))
    attend = PagedAttention(kernel, batch.slots, batch.table, batch.work)
    return Context(geometry.backend, model.rotation(batch.positions), attend, images)


def record(history: Array, slots: Array, tokens: Array) -> Array:
    """Writes token ids into the slots that take their keys and values."""
    return history.ravel().at[slots].set(tokens, mode="drop").reshape(history.shape)


def resolve(tokens: Array, drawn: Array) -> Array:
    """Fills in the tokens that the host had not seen when it planned this step."""
    unseen = jnp.take(drawn, -1 - tokens, mode="clip")
    # A failed draw is negative. Its request is about to end, and any token will do until then.
    return jnp.where(tokens < 0, jnp.maximum(unseen, 0), tokens)


def copy(caches: list[Cache], history: Array, pairs: Array) -> tuple[list[Cache], Array, None]:
    """Copy-on-write, for `pairs` [2, copies] of source and target pages."""
    sources, targets = pairs
    history = history.at[targets].set(history[sources], mode="drop")
    return jax.tree.map(lambda pages: _copy_layer(pages, sources, targets), caches), history, None


_copy_layer = jax.jit(kv.copy)  # traced once for all layers


def head(
    blueprint: Blueprint, size: int, weights: Weights, hidden: Array, packed: Array
) -> tuple[tuple[Logits, Array]]:
    """The logits of the rows that draw a token, and their reach before any filter."""
    model, draws = blueprint.bind(weights), draws_layout(size).read(packed)
    x = model.finish(jnp.take(hidden, draws.hidden_row, axis=0, mode="clip"), Context())
    logits = model.logits(x, Context())
    return ((Logits.of(logits), jnp.full(size, jnp.inf, jnp.float32)),)


def score(
    blueprint: Blueprint, top: int, chunk: int, weights: Weights, hidden: Array, pairs: Array
) -> tuple[Array]:
    """Prompt logprobs, for `pairs` [2, positions] of a hidden row and the token that follows it."""
    model, (rows, tokens) = blueprint.bind(weights), pairs

    def table(x: Array, tokens: Array) -> Array:
        return logprob_table(Logits.of(model.logits(x, Context())), tokens, top)

    x = model.finish(jnp.take(hidden, rows, axis=0, mode="clip"), Context())
    return (scan_rows(table, x, tokens, chunk),)
