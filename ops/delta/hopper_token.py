"""Decoding on Hopper GPUs, in Pallas Mosaic GPU: one token a run, and no write to any matrix.

The matrix stands at the start of the token's page, so the query is carried back to there, through
the page's tokens from the last to the first. By the rule in `rule.py`, each of them does this:

    share = strength * dot(q, k)
    result += share * v
    q = decay * (q - share * k)

Then `result += S @ q`. A thread block takes one value head, with no tensor cores. Its warps divide
the tokens to convolve and the rows of the matrix. The recurrence is serial, so each runs all of it.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxserve.ops.delta.hopper_rows import DIM, unit
from jaxserve.ops.delta.inputs import LINE, DeltaInputs
from jaxserve.ops.delta.runs import Runs
from jaxserve.ops.delta.state import States
from jaxserve.ops.linear.blocks import round_up
from jaxserve.ops.mosaic import WARPS, compiler_params, load, row_for_each_warp, silu, spread, store

# With no more value heads in all, their states fit the L2 cache, and a block's waits set the time.
FEW_HEADS = 512
SHAPE = WARPS, DIM
LAYOUT = row_for_each_warp(DIM)
VECTOR = LAYOUT.reduce(0)

Carry = tuple[jax.Array, jax.Array]  # the query and the result


class _Arrays(NamedTuple):
    """The kernel's arrays in device memory."""

    matrices: Any  # [states, value_heads, DIM, DIM]
    recent: Any  # [states, ring, key_heads, channels]
    gates: Any  # [states, ring, gates_width]
    taps: Any  # [key_heads, width, channels]
    scale: Any  # [DIM]
    states: Any  # [rows], as in `Runs`
    starts: Any
    counts: Any
    out: Any  # [rows, value_heads, DIM]


class _Shared(NamedTuple):
    """The kernel's buffers in shared memory. The lead is the end of the page before."""

    raw: Any  # [2, lead + page_size, DIM]: keys and values
    convolved: Any  # [2, page_size, DIM]
    gates: Any  # [page_size, LINE]
    answers: Any  # [DIM]: S @ q
    normed: Any  # SHAPE


def mix(inputs: DeltaInputs, states: States, runs: Runs, page_size: int) -> jax.Array:
    """The normed result [rows, value_heads * DIM] of each run that has a token.

    That token is in the rings already.
    """
    rows = len(runs.counts)
    dtype = states.recent.dtype
    is_few = rows * inputs.value_heads <= FEW_HEADS
    lead = round_up(inputs.lookback, WARPS)

    def delta_tokens(*refs: Any, **scratch: Any) -> None:
        arrays = _Arrays(*refs)
        row = lax.axis_index("row")
        head = _Head(arrays, _Shared(**scratch), row, inputs.norm.eps)
        pl.when(arrays.counts[row] > 0)(lambda: head.decode(is_few))

    normed = plgpu.kernel(
        delta_tokens,
        out_type=jax.ShapeDtypeStruct((rows, inputs.value_heads, DIM), dtype),
        scratch_types={
            "raw": plgpu.SMEM((2, lead + page_size, DIM), dtype),
            "convolved": plgpu.SMEM((2, page_size, DIM), dtype),
            "gates": plgpu.SMEM((page_size, LINE), jnp.float32),
            "answers": plgpu.SMEM((DIM,), jnp.float32),
            "normed": plgpu.SMEM(SHAPE, dtype),
        },
        grid=(rows, inputs.value_heads),
        grid_names=("row", "head"),
        compiler_params=compiler_params(approx_math=True, unsafe_no_auto_barriers=True),
    )(
        states.matrices,
        states.recent,
        states.gates,
        inputs.taps,
        inputs.norm.scale,
        runs.states,
        runs.starts,
        runs.counts,
    )
    return normed.reshape(rows, -1)


@dataclass
class _Head:
    """The code of one value head in one run. Its warps wait for each other at `commit_smem`."""

    arrays: _Arrays
    shared: _Shared
    row: jax.Array
    eps: float

    def __post_init__(self) -> None:
        arrays = self.arrays
        key_heads, self.width, _ = arrays.taps.shape
        group = arrays.matrices.shape[1] // key_heads
        self.page_size = self.shared.convolved.shape[1]
        self.lead = self.shared.raw.shape[1] - self.page_size
        self.head = lax.axis_index("head")
        self.key_head = lax.div(self.head, group)
        # The channels of its key and of its value. The query's come first.
        self.spans = pl.ds(DIM, DIM), pl.ds((2 + lax.rem(self.head, group)) * DIM, DIM)
        self.state = arrays.states[self.row]
        self.last = arrays.starts[self.row]
        self.offset = lax.rem(self.last, self.page_size)
        self.first = self.last - self.offset

    def decode(self, is_few: bool) -> None:
        arrays = self.arrays
        shared = self.shared
        matrix = arrays.matrices.at[self.state, self.head]
        if is_few:
            plgpu.async_prefetch(matrix)
        scale = _vector(arrays.scale)
        taps = [self.read_taps(span) for span in self.spans]
        terms = self.query_terms()
        self.fetch_page()
        q = unit(silu(functools.reduce(jnp.add, terms)), LAYOUT) * DIM**-0.5
        plgpu.commit_smem()

        pl.loop(0, lax.div(self.offset, WARPS) + 1)(functools.partial(self.convolve, taps))
        plgpu.commit_smem()

        zeros = plgpu.layout_cast(jnp.zeros(SHAPE, jnp.float32), LAYOUT)
        q, result = lax.fori_loop(0, self.offset + 1, self.go_back, (q, zeros))
        # Half the matrix at a time leaves registers for more thread blocks.
        rows = DIM if is_few else DIM // 2
        turns = jnp.where(self.first > 0, DIM // rows, 0)
        pl.loop(0, turns)(functools.partial(self.ask, matrix, q, rows))
        plgpu.commit_smem()

        result += lax.cond(self.first > 0, lambda: _vector(shared.answers), lambda: zeros)
        factor = lax.rsqrt((result * result).sum(axis=1) * (1 / DIM) + self.eps)
        store(shared.normed, (result * _across(factor) * scale).astype(shared.normed.dtype))
        plgpu.commit_smem()
        store(arrays.out.at[self.row, self.head], load(shared.normed.at[0], VECTOR))

    def entry_of(self, position: jax.Array) -> jax.Array:
        return lax.rem(jnp.maximum(position, 0), self.arrays.recent.shape[1])

    def read_taps(self, span: Any) -> list[jax.Array]:
        """From a token's own tap backwards."""
        taps = self.arrays.taps.at[self.key_head, :, span]
        return [_vector(taps.at[at]) for at in reversed(range(self.width))]

    def query_terms(self) -> list[jax.Array]:
        span = pl.ds(0, DIM)
        ring = self.arrays.recent.at[self.state, :, self.key_head, span]
        terms = []
        for back, tap in enumerate(self.read_taps(span)):
            x = _vector(ring.at[self.entry_of(self.last - back)])
            terms.append(jnp.where(self.last >= back, x, 0) * tap)
        return terms

    def fetch_page(self) -> None:
        """From the rings to shared memory, in groups of WARPS tokens. None wraps round a ring."""
        shared = self.shared
        ring = self.arrays.recent.at[self.state, :, self.key_head]
        own_line = pl.ds(lax.div(2 * self.head, LINE) * LINE, LINE)
        gates = self.arrays.gates.at[self.state, :, own_line]
        last_group = self.last - lax.rem(self.last, WARPS)
        # All loads come before the stores, so that they are in flight together.
        copies = []
        for start in range(-self.lead, self.page_size, WARPS):
            # Past the token, its own group is read again, which is in the cache.
            position = jnp.minimum(self.first + start, last_group)
            entries = pl.ds(self.entry_of(position), WARPS)
            for kind, span in enumerate(self.spans):
                x = load(ring.at[entries, span], LAYOUT)
                if start < 0:
                    x = jnp.where(position >= 0, x, 0)
                copies.append((shared.raw.at[kind, pl.ds(self.lead + start, WARPS)], x))
            if start >= 0:
                line = load(gates.at[entries], row_for_each_warp(LINE))
                copies.append((shared.gates.at[pl.ds(start, WARPS)], line))
        for target, x in copies:
            store(target, x)

    def convolve(self, taps: list[list[jax.Array]], turn: jax.Array) -> None:
        """The keys and values of WARPS tokens."""
        shared = self.shared
        for kind, own_taps in enumerate(taps):
            terms = []
            for back, tap in enumerate(own_taps):
                raw = shared.raw.at[kind, pl.ds(self.lead + turn * WARPS - back, WARPS)]
                terms.append(load(raw, LAYOUT).astype(jnp.float32) * tap)
            x = silu(functools.reduce(jnp.add, terms))
            x = x if kind else unit(x, LAYOUT)
            target = shared.convolved.at[kind, pl.ds(turn * WARPS, WARPS)]
            store(target, x.astype(target.dtype))

    def go_back(self, back: jax.Array, carry: Carry) -> Carry:
        q, result = carry
        token = self.offset - back
        k, v = (_vector(self.shared.convolved.at[kind, token]) for kind in range(2))
        column = lax.rem(2 * self.head, LINE)
        strength, log_decay = (self.shared.gates[token, column + at] for at in range(2))
        share = strength * _across((q * k).sum(axis=1))
        return jnp.exp(log_decay) * (q - share * k), result + share * v

    def ask(self, matrix: Any, q: jax.Array, rows: int, turn: jax.Array) -> None:
        """So many rows of `S @ q`, whose loads are in flight together."""
        features = [pl.ds(turn * rows + start, WARPS) for start in range(0, rows, WARPS)]
        lines = [load(matrix.at[own], LAYOUT) for own in features]
        for own, line in zip(features, lines, strict=True):
            store(self.shared.answers.at[own], (line * q).sum(axis=1))


def _vector(ref: Any) -> jax.Array:
    """[DIM], in float32 and for each warp."""
    return spread(load(ref, VECTOR).astype(jnp.float32), SHAPE, 1, LAYOUT)


def _across(column: jax.Array) -> jax.Array:
    return spread(column, SHAPE, 0, LAYOUT)
