"""The programs that move beam searches on, without waiting for the host."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import jax.numpy as jnp
from jax import Array

from jaxserve.models.context import Cache
from jaxserve.ops.sampling import beams
from jaxserve.runtime.geometry import Geometry
from jaxserve.runtime.programs.inputs import Packing, RankInputs, rank_packing
from jaxserve.runtime.programs.program import Program
from jaxserve.runtime.programs.slots import copy, copy_states
from jaxserve.runtime.programs.state import ints


def beam_programs(geometry: Geometry, stop_ids: int) -> Iterator[Program]:
    for size in geometry.copy_buckets:
        packing = rank_packing(size, stop_ids)
        yield Program(
            "rank",
            size,
            partial(rank, packing),
            inputs=(packing.shape,),
            reads=("candidates",),
            updates=("latest", "parents"),
        )
        yield Program(
            "inherit",
            size,
            partial(inherit, geometry),
            inputs=(ints(3, size),),
            reads=("parents", "frames"),
            updates=("kv", "history", "page_table", "states"),
        )


def rank(
    packing: Packing[RankInputs], candidates: Array, latest: Array, parents: Array, packed: Array
) -> tuple[Array, Array, Array]:
    """Chooses each beam's parent and next token. The result is as `Result.rankings` describes."""
    rows = packing.unpack(packed)
    pairs = jnp.take(candidates, rows.slots, axis=0, mode="clip")
    totals = rows.logprobs.view(jnp.float32)[:, None] + pairs[..., 0].view(jnp.float32)
    ranked = beams.rank(totals, pairs[..., 1], rows.first)

    chosen = beams.survivors(ranked, rows.first, rows.stop_ids)
    latest = latest.at[rows.slots].set(chosen.tokens, mode="drop")
    parents = parents.at[rows.slots].set(rows.slots[chosen.parents], mode="drop")
    ranking = ranked.parents - rows.first[:, None], ranked.tokens, ranked.logprobs.view(jnp.int32)
    return latest, parents, jnp.stack(ranking, axis=-1)


def inherit(
    geometry: Geometry,
    parents: Array,
    frames: Array | None,
    caches: list[Cache],
    history: Array,
    page_table: Array,
    states: list[Cache],
    inheritances: Array,
) -> tuple[list[Cache], Array, Array, list[Cache], None]:
    """Gives each beam its parent's full pages, for [3, beams] of slot, parent and length.

    The page still being filled stays its own, and gets a copy of the parent's. So does its state.
    """
    slots, known_parents, lengths = inheritances
    parents = jnp.where(known_parents < 0, jnp.take(parents, slots, mode="clip"), known_parents)
    own = jnp.take(page_table, slots, axis=0, mode="clip")
    inherited = jnp.take(page_table, parents, axis=0, mode="clip")
    full, offset = jnp.divmod(lengths, geometry.page_size)

    is_full = jnp.arange(geometry.table_width) < full[:, None]
    page_table = page_table.at[slots].set(jnp.where(is_full, inherited, own), mode="drop")

    beam = jnp.arange(len(slots))
    must_copy = (parents != slots) & (offset > 0)
    sources = jnp.where(must_copy, inherited[beam, full], 0)
    targets = jnp.where(must_copy, own[beam, full], geometry.pages)
    pairs = jnp.stack([sources, targets])
    if frames is not None:
        pairs = jnp.vstack([pairs, jnp.take(frames, pairs, fill_value=geometry.frames)])
    caches, history, _ = copy(geometry, caches, history, pairs)

    takes_state = (parents != slots) & (slots < geometry.max_sequences)
    targets = jnp.where(takes_state, slots, geometry.state_rows)
    states, _ = copy_states(states, jnp.stack([parents, targets]))
    return caches, history, page_table, states, None
