"""`residual + gate(x @ weight.T) + bias` in FP8, as one kernel for Hopper GPUs.

As in `ops.linear.product`, one warpgroup fetches x and the weight into a ring of stages, and the
workers multiply them. A scale for a whole row is applied at the end. With a scale for each group of
inputs, the tensor cores sum one group, and the worker scales that and adds it to a float32 total.
That is also the second level of accumulation: the tensor cores keep only about 14 bits of a sum.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jaxserve.ops.fp8.blocks import Blocks
from jaxserve.ops.fp8.quantized import FP8, GROUP, Quantized, reciprocal, scale_for
from jaxserve.ops.linear import teams
from jaxserve.ops.linear.blocks import SLAB, round_up
from jaxserve.ops.mosaic import COLUMN, MATRIX, ROW, load, silu, spread, store

Sums = list[list[jax.Array]]  # [SLAB, columns] for each slab and each half


class Arrays(NamedTuple):
    """The kernel's arrays in device memory."""

    x: Any  # [rows, inputs], with rows in eights
    x_scales: Any  # [groups, rows]
    weight: Any  # [experts, halves, outputs, inputs]
    weight_scales: Any  # [groups, experts, halves, outputs]
    bias: Any = None  # [outputs], added after the gate
    residual: Any = None  # [rows, outputs]
    owners: Any = None  # [blocks of rows]: each one's expert
    used: Any = None  # [1]: the blocks of rows that have an expert, which come first
    out: Any = None  # [splits, rows, outputs]
    out_scales: Any = None  # [groups, rows]


class _Shared(NamedTuple):
    """The kernel's buffers and barriers in shared memory."""

    xs: Any  # [stages, rows, depth]
    weights: Any  # [stages, halves * columns, depth]
    staging: Any  # [workers, SLAB, columns]: the residual on its way in, and the result out
    filled: Any  # a barrier for each stage
    emptied: Any  # a barrier for each stage
    x_scales: Any  # [stages, groups, rows] if x has groups, or else [workers, height]
    weight_scales: Any  # [stages, halves, groups, columns] likewise, or [workers, halves, columns]
    biases: Any = None  # [workers, columns and more]
    out_scales: Any = None  # [workers, SLAB]
    vectors_ready: Any = None  # a barrier for each worker
    residual_ready: Any = None  # a barrier for each worker


def product(arrays: Arrays, blocks: Blocks, rows: int, dtype: DTypeLike) -> Any:
    """[splits, rows, outputs] in `dtype`. Or, if the blocks quantize, that as a `Quantized`."""
    outputs = arrays.weight.shape[2]
    operands = {name: array for name, array in arrays._asdict().items() if array is not None}
    out_dtype = FP8 if blocks.quantizes else dtype
    results = {"out": jax.ShapeDtypeStruct((blocks.splits, rows, outputs), out_dtype)}
    if blocks.quantizes:
        results["out_scales"] = jax.ShapeDtypeStruct((outputs // GROUP, rows), jnp.float32)

    def fp8_linear(*refs: Any, **scratch: Any) -> None:
        named = dict(zip([*operands, *results], refs, strict=True))
        _ThreadBlock(blocks, Arrays(**named), _Shared(**scratch), dtype).run()

    scratch_types = _scratch_types(blocks, arrays, rows, out_dtype)
    kernel = teams.kernel(fp8_linear, blocks, tuple(results.values()), scratch_types)
    out, *scales = kernel(*operands.values())
    return Quantized(out[0], scales[0], GROUP) if blocks.quantizes else out


def _scratch_types(blocks: Blocks, arrays: Arrays, rows: int, dtype: DTypeLike) -> dict[str, Any]:
    _, halves, outputs, inputs = arrays.weight.shape
    stages = blocks.stages
    workers = blocks.workers
    groups = blocks.depth // GROUP
    padded = round_up(blocks.columns, 32)  # A copy must be a multiple of 128 bytes.
    x_has_groups = len(arrays.x_scales) > 1
    weight_has_groups = len(arrays.weight_scales) > 1
    scale_copies = x_has_groups + halves * weight_has_groups
    vector_copies = 1 + halves - scale_copies + (arrays.bias is not None)

    def swizzled(shape: tuple[int, ...], dtype: DTypeLike, row_bytes: int = 128) -> Any:
        tiling = plgpu.TilingTransform((8, row_bytes // jnp.dtype(dtype).itemsize))
        return plgpu.SMEM(shape, dtype, transforms=(tiling, plgpu.SwizzleTransform(row_bytes)))

    def floats(*shape: int) -> Any:
        return plgpu.SMEM(shape, jnp.float32)

    staging = swizzled if _is_swizzled(rows, outputs, blocks.columns) else plgpu.SMEM
    tile = math.gcd(inputs, 128)  # An array in device memory must be whole tiles.
    types: dict[str, Any] = {
        "xs": swizzled((stages, blocks.rows, blocks.depth), FP8, tile),
        "weights": swizzled((stages, halves * blocks.columns, blocks.depth), FP8, tile),
        "staging": staging((workers, SLAB, blocks.columns), dtype),
        "filled": plgpu.Barrier(num_arrivals=1 + halves + scale_copies, num_barriers=stages),
        "emptied": teams.emptied_barriers(blocks),
        "x_scales": floats(workers, blocks.height),
        "weight_scales": floats(workers, halves, padded),
    }
    if x_has_groups:
        types["x_scales"] = floats(stages, groups, blocks.rows)
    if weight_has_groups:
        types["weight_scales"] = floats(stages, halves, groups, padded)
    if arrays.bias is not None:
        types["biases"] = plgpu.SMEM((workers, round_up(blocks.columns, 64)), arrays.bias.dtype)
    if blocks.quantizes:
        types["out_scales"] = floats(workers, SLAB)
    if vector_copies:
        types["vectors_ready"] = plgpu.Barrier(num_arrivals=vector_copies, num_barriers=workers)
    if arrays.residual is not None:
        types["residual_ready"] = plgpu.Barrier(num_barriers=workers)
    return types


def _is_swizzled(rows: int, outputs: int, columns: int) -> bool:
    """Whether the staging buffer can be swizzled, for a result [rows, outputs]."""
    return rows % 8 == 0 and outputs % 64 == 0 and columns % 64 == 0


class _Corner(NamedTuple):
    split: jax.Array
    expert: jax.Array | int
    row: jax.Array
    column: jax.Array


@dataclass
class _ThreadBlock:
    """The code of one thread block."""

    blocks: Blocks
    arrays: Arrays
    shared: _Shared
    dtype: DTypeLike  # to which the result is rounded, also before it is quantized

    def __post_init__(self) -> None:
        arrays = self.arrays
        _, self.halves, outputs, inputs = arrays.weight.shape
        self.steps = pl.cdiv(inputs, self.blocks.depth * self.blocks.splits)
        self.x_has_groups = arrays.x_scales.shape[0] > 1
        self.weight_has_groups = arrays.weight_scales.shape[0] > 1
        counts = self.blocks.counts(arrays.out.shape[1], outputs)
        self.team = teams.Team(self.blocks, *counts, arrays.used)
        self.role = self.team.role

    def run(self) -> None:
        registers = {1: None, 2: (40, 232), 3: (32, 160)}[self.blocks.workers]
        self.team.run(self.fetch, self.work, self.steps, self.shared.emptied, registers)

    def corner(self, turn: jax.Array) -> _Corner:
        blocks = self.blocks
        owners = self.arrays.owners
        split, row, column = self.team.place(turn)
        expert = 0 if owners is None else owners[row]
        return _Corner(split, expert, row * blocks.rows, column * blocks.columns)

    def fetch(self, turn: jax.Array) -> None:
        """The copy engine gives zeros for whatever lies past an edge."""
        blocks = self.blocks
        arrays = self.arrays
        shared = self.shared
        split, expert, row, column = self.corner(turn)
        height = min(blocks.rows, arrays.x.shape[0])

        @pl.loop(0, self.steps)
        def _step(step: jax.Array) -> None:
            count = turn * self.steps + step
            stage = lax.rem(count, blocks.stages)
            index = split * self.steps + step
            span = pl.ds(index * blocks.depth, blocks.depth)
            groups = pl.ds(index * (blocks.depth // GROUP), blocks.depth // GROUP)

            def copy(source: Any, target: Any, is_shared: bool = False) -> None:
                axes = "member" if is_shared else None
                filled = shared.filled.at[stage]
                plgpu.copy_gmem_to_smem(source, target, filled, collective_axes=axes)

            pl.when(count >= blocks.stages)(lambda: plgpu.barrier_wait(shared.emptied.at[stage]))
            for half in range(self.halves):
                source = arrays.weight.at[expert, half, pl.ds(column, blocks.columns), span]
                target = shared.weights.at[stage, pl.ds(half * blocks.columns, blocks.columns)]
                copy(source, target, blocks.shared == "weight")
                if self.weight_has_groups:
                    columns = pl.ds(column, shared.weight_scales.shape[-1])
                    source = arrays.weight_scales.at[groups, expert, half, columns]
                    copy(source, shared.weight_scales.at[stage, half])
            source = arrays.x.at[pl.ds(row, height), span]
            copy(source, shared.xs.at[stage, :height], blocks.shared == "x")
            if self.x_has_groups:
                copy(arrays.x_scales.at[groups, pl.ds(row, blocks.rows)], shared.x_scales.at[stage])

    def work(self, turn: jax.Array) -> None:
        corner = self.corner(turn)
        corner = corner._replace(row=corner.row + self.role * self.blocks.height)
        self.fetch_vectors(corner)
        self.fetch_residual(corner)
        multiply = self.multiply_groups if self.x_has_groups else self.multiply_rows
        sums = multiply(turn * self.steps)
        if self.shared.vectors_ready is not None:
            plgpu.barrier_wait(self.shared.vectors_ready.at[self.role])
        for slab, halves in enumerate(sums):
            own = corner._replace(row=corner.row + slab * SLAB)
            if slab:
                self.fetch_residual(own)
            self.write(self.finished(slab, halves), own)

    def release(self, count: jax.Array) -> None:
        plgpu.barrier_arrive(self.shared.emptied.at[lax.rem(count, self.blocks.stages)])

    def multiply_rows(self, first: jax.Array) -> Sums:
        """Runs the steps from `first` on, and leaves the whole sums to the tensor cores."""
        blocks = self.blocks
        shared = self.shared

        def run_steps(accumulator: Any) -> jax.Array:
            @pl.loop(first, first + self.steps)
            def _step(count: jax.Array) -> None:
                stage = lax.rem(count, blocks.stages)
                x = shared.xs.at[stage, pl.ds(self.role * blocks.height, blocks.height)]
                plgpu.barrier_wait(shared.filled.at[stage])
                plgpu.wgmma(accumulator, x, shared.weights.at[stage].transpose((1, 0)))
                if blocks.workers > 1:
                    # The other workers keep the tensor cores busy, so the stage goes back at once.
                    plgpu.wgmma_wait(0)
                    self.release(count)
                else:
                    # This product runs on, and the one before it is done with its stage.
                    plgpu.wgmma_wait(1)
                    pl.when(count > first)(lambda: self.release(count - 1))

            return accumulator[...]

        shape = blocks.height, self.halves * blocks.columns
        sums = pl.run_scoped(run_steps, plgpu.ACC(shape, jnp.float32))
        if blocks.workers == 1:
            self.release(first + self.steps - 1)
        return [self.halved(sums[start : start + SLAB]) for start in range(0, len(sums), SLAB)]

    def multiply_groups(self, first: jax.Array) -> Sums:
        """Runs the steps from `first` on, and adds up the groups' scaled sums in their order."""
        blocks = self.blocks
        groups = range(blocks.depth // GROUP)
        together = blocks.together(self.halves)

        def step(count: jax.Array, totals: Sums) -> Sums:
            stage = lax.rem(count, blocks.stages)
            plgpu.barrier_wait(self.shared.filled.at[stage])
            for slab in range(len(totals)):
                rows = pl.ds(self.role * blocks.height + slab * SLAB, SLAB)
                for start in groups[::together]:
                    batch = groups[start : start + together]
                    totals[slab] = self.add_groups(totals[slab], stage, rows, batch)
            plgpu.commit_smem()  # The scales must have been read before a copy replaces them.
            self.release(count)
            return totals

        zeros = plgpu.layout_cast(jnp.zeros((SLAB, blocks.columns), jnp.float32), MATRIX)
        totals = [[zeros] * self.halves for _ in range(blocks.height // SLAB)]
        return lax.fori_loop(first, first + self.steps, step, totals)

    def add_groups(
        self, totals: list[jax.Array], stage: jax.Array, rows: Any, groups: range
    ) -> list[jax.Array]:
        shared = self.shared
        columns = self.blocks.columns

        def multiply(*accumulators: Any) -> list[jax.Array]:
            for group, accumulator in zip(groups, accumulators, strict=True):
                span = pl.ds(group * GROUP, GROUP)
                weight = shared.weights.at[stage, :, span].transpose((1, 0))
                plgpu.wgmma(accumulator, shared.xs.at[stage, rows, span], weight)
            return [accumulator[...] for accumulator in accumulators]

        x_scales = [load(shared.x_scales.at[stage, group, rows], COLUMN) for group in groups]
        accumulator = plgpu.ACC((SLAB, self.halves * columns), jnp.float32)
        products = pl.run_scoped(multiply, *[accumulator] * len(groups))
        totals = list(totals)
        for group, sums, scales in zip(groups, products, x_scales, strict=True):
            for half, term in enumerate(self.halved(sums)):
                if self.weight_has_groups:
                    term *= _across(shared.weight_scales.at[stage, half, group, :columns])
                totals[half] += term * spread(scales, term.shape, 0, MATRIX)
        return totals

    def halved(self, sums: jax.Array) -> list[jax.Array]:
        columns = self.blocks.columns
        return [sums[:, half * columns : (half + 1) * columns] for half in range(self.halves)]

    def fetch_vectors(self, corner: _Corner) -> None:
        """The bias, and the scales that are applied at the end."""
        arrays = self.arrays
        shared = self.shared

        def copy(vector: Any, start: jax.Array, target: Any) -> None:
            source = vector.at[pl.ds(start, target.shape[0])]
            plgpu.copy_gmem_to_smem(source, target, shared.vectors_ready.at[self.role])

        if not self.x_has_groups:
            copy(arrays.x_scales.at[0], corner.row, shared.x_scales.at[self.role])
        if not self.weight_has_groups:
            for half in range(self.halves):
                scales = arrays.weight_scales.at[0, corner.expert, half]
                copy(scales, corner.column, shared.weight_scales.at[self.role, half])
        if arrays.bias is not None:
            copy(arrays.bias, corner.column, shared.biases.at[self.role])

    def fetch_residual(self, corner: _Corner) -> None:
        if self.arrays.residual is None:
            return
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        columns = pl.ds(corner.column, self.blocks.columns)
        source = self.arrays.residual.at[pl.ds(corner.row, SLAB), columns]
        ready = self.shared.residual_ready.at[self.role]
        plgpu.copy_gmem_to_smem(source, self.shared.staging.at[self.role], ready)

    def finished(self, slab: int, halves: list[jax.Array]) -> jax.Array:
        """From a slab's sums to its result [SLAB, columns]."""
        shared = self.shared
        columns = self.blocks.columns
        if not self.x_has_groups:
            scales = load(shared.x_scales.at[self.role, pl.ds(slab * SLAB, SLAB)], COLUMN)
            halves = [y * spread(scales, y.shape, 0, MATRIX) for y in halves]
        if not self.weight_has_groups:
            own = shared.weight_scales.at[self.role]
            halves = [y * _across(own.at[half, :columns]) for half, y in enumerate(halves)]
        y = halves[0]
        if self.halves == 2:
            y = silu(y) * halves[1]
        if self.arrays.bias is not None:
            y += _across(shared.biases.at[self.role, :columns])
        if self.arrays.residual is not None:
            plgpu.barrier_wait(shared.residual_ready.at[self.role])
            y += load(shared.staging.at[self.role], MATRIX).astype(jnp.float32)
        return y.astype(self.dtype)

    def write(self, result: jax.Array, corner: _Corner) -> None:
        """The copy engine leaves out whatever lies past an edge, unless the copy is contiguous."""
        arrays = self.arrays
        columns = self.blocks.columns
        staging = self.shared.staging.at[self.role]
        rows = pl.ds(corner.row, SLAB)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        if self.blocks.quantizes:
            wide = result.astype(jnp.float32)
            scales = scale_for(jnp.abs(wide).max(axis=1))
            store(staging, (wide * spread(reciprocal(scales), wide.shape, 0, MATRIX)).astype(FP8))
            store(self.shared.out_scales.at[self.role], scales)
        elif _is_swizzled(arrays.out.shape[1], arrays.out.shape[2], columns) or columns % 16:
            staging[...] = result
        else:
            store(staging, result)  # Pallas refuses an assignment with bank conflicts.
        plgpu.commit_smem()
        target = arrays.out.at[corner.split, rows, pl.ds(corner.column, columns)]
        plgpu.copy_smem_to_gmem(staging, target)
        if self.blocks.quantizes:
            self.write_scales(corner)

    def write_scales(self, corner: _Corner) -> None:
        """This copy is contiguous, so past the last row it would run on into the next group."""
        rows = self.arrays.out_scales.shape[1]
        height = min(SLAB, rows)

        @pl.when(corner.row < rows)
        def _write() -> None:
            group = lax.div(corner.column, GROUP)
            target = self.arrays.out_scales.at[group, pl.ds(corner.row, height)]
            plgpu.copy_smem_to_gmem(self.shared.out_scales.at[self.role, :height], target)


def _across(vector: Any) -> jax.Array:
    """A vector [columns] in shared memory, as every row of a float32 [SLAB, columns]."""
    return spread(load(vector, ROW).astype(jnp.float32), (SLAB, *vector.shape), 1, MATRIX)
