"""All that stays on the device from one step to the next."""

from __future__ import annotations

from typing import NamedTuple

import jax.numpy as jnp
from jax import ShapeDtypeStruct

from jaxserve.models.sharding import split
from jaxserve.models.spec import BufferSpec, CacheSpec
from jaxserve.models.weights.adapter_layout import AdapterLayout
from jaxserve.ops.sampling.filters import SHORTLIST
from jaxserve.ops.sampling.pipeline import Options
from jaxserve.runtime.geometry import Geometry
from jaxserve.runtime.programs.inputs import draws_shape


class State(NamedTuple):
    """The shapes of the buffers. Programs name the ones that they read and update.

    Devices divide the weights and the KV heads. Each has the whole of the other buffers. All but
    the weights start as zeros.
    """

    weights: list[ShapeDtypeStruct]
    factors: list[ShapeDtypeStruct]  # of unmerged LoRA adapters, divided like the weights

    # By page.
    kv: list[tuple[ShapeDtypeStruct, ...]]  # a cache for each layer that has attention
    frames: ShapeDtypeStruct | None  # each page's row in the caches of layers with a window
    history: ShapeDtypeStruct  # token ids, paged like keys, so that penalties follow every fork

    # By slot.
    states: list[tuple[ShapeDtypeStruct, ...]]  # for each recurrent layer; snapshots follow
    page_table: ShapeDtypeStruct
    options: ShapeDtypeStruct  # the fields of `Options`, with floats as their bits
    banned: ShapeDtypeStruct  # a bit for each token
    biases: ShapeDtypeStruct  # tokens, then the bits of their amounts
    latest: ShapeDtypeStruct  # the token drawn last, which the host may not have seen yet
    candidates: ShapeDtypeStruct  # a beam's best next tokens
    parents: ShapeDtypeStruct  # the slot of the beam that a beam continues
    slot_adapters: ShapeDtypeStruct | None  # the number of the sequence's adapter
    drafts: ShapeDtypeStruct | None  # how many were accepted last, and then those after `latest`
    families: ShapeDtypeStruct | None  # equal for those that may draft from each other's text

    # From one program of a step to the next.
    hidden: ShapeDtypeStruct
    hidden_adapters: ShapeDtypeStruct | None  # the number of each row's adapter
    deepstack: list[ShapeDtypeStruct]  # like `hidden`: image features for the first layers
    # Each draw's row of `hidden`, its slot and its position. With speculation, the draft there too.
    draws: ShapeDtypeStruct
    image_features: ShapeDtypeStruct | None


def state_shapes(geometry: Geometry, layout: AdapterLayout) -> State:
    mesh = geometry.mesh
    slots = geometry.max_sequences

    def buffer(spec: BufferSpec, rows: int) -> ShapeDtypeStruct:
        shape = spec.shape(rows, mesh.size)
        return ShapeDtypeStruct(shape, spec.dtype, sharding=split(mesh, spec.shard_axis))

    def cache(layer: CacheSpec, rows: int) -> tuple[ShapeDtypeStruct, ...]:
        return tuple(buffer(spec, rows) for spec in layer.buffers)

    def activations(rows: int, parts: int = 1) -> ShapeDtypeStruct:
        return ShapeDtypeStruct((rows, parts * geometry.model.hidden_size), geometry.dtype)

    paged = zip(geometry.paged_caches, geometry.in_frames, strict=True)
    depth = geometry.deepstack_depth
    features = activations(geometry.feature_rows, 1 + depth) if geometry.image_buckets else None

    return State(
        weights=layout.blueprint.shapes,
        factors=layout.shapes,
        kv=[cache(layer, geometry.frames if framed else geometry.pages) for layer, framed in paged],
        frames=ints(geometry.pages) if geometry.frames else None,
        history=ints(geometry.pages, geometry.page_size),
        states=[cache(layer, geometry.state_rows) for layer in geometry.recurrent_caches],
        page_table=ints(slots, geometry.table_width),
        options=ints(slots, len(Options._fields)),
        banned=ints(slots, geometry.mask_words),
        biases=ints(slots, 2 * geometry.max_biases),
        latest=ints(slots),
        candidates=ints(slots, SHORTLIST, 2),
        parents=ints(slots),
        slot_adapters=ints(slots, 1) if layout.count else None,
        drafts=ints(slots, 1 + geometry.max_drafts) if geometry.speculation else None,
        families=ints(slots, 1) if geometry.speculation else None,
        hidden=activations(geometry.max_tokens),
        hidden_adapters=ints(geometry.max_tokens, 1) if layout.count else None,
        deepstack=[activations(geometry.max_tokens)] * depth,
        draws=ints(*draws_shape(geometry)),
        image_features=features,
    )


def ints(*shape: int) -> ShapeDtypeStruct:
    return ShapeDtypeStruct(shape, jnp.int32)
