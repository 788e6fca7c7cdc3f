"""Runs of any length on Hopper GPUs, a page at a time, in Pallas Mosaic GPU.

A thread block is one warpgroup that takes one value head through a run. For each page it computes
what `rule.advance` does. The tensor cores take 64 rows, so a smaller page is followed by tokens of
no strength. They read a rounded copy of the matrix. The float32 one would crowd the registers, so
each page adds to it where it is stored, which in a long run is the L2 cache.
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
from jaxserve.ops.delta.state import States, folded_before
from jaxserve.ops.mosaic import (
    COLUMN,
    MATRIX,
    ROW,
    STRIP,
    compiler_params,
    load,
    row_for_each_warp,
    silu,
    spread,
    store,
)

HEIGHT = 64
SLAB = 16  # tokens that are convolved at once
BLOCKS = 4  # in the grid, for each multiprocessor. Two run at a time, with pages of up to 32.
HALVES = slice(0, HEIGHT), slice(HEIGHT, DIM)  # of the matrix's rows
Q, K, V = range(3)
STRENGTH, LOG_DECAY, FADED = range(3)  # the last is the log of the decay since the page's start


class _Arrays(NamedTuple):
    """The kernel's arrays in device memory. A vector is a query, a key, a value or a z."""

    projected: Any  # [tokens, vectors, DIM]
    gates: Any  # [tokens, gates_width]
    recent: Any  # [states * ring, vectors, DIM]
    recent_gates: Any  # [states * ring, gates_width]
    taps: Any  # [key_heads, width, 2 + group, DIM]
    scale: Any  # [DIM]
    runs: Any  # [fields, rows]: those of `Runs`, then the tokens in each one's matrix
    matrices: Any  # [states, value_heads, DIM, DIM]
    out: Any  # [tokens, value_heads * DIM]


class _Shared(NamedTuple):
    """The kernel's buffers and barriers in shared memory."""

    raw_qk: Any  # [lookback + page_size, 2, DIM]
    raw_v: Any  # [lookback + page_size, 1, DIM]
    raw_gates: Any  # [lookback + page_size, LINE]
    k: Any  # [HEIGHT, DIM]
    # In turn: the triangular system with its inverse so far; q, v, the errors and the corrections;
    # and the results. Sharing one buffer lets two thread blocks fit a multiprocessor.
    work: Any
    matrix: Any  # [DIM, DIM], rounded
    by_token: Any  # [3, HEIGHT]
    page_ready: Any
    rows_ready: Any


def mix(
    inputs: DeltaInputs, states: States, runs: Runs, page_size: int, multiprocessors: int
) -> tuple[jax.Array, jax.Array]:
    """As `xla.mix`, but runs with no tokens may be anywhere. Other tokens' rows are not written."""
    tokens = len(inputs.projected)
    rows = len(runs.counts)
    dtype = inputs.projected.dtype
    count, ring, *_ = states.recent.shape
    workers = min(rows, pl.cdiv(BLOCKS * multiprocessors, inputs.value_heads))

    def run_all(arrays: _Arrays, **scratch: Any) -> None:
        worker = lax.axis_index("worker")

        @pl.loop(0, lax.div(rows - worker + (workers - 1), workers))
        def _turn(turn: jax.Array) -> None:
            *fields, folded = (arrays.runs[at, turn * workers + worker] for at in range(6))
            run = Runs(*fields)
            head = _Head(arrays, _Shared(**scratch), run, page_size, ring, inputs.norm.eps)
            pl.when(run.counts > 0)(lambda: head.advance(folded))

    def delta_pages(*refs: Any) -> None:
        scratch = _scratch_types(inputs.lookback + page_size, dtype)
        pl.run_scoped(functools.partial(run_all, _Arrays(*refs)), **scratch)

    matrices = jax.new_ref(states.matrices)
    # Not `plgpu.kernel`, which in jax 0.10 cannot write to an operand.
    normed = pl.kernel(
        delta_pages,
        out_type=jax.ShapeDtypeStruct((tokens, inputs.value_heads * DIM), dtype),
        mesh=plgpu.Mesh(grid=(workers, inputs.value_heads), grid_names=("worker", "head")),
        compiler_params=compiler_params(approx_math=True),
    )(
        inputs.projected.reshape(tokens, -1, DIM),
        inputs.gates(),
        states.recent.reshape(count * ring, -1, DIM),
        states.gates.reshape(count * ring, -1),
        inputs.taps.reshape(*inputs.taps.shape[:2], -1, DIM),
        inputs.norm.scale,
        jnp.stack([*runs, folded_before(states, runs)]),
        matrices,
    )
    return normed, jax.freeze(matrices)


def _scratch_types(window: int, dtype: Any) -> dict[str, Any]:
    def swizzled(shape: tuple[int, ...], dtype: Any = dtype, rows_together: int = 8) -> Any:
        transforms = plgpu.TilingTransform((rows_together, 64)), plgpu.SwizzleTransform(128)
        return plgpu.SMEM(shape, dtype, transforms=transforms)

    page = swizzled((HEIGHT, DIM))
    # The system's entries are at most about one, and float16 has three more bits for them.
    system = [swizzled((HEIGHT, HEIGHT), jnp.float16) for _ in range(2)]
    return {
        "raw_qk": plgpu.SMEM((window, 2, DIM), dtype),
        "raw_v": plgpu.SMEM((window, 1, DIM), dtype),
        "raw_gates": plgpu.SMEM((window, LINE), jnp.float32),
        "k": page,
        # The tensor cores want rows in eights, but a run starts and ends at any row.
        "work": plgpu.RefUnion(system, page, swizzled((HEIGHT, DIM), rows_together=1)),
        "matrix": swizzled((DIM, DIM)),
        "by_token": plgpu.SMEM((3, HEIGHT), jnp.float32),
        "page_ready": plgpu.Barrier(num_arrivals=3),
        "rows_ready": plgpu.Barrier(num_arrivals=3 * window),
    }


@dataclass
class _Head:
    """The code of one value head in one run. A page is known by its `first` position."""

    arrays: _Arrays
    shared: _Shared
    run: Runs  # of scalars
    page_size: int
    ring: int
    eps: float

    def __post_init__(self) -> None:
        self.dtype = self.arrays.out.dtype
        key_heads, width, *_ = self.arrays.taps.shape
        self.lookback = width - 1
        self.window = self.lookback + self.page_size
        self.end = self.run.starts + self.run.counts
        self.group = self.arrays.matrices.shape[1] // key_heads
        self.head = lax.axis_index("head")
        self.key_head = lax.div(self.head, self.group)
        self.v_offset = 2 + lax.rem(self.head, self.group)  # among its key head's vectors
        self.system, self.vectors, self.results = self.shared.work

    def advance(self, folded: jax.Array) -> None:
        size = self.page_size
        self.fetch(folded)
        for half in HALVES:
            self.shared.matrix[half] = self.read_matrix(folded, half).astype(self.dtype)
        for kind in (STRENGTH, LOG_DECAY):
            zeros = plgpu.layout_cast(jnp.zeros(HEIGHT, jnp.float32), COLUMN)
            store(self.shared.by_token.at[kind], zeros)
        plgpu.commit_smem()

        @pl.loop(0, lax.div(self.end - folded + (size - 1), size))
        def _page(page: jax.Array) -> None:
            first = folded + page * size
            self.wait_for(first)
            self.read_gates(first)
            normed = self.norm(self.solve(first))
            pl.when(first + size <= self.end)(lambda: self.fold(first))
            self.send(first, normed)

    def read_matrix(self, first: jax.Array, half: slice) -> jax.Array:
        stored = self.arrays.matrices.at[self.run.states, self.head, half]
        return jnp.where(first > 0, load(stored, MATRIX), 0)

    # From device memory to q, k, v and the gates.

    def by_source(self, first: jax.Array, whole: Any, by_rows: Any) -> None:
        """Calls `whole` if the page and what its convolution reads are all among the step's."""
        if self.arrays.projected.shape[0] < self.window:
            by_rows()
        else:
            lax.cond(first - self.lookback >= self.run.starts, whole, by_rows)

    def wait_for(self, first: jax.Array) -> None:
        self.by_source(
            first,
            lambda: plgpu.barrier_wait(self.shared.page_ready),
            lambda: plgpu.barrier_wait(self.shared.rows_ready),
        )

    def fetch(self, first: jax.Array) -> None:
        """Rows outside the sequence get any values, and are masked later."""
        arrays = self.arrays
        shared = self.shared
        step = arrays.projected, arrays.gates, 2 + 2 * self.group
        rings = arrays.recent, arrays.recent_gates, 2 + self.group
        to_token = self.run.tokens - self.run.starts

        def copy(source: tuple[Any, Any, int], start: Any, rows: Any, ready: Any) -> None:
            vectors, gates, per_key_head = source
            own = pl.ds(start, rows.size)
            qk = pl.ds(self.key_head * per_key_head, 2)
            v = pl.ds(qk.start + self.v_offset, 1)
            line = pl.ds(lax.div(2 * self.head, LINE) * LINE, LINE)
            plgpu.copy_gmem_to_smem(vectors.at[own, qk], shared.raw_qk.at[rows], ready)
            plgpu.copy_gmem_to_smem(vectors.at[own, v], shared.raw_v.at[rows], ready)
            plgpu.copy_gmem_to_smem(gates.at[own, line], shared.raw_gates.at[rows], ready)

        def copy_row(row: jax.Array) -> None:
            position = jnp.clip(first - self.lookback + row, 0, self.end - 1)
            entry = self.run.states * self.ring + lax.rem(position, self.ring)
            lax.cond(
                position >= self.run.starts,
                lambda: copy(step, to_token + position, pl.ds(row, 1), shared.rows_ready),
                lambda: copy(rings, entry, pl.ds(row, 1), shared.rows_ready),
            )

        token = to_token + first - self.lookback
        self.by_source(
            first,
            lambda: copy(step, token, pl.ds(0, self.window), shared.page_ready),
            lambda: pl.loop(0, self.window)(copy_row),
        )

    def convolve(self, first: jax.Array, kind: int, target: Any) -> None:
        """Fills `target` [HEIGHT, DIM] with the page's queries, keys or values."""
        raw = self.shared.raw_v.at[:, 0] if kind == V else self.shared.raw_qk.at[:, kind]
        taps = self.arrays.taps.at[self.key_head, :, self.v_offset if kind == V else kind]
        shape = SLAB, DIM

        @pl.loop(0, self.page_size // SLAB)
        def _slab(slab: jax.Array) -> None:
            start = slab * SLAB
            positions = first + start + plgpu.broadcasted_iota(jnp.int32, shape, 0, layout=STRIP)
            terms = []
            for at in range(self.lookback + 1):
                tap = load(taps.at[at], STRIP.reduce(0)).astype(jnp.float32)
                x = load(raw.at[pl.ds(start + at, SLAB)], STRIP)
                x = jnp.where(positions + at >= self.lookback, x.astype(jnp.float32), 0)
                terms.append(x * spread(tap, shape, 1, STRIP))
            x = jnp.where(positions < self.end, silu(functools.reduce(jnp.add, terms)), 0)
            if kind != V:
                x = unit(x, STRIP) * (DIM**-0.5 if kind == Q else 1)
            store(target.at[pl.ds(start, SLAB)], x.astype(self.dtype))

        for start in range(self.page_size, HEIGHT, SLAB):
            zeros = plgpu.layout_cast(jnp.zeros(shape, self.dtype), STRIP)
            store(target.at[pl.ds(start, SLAB)], zeros)
        plgpu.commit_smem()

    def read_gates(self, first: jax.Array) -> None:
        by_token = self.shared.by_token
        layout = row_for_each_warp(LINE)
        lines = load(self.shared.raw_gates.at[pl.ds(self.lookback, self.page_size)], layout)
        token, column = _indices(lines.shape, layout)
        for kind in (STRENGTH, LOG_DECAY):
            is_own = (column == lax.rem(2 * self.head, LINE) + kind) & (first + token < self.end)
            store(by_token.at[kind, : self.page_size], jnp.where(is_own, lines, 0).sum(axis=1))
        plgpu.commit_smem()
        rows, columns = _indices((HEIGHT, HEIGHT), MATRIX)
        log_decays = spread(load(by_token.at[LOG_DECAY], ROW), rows.shape, 1, MATRIX)
        store(by_token.at[FADED], jnp.where(columns <= rows, log_decays, 0).sum(axis=1))
        plgpu.commit_smem()

    # The delta rule.

    def solve(self, first: jax.Array) -> jax.Array:
        """The page's results [HEIGHT, DIM]. It leaves the corrections in `vectors`."""
        k = self.shared.k
        vectors = self.vectors
        self.convolve(first, K, k)
        strength = load(self.shared.by_token.at[STRENGTH], COLUMN)
        solver = self.invert(_scaled(self.overlap(k), strength))
        plgpu.commit_smem()  # Every warp must be done with a buffer before it is filled again.

        self.convolve(first, Q, vectors)
        weights = self.overlap(vectors).astype(self.dtype)
        results = self.ask_matrix(vectors)
        plgpu.commit_smem()

        self.convolve(first, V, vectors)
        pl.when(first + self.page_size < self.end)(lambda: self.fetch(first + self.page_size))
        known = self.ask_matrix(k)
        errors = load(vectors, MATRIX).astype(jnp.float32) - known
        vectors[...] = _scaled(errors, strength).astype(self.dtype)
        plgpu.commit_smem()
        vectors[...] = _product(solver, vectors).astype(self.dtype)
        plgpu.commit_smem()
        return _add_product(results, weights, vectors)

    def ask_matrix(self, x: Any) -> jax.Array:
        decay = jnp.exp(load(self.shared.by_token.at[FADED], COLUMN))
        return _scaled(_product(x, self.shared.matrix.transpose((1, 0))), decay)

    def overlap(self, x: Any) -> jax.Array:
        """[HEIGHT, HEIGHT]: x times each key up to its own, and times the decay since that key."""
        faded = self.shared.by_token.at[FADED]
        products = _product(x, self.shared.k.transpose((1, 0)))
        rows, columns = _indices(products.shape, MATRIX)
        now = spread(load(faded, COLUMN), rows.shape, 0, MATRIX)
        then = spread(load(faded, ROW), rows.shape, 1, MATRIX)
        return jnp.where(columns <= rows, products * jnp.exp(now - then), 0)

    def invert(self, lower: jax.Array) -> jax.Array:
        """As `rule._inverse`. Blocks on the diagonal do not mix corners, so the mask can wait."""
        system, so_far = self.system
        system[...] = lower.astype(jnp.float16)
        rows, columns = _indices(lower.shape, MATRIX)

        def join(level: jax.Array, inverse: jax.Array) -> jax.Array:
            so_far[...] = inverse
            plgpu.commit_smem()
            is_corner = lax.shift_right_logical(rows ^ columns, level) == 1
            left = jnp.where(is_corner, -_product(inverse, system), 0).astype(jnp.float16)
            return _add_product(inverse.astype(jnp.float32), left, so_far).astype(jnp.float16)

        of_pairs = jnp.where(rows == columns, 1, jnp.where(rows ^ columns == 1, -lower, 0))
        levels = (self.page_size - 1).bit_length()
        inverse = lax.fori_loop(1, levels, join, of_pairs.astype(jnp.float16))
        return inverse.astype(jnp.float32).astype(self.dtype)

    def fold(self, first: jax.Array) -> None:
        """Adds the page to the matrix. Drafts fill less than a page, so no fold follows theirs."""
        shared = self.shared
        in_all = shared.by_token[FADED, HEIGHT - 1]
        since = jnp.exp(in_all - load(shared.by_token.at[FADED], COLUMN))
        faded_keys = _scaled(load(shared.k, MATRIX).astype(jnp.float32), since)
        shared.k[...] = faded_keys.astype(self.dtype)
        plgpu.commit_smem()
        is_certain = first + self.page_size <= self.run.starts + self.run.certain
        for half in HALVES:
            corrections = self.vectors.at[:, half].transpose((1, 0))
            matrix = self.read_matrix(first, half) * jnp.exp(in_all)
            matrix = _add_product(matrix, corrections, shared.k)
            shared.matrix[half] = matrix.astype(self.dtype)
            stored = self.arrays.matrices.at[self.run.states, self.head, half]
            pl.when(is_certain)(functools.partial(store, stored, matrix))

    def norm(self, results: jax.Array) -> jax.Array:
        scale = spread(load(self.arrays.scale, ROW).astype(jnp.float32), results.shape, 1, MATRIX)
        factors = lax.rsqrt((results * results).sum(axis=1) * (1 / DIM) + self.eps)
        return (_scaled(results, factors) * scale).astype(self.dtype)

    def send(self, first: jax.Array, normed: jax.Array) -> None:
        """Stores the results of the run's own tokens."""
        self.results[...] = normed
        plgpu.commit_smem()

        @pl.loop(lax.max(self.run.starts - first, 0), lax.min(self.end - first, self.page_size))
        def _row(row: jax.Array) -> None:
            token = self.run.tokens - self.run.starts + first + row
            target = self.arrays.out.at[pl.ds(token, 1), pl.ds(self.head * DIM, DIM)]
            plgpu.copy_smem_to_gmem(self.results.at[pl.ds(row, 1)], target)

        plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _product(a: Any, b: Any) -> jax.Array:
    def multiply(accumulator: Any) -> jax.Array:
        plgpu.wgmma(accumulator, a, b)
        return accumulator[...]

    return pl.run_scoped(multiply, plgpu.ACC((a.shape[0], b.shape[1]), jnp.float32))


def _add_product(total: jax.Array, a: Any, b: Any) -> jax.Array:
    return pl.run_state(lambda accumulator: plgpu.wgmma(accumulator, a, b))(plgpu.ACC.init(total))


def _scaled(x: jax.Array, by_row: jax.Array) -> jax.Array:
    return x * spread(by_row, x.shape, 0, MATRIX)


def _indices(shape: tuple[int, ...], layout: Any) -> list[jax.Array]:
    return [plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=layout) for axis in (0, 1)]
