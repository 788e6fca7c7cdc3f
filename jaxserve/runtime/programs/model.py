"""The programs that run the model's layers and score prompts."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxserve.models.context import Cache, Context, ImageFeatures
from jaxserve.models.weights.adapter_layout import AdapterLayout
from jaxserve.ops.attention.paged import PagedAttention, Places
from jaxserve.ops.backend import XLA
from jaxserve.ops.delta.runs import Runs
from jaxserve.ops.delta.stateful import StatefulDelta
from jaxserve.ops.sampling.logits import Logits
from jaxserve.ops.sampling.logprobs import logprob_table, scan_rows
from jaxserve.runtime.geometry import Geometry
from jaxserve.runtime.programs.adapters import adapters_of, finishing_context
from jaxserve.runtime.programs.drafts import catch_up
from jaxserve.runtime.programs.inputs import forward_packing, work_spans
from jaxserve.runtime.programs.program import Program
from jaxserve.runtime.programs.state import ints

_BY_SEQUENCE = "kv", "states", "history", "page_table", "frames"


class Routed(NamedTuple):
    """What `forward` gives with `enable_return_routed_experts`."""

    cache_indices: Array  # [tokens]
    experts: Array  # [tokens, layers, top_k]


def model_programs(geometry: Geometry, layout: AdapterLayout) -> Iterator[Program]:
    for size in reversed(geometry.token_buckets):
        yield Program(
            "forward",
            size,
            partial(forward, geometry, layout, size),
            inputs=(forward_packing(geometry, size).shape,),
            reads=("weights", "factors", "slot_adapters", "latest", "drafts", "deepstack"),
            updates=(*_BY_SEQUENCE, "hidden", "draws", "hidden_adapters"),
            leaves=layout.blueprint.trunk_leaves,
        )
    for size in geometry.score_buckets:
        for top in {min(1, geometry.max_logprobs), geometry.max_logprobs}:
            yield Program(
                f"score_top{top}",
                size,
                partial(score, geometry, layout, top),
                inputs=(ints(2 + geometry.scores_with_temperature, size),),
                reads=("weights", "factors", "hidden", "hidden_adapters"),
                leaves=layout.blueprint.finishing_leaves,
            )


def forward(
    geometry: Geometry,
    layout: AdapterLayout,
    size: int,
    weights: list[Array],
    factors: list[Array],
    slot_adapters: Array | None,
    latest: Array,
    drafts: Array | None,
    deepstack: list[Array],
    kv: list[Cache],
    states: list[Cache],
    history: Array,
    page_table: Array,
    frames: Array | None,
    hidden: Array,
    draws: Array,
    hidden_adapters: Array | None,
    packed: Array,
) -> tuple[Any, ...]:
    """Runs `size` tokens through the model, into the pages and the first rows of `hidden`."""
    model = layout.bind(weights, factors)
    batch = forward_packing(geometry, size).unpack(packed)
    if drafts is not None:
        batch = catch_up(geometry, batch, drafts)
    tokens = jnp.where(batch.tokens < 0, jnp.take(latest, batch.slots, mode="clip"), batch.tokens)

    written = history.ravel().at[batch.cache_indices].set(tokens, mode="drop")
    history = written.reshape(history.shape)
    # Each token names its page, so a page table stays current with nothing more to send.
    pages = batch.cache_indices // geometry.page_size
    owners = jnp.where(pages < geometry.pages, batch.slots, len(page_table))
    page_table = page_table.at[owners, batch.columns].set(pages, mode="drop")

    paged = Places(batch.cache_indices, page_table)
    windowed = paged
    if frames is not None:
        frames = frames.at[pages].set(batch.frames[0], mode="drop")
        moves = jnp.where(pages < geometry.pages, batch.frames[0] - pages, 0)
        windowed = Places(batch.cache_indices + moves * geometry.page_size, frames[page_table])

    kernels = geometry.attentions(size)
    places = [windowed if kernel.window else paged for kernel in kernels]
    works = [batch.work[span] for span in work_spans(geometry, size)]
    context = Context(
        backend=geometry.backend,
        rotations=model.rotations(batch.positions),
        attend=PagedAttention(kernels, places, works),
        adapters=adapters_of(layout, slot_adapters, batch.slots),
    )
    if geometry.model.vision:
        added = [features[:size] for features in deepstack]
        context = replace(context, images=ImageFeatures(hidden[:size], batch.is_image > 0, added))
    if states:
        recur = StatefulDelta(geometry.backend, geometry.page_size, Runs(*batch.runs))
        context = replace(context, recur=recur)
    is_paged = [cache.resumes_anywhere for cache in geometry.caches]
    by_kind = {True: iter(kv), False: iter(states)}
    caches = [next(by_kind[paged]) for paged in is_paged]
    x, caches, routed = model.trunk(model.embed(tokens, context), caches, context)
    kv = [cache for cache, paged in zip(caches, is_paged, strict=True) if paged]
    states = [cache for cache, paged in zip(caches, is_paged, strict=True) if not paged]

    # Not `.at[:size]`, which crashes jaxlib 0.11's partitioner when that is all of `hidden`.
    hidden = lax.dynamic_update_slice(hidden, x, (0, 0))
    # Handed on here, so that the sampler needs no transfer of its own.
    draws = lax.dynamic_update_slice(draws, batch.draws, (0, 0))
    if slot_adapters is not None and hidden_adapters is not None:
        numbers = jnp.take(slot_adapters, batch.slots, axis=0, mode="clip")
        hidden_adapters = lax.dynamic_update_slice(hidden_adapters, numbers, (0, 0))
    listed = None
    if geometry.lists_experts:
        listed = Routed(batch.cache_indices, _by_token(routed, len(caches)))
    return kv, states, history, page_table, frames, hidden, draws, hidden_adapters, listed


def _by_token(routed: dict[int, Array], layers: int) -> Array:
    """[tokens, layers, top_k], with zeros for a layer that has no experts."""
    zeros = jnp.zeros_like(next(iter(routed.values())))
    stacked = jnp.stack([routed.get(layer, zeros) for layer in range(layers)], axis=1)
    return stacked.astype(jnp.int16)


def score(
    geometry: Geometry,
    layout: AdapterLayout,
    top: int,
    weights: list[Array],
    factors: list[Array],
    hidden: Array,
    hidden_adapters: Array | None,
    inputs: Array,
) -> tuple[Array]:
    """Prompt logprobs, for `inputs` [2, positions] of a hidden row and the token that follows it.

    A third row has the float32 bits of the temperatures.
    """
    model = layout.bind(weights, factors)
    rows, tokens, *temperatures = inputs
    exact = geometry.backend.exact

    def table(x: Array, tokens: Array, temperatures: Array | None = None) -> Array:
        logits = Logits.of(model.logits(x, context))
        return logprob_table(logits, tokens, top, temperature=temperatures, exact=exact)

    # With so many rows XLA is as fast as the kernels, and starts sooner. But it would dequantize.
    backend = geometry.backend if exact or geometry.model.quantization else XLA
    context = finishing_context(backend, layout, hidden_adapters, rows)
    x = model.finish(jnp.take(hidden, rows, axis=0, mode="clip"), context)
    chunk = min(len(rows), geometry.score_chunk)
    return (scan_rows(table, x, tokens, chunk, *(t.view(jnp.float32) for t in temperatures)),)
