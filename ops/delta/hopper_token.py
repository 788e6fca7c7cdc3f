"""Decoding on Hopper GPUs, in Pallas Mosaic GPU: one token a run, and no write to any matrix.

The matrix stands at the start of the token's page, so the query is carried back to there, through
the page's tokens from the last to the first. By the rule in `rule.py`, each of them does this:

    share = strength * dot(q, k)
    result += share * v
    q = decay * (q - share * k)

Then `result += S @ q`. As in `linear/matvec.py`, a warp works alone, here on one value head, and
needs neither tensor cores nor shared memory.
"""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxserve.ops.delta.hopper_rows import DIM, silu, unit
from jaxserve.ops.delta.inputs import DeltaInputs
from jaxserve.ops.delta.runs import Runs
from jaxserve.ops.delta.state import States
from jaxserve.ops.mosaic import WARPS, compiler_params, load, row_for_each_warp, spread, store

TOKENS = 4  # whose loads a warp has in flight
ROWS = 16  # of the matrix, whose loads a warp has in flight
# With no more value heads in all, their states fit the L2 cache, and a warp's waits set the time.
FEW_HEADS = 512
SHAPE = WARPS, DIM
LAYOUT = row_for_each_warp(DIM)

Carry = tuple[jax.Array, jax.Array]  # the query and the result


def mix(inputs: DeltaInputs, states: States, runs: Runs, page_size: int) -> jax.Array:
    """The normed result [rows, value_heads * DIM] of each run that has a token.

    That token is in the rings already. The key heads are a multiple of WARPS.
    """
    rows = len(runs.counts)
    group = inputs.group
    count, ring, key_heads, _ = states.recent.shape
    is_few = rows * inputs.value_heads <= FEW_HEADS
    together = 2 * ROWS if is_few else ROWS

    def decode(row: jax.Array, state: jax.Array, last: jax.Array, refs: tuple[Any, ...]) -> None:
        matrices, recent, gates, taps, scale, *_, out = refs
        first = lax.div(last, page_size) * page_size
        heads = pl.ds(lax.axis_index("heads") * WARPS, WARPS)
        member = lax.axis_index("member")  # of each key head's group
        if is_few:
            for vector in (1, 2 + member):
                plgpu.async_prefetch(recent.at[state, :, heads, pl.ds(vector * DIM, DIM)])
            plgpu.async_prefetch(gates.at[state])
            for warp in range(WARPS):  # The copy engine takes no more than fits shared memory.
                plgpu.async_prefetch(matrices.at[state, heads.start + warp, member])

        def entry_of(position: jax.Array) -> jax.Array:
            return lax.rem(jnp.maximum(position, 0), ring)

        def convolved(vector: Any, latest: jax.Array, tokens: int) -> list[jax.Array]:
            """For so many tokens, from the latest backwards."""
            span = pl.ds(vector * DIM, DIM)
            own_taps = [_read(taps.at[at, heads, span]) for at in range(len(inputs.taps))][::-1]
            raw = []
            for back in range(tokens + inputs.lookback):
                x = _read(recent.at[state, entry_of(latest - back), heads, span])
                raw.append(jnp.where(latest >= back, x, 0))
            terms = (
                [x * tap for x, tap in zip(raw[at:], own_taps, strict=False)]
                for at in range(tokens)
            )
            return [silu(functools.reduce(jnp.add, each)) for each in terms]

        def gate(position: jax.Array, kind: int) -> jax.Array:
            warp = plgpu.broadcasted_iota(jnp.int32, (WARPS,), 0, layout=LAYOUT.reduce(1))
            found = plgpu.layout_cast(jnp.zeros(WARPS, jnp.float32), LAYOUT.reduce(1))
            for at in range(WARPS):
                head = (heads.start + at) * group + member
                found = jnp.where(
                    warp == at, gates[state, entry_of(position), 2 * head + kind], found
                )
            return found

        def go_back(turn: jax.Array, carry: Carry) -> Carry:
            q, result = carry
            latest = last - turn * TOKENS
            keys = convolved(1, latest, TOKENS)
            values = convolved(2 + member, latest, TOKENS)
            for back, (k, v) in enumerate(zip(keys, values, strict=True)):
                position = latest - back
                k = unit(k, LAYOUT)
                share = _across(gate(position, 0) * (q * k).sum(axis=1))
                earlier = _across(jnp.exp(gate(position, 1))) * (q - share * k)
                result = jnp.where(position >= first, result + share * v, result)
                q = jnp.where(position >= first, earlier, q)
            return q, result

        q = unit(convolved(0, last, 1)[0], LAYOUT) * DIM**-0.5
        zeros = plgpu.layout_cast(jnp.zeros(SHAPE, jnp.float32), LAYOUT)
        q, result = lax.fori_loop(0, lax.div(last - first, TOKENS) + 1, go_back, (q, zeros))

        def ask_matrix(turn: jax.Array, result: jax.Array) -> jax.Array:
            features = [turn * together + at for at in range(together)]
            lines = [load(matrices.at[state, heads, member, at], LAYOUT) for at in features]
            column = plgpu.broadcasted_iota(jnp.int32, SHAPE, 1, layout=LAYOUT)
            for feature, line in zip(features, lines, strict=True):
                answer = _across((line * q).sum(axis=1))
                result = jnp.where(column == feature, result + answer, result)
            return result

        result = lax.fori_loop(0, jnp.where(first > 0, DIM // together, 0), ask_matrix, result)
        factors = lax.rsqrt((result * result).sum(axis=1) * (1 / DIM) + inputs.norm.eps)
        scales = spread(load(scale, LAYOUT.reduce(0)).astype(jnp.float32), SHAPE, 1, LAYOUT)
        store(out.at[row, heads, member], (result * _across(factors) * scales).astype(out.dtype))

    def delta_tokens(*refs: Any) -> None:
        row = lax.axis_index("row")
        state, last, tokens = (field[row] for field in refs[-4:-1])
        pl.when(tokens > 0)(lambda: decode(row, state, last, refs))

    normed = plgpu.kernel(
        delta_tokens,
        out_type=jax.ShapeDtypeStruct((rows, key_heads, group, DIM), states.recent.dtype),
        grid=(rows, key_heads // WARPS, group),
        grid_names=("row", "heads", "member"),
        compiler_params=compiler_params(approx_math=True),
    )(
        states.matrices.reshape(count, key_heads, group, DIM, DIM),
        states.recent,
        states.gates,
        inputs.taps,
        inputs.norm.scale,
        runs.states,
        runs.starts,
        runs.counts,
    )
    return normed.reshape(rows, -1)


def _read(ref: Any) -> jax.Array:
    return load(ref, LAYOUT).astype(jnp.float32)


def _across(column: jax.Array) -> jax.Array:
    return spread(column, SHAPE, 0, LAYOUT)
