"""`residual + gate(norm(x) @ weight.T) + bias` as one kernel for Hopper GPUs.

The result is cut into blocks (`blocks.py`). In a thread block, one warpgroup fetches x and the
weight into a ring of stages in shared memory, and the others, the workers, multiply them.
LoRA's second product is a few more steps of the same ring, from another pair of arrays.
For a mixture of experts, each block of rows has a weight of its own.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jaxserve.ops.linear import teams
from jaxserve.ops.linear.blocks import SLAB, Blocks
from jaxserve.ops.mosaic import COLUMN, MATRIX, ROW, STRIP, load, silu, spread, store
from jaxserve.ops.norm import Norm, rms_norm


class _Arrays(NamedTuple):
    """The kernel's arrays in device memory."""

    x: Any  # [rows, inputs]
    weight: Any  # [halves, outputs, inputs]; with `owners`, that for each expert
    out: Any  # [splits, rows, outputs]
    scale: Any = None  # [inputs]
    bias: Any = None  # [outputs]
    residual: Any = None  # [rows, outputs]
    extra_x: Any = None  # [rows, extra inputs]
    extra_weight: Any = None  # [halves, outputs, extra inputs]
    owners: Any = None  # [tiles]: each one's expert
    used: Any = None  # [1]: the tiles that have an expert, which come first


class _Shared(NamedTuple):
    """The kernel's buffers and barriers in shared memory."""

    xs: Any  # [stages * pitch and more, depth]
    weights: Any  # [stages, halves * columns, depth]
    staging: Any  # [workers, SLAB, columns]: the residual on its way in, and the result out
    filled: Any  # a barrier for each stage
    emptied: Any  # a barrier for each stage
    scales: Any = None  # [stages, depth]
    factors: Any = None  # [workers, SLAB]: what the norm multiplies each row by
    biases: Any = None  # [workers, columns and more]
    addend_ready: Any = None  # a barrier for each worker


def product(
    x: jax.Array,  # [rows, inputs]
    weight: jax.Array,  # [halves, outputs, inputs]; two halves give silu(gate) * up
    blocks: Blocks,
    *,
    norm: Norm | None = None,
    bias: jax.Array | None = None,  # [outputs], added after the gate
    residual: jax.Array | None = None,  # [rows, outputs]
    extra: tuple[jax.Array, jax.Array] | None = None,  # a second x and weight, added to the sums
    dtype: DTypeLike | None = None,  # of the result, if not that of x
) -> jax.Array:  # [rows, outputs]
    """What these blocks cannot fuse, XLA does before or after the kernel."""
    assert extra is None or (norm is None and blocks.can_take_extra(extra[0].shape[1]))
    if norm is not None and not blocks.fuses_norm:
        x = rms_norm(x, norm)
        norm = None
    dtype = jnp.dtype(x.dtype if dtype is None else dtype)
    operands = {"x": _padded(x), "weight": weight, "scale": None if norm is None else norm.weight}
    if extra is not None:
        operands |= {"extra_x": _padded(extra[0]), "extra_weight": extra[1]}
    if blocks.fuses_addends:
        operands |= {"bias": bias, "residual": residual}
        return _run(operands, blocks, len(x), dtype, norm)[0]

    terms = list(_run(operands, blocks, len(x), dtype, norm))
    terms += [addend for addend in (bias, residual) if addend is not None]
    if len(terms) == 1:
        return terms[0]
    total = functools.reduce(jnp.add, (term.astype(jnp.float32) for term in terms))
    # Without the barrier XLA sums again inside the next norm, which then takes twice as long.
    return lax.optimization_barrier(total.astype(dtype))


def grouped_product(
    x: jax.Array,  # [tiles * blocks.tile, inputs]
    weight: jax.Array,  # [experts, halves, outputs, inputs]; two halves give silu(gate) * up
    owners: jax.Array,
    used: jax.Array,
    blocks: Blocks,
) -> jax.Array:  # [tiles * blocks.tile, outputs]; the rows of unused tiles are not written
    """Reads only the experts in use."""
    operands = {"x": x, "weight": weight, "owners": owners, "used": used}
    return _run(operands, blocks, len(x), x.dtype)[0]


def split_sums(x: jax.Array, weight: jax.Array, blocks: Blocks) -> jax.Array:
    """[splits, rows, outputs], for a caller that adds them up with other work."""
    padded = _padded(x)
    return _run({"x": padded, "weight": weight}, blocks, len(padded), x.dtype)[:, : len(x)]


def _run(
    given: Mapping[str, Any], blocks: Blocks, rows: int, dtype: Any, norm: Norm | None = None
) -> jax.Array:  # [splits, rows, outputs]
    """`given` has fields of `_Arrays`."""
    operands = {name: array for name, array in given.items() if array is not None}
    outputs = operands["weight"].shape[-2]

    def linear(*refs: Any, **scratch: Any) -> None:
        arrays = _Arrays(**dict(zip([*operands, "out"], refs, strict=True)))
        _ThreadBlock(blocks, arrays, _Shared(**scratch), norm).run()

    out_type = jax.ShapeDtypeStruct((blocks.splits, rows, outputs), dtype)
    scratch_types = _scratch_types(blocks, rows, operands, dtype)
    return teams.kernel(linear, blocks, out_type, scratch_types)(*operands.values())


def _padded(x: jax.Array) -> jax.Array:
    """The tensor cores read rows in eights."""
    return jnp.pad(x, ((0, -len(x) % 8), (0, 0)))


def _scratch_types(
    blocks: Blocks, rows: int, operands: dict[str, jax.Array], result: Any
) -> dict[str, Any]:
    dtype = operands["x"].dtype
    halves = operands["weight"].shape[-3]
    stages = blocks.stages
    columns = blocks.columns
    workers = blocks.workers
    swizzled = (plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128))
    for_result = (plgpu.TilingTransform((8, 128 // result.itemsize)), plgpu.SwizzleTransform(128))
    if_aligned = for_result if _is_swizzled(rows, columns) else ()
    # A slab may reach into the next stages' rows of x. Those rows of the result are never stored.
    x_rows = (stages - 1) * blocks.pitch + blocks.rows
    copies = 1 + halves + ("scale" in operands)
    addends = ("bias" in operands) + ("residual" in operands)

    types: dict[str, Any] = {
        "xs": plgpu.SMEM((x_rows, blocks.depth), dtype, transforms=swizzled),
        "weights": plgpu.SMEM((stages, halves * columns, blocks.depth), dtype, transforms=swizzled),
        "staging": plgpu.SMEM((workers, SLAB, columns), result, transforms=if_aligned),
        "filled": plgpu.Barrier(num_arrivals=copies, num_barriers=stages),
        "emptied": teams.emptied_barriers(blocks),
    }
    if "scale" in operands:
        types["scales"] = plgpu.SMEM((stages, blocks.depth), dtype)
        types["factors"] = plgpu.SMEM((workers, SLAB), jnp.float32)
    if "bias" in operands:
        # A copy must be a multiple of 128 bytes.
        types["biases"] = plgpu.SMEM((workers, pl.cdiv(columns, 64) * 64), dtype)
    if addends:
        types["addend_ready"] = plgpu.Barrier(num_arrivals=addends, num_barriers=workers)
    return types


def _is_swizzled(rows: int, columns: int) -> bool:
    """Whether the staging buffer can be swizzled, for a result of so many rows."""
    return rows % 8 == 0 and columns % 64 == 0


@dataclass
class _ThreadBlock:
    """The code of one thread block."""

    blocks: Blocks
    arrays: _Arrays
    shared: _Shared
    norm: Norm | None  # for its constants

    def __post_init__(self) -> None:
        blocks = self.blocks
        _, rows, outputs = self.arrays.out.shape
        self.halves, _, self.inputs = self.arrays.weight.shape[-3:]
        self.own_steps = pl.cdiv(self.inputs, blocks.depth * blocks.splits)
        extra_inputs = 0 if self.arrays.extra_x is None else self.arrays.extra_x.shape[1]
        self.steps = self.own_steps + pl.cdiv(extra_inputs, blocks.depth)
        self.team = teams.Team(blocks, *blocks.counts(rows, outputs), self.arrays.used)
        self.role = self.team.role

    def run(self) -> None:
        blocks = self.blocks
        is_wide = blocks.workers == 2 and self.halves * blocks.columns > 192
        registers = (40, 232) if blocks.height > SLAB or is_wide else None
        self.team.run(self.fetch, self.work, self.steps, self.shared.emptied, registers)

    def corner(self, turn: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The split, first row and first column of this turn's block."""
        split, row, column = self.team.place(turn)
        return split, row * self.blocks.stride, column * self.blocks.columns

    def fetch(self, turn: jax.Array) -> None:
        """The copy engine gives zeros for whatever lies past an edge."""
        blocks = self.blocks
        arrays = self.arrays
        shared = self.shared
        split, row, column = self.corner(turn)
        axes = {blocks.shared: "member"}
        height = min(blocks.stride, arrays.x.shape[0])
        own_weight = arrays.weight
        if blocks.tile:
            own_weight = own_weight.at[arrays.owners[lax.div(row, blocks.tile)]]

        def fetch_step(step: jax.Array, is_extra: bool = False) -> None:
            x = arrays.extra_x if is_extra else arrays.x
            weight = arrays.extra_weight if is_extra else own_weight
            count = turn * self.steps + step
            stage = lax.rem(count, blocks.stages)
            index = step - self.own_steps if is_extra else split * self.steps + step
            span = pl.ds(index * blocks.depth, blocks.depth)
            filled = shared.filled.at[stage]
            pl.when(count >= blocks.stages)(lambda: plgpu.barrier_wait(shared.emptied.at[stage]))
            for half in range(self.halves):
                source = weight.at[half, pl.ds(column, blocks.columns), span]
                target = shared.weights.at[stage, pl.ds(half * blocks.columns, blocks.columns)]
                plgpu.copy_gmem_to_smem(source, target, filled, collective_axes=axes.get("weight"))
            source = x.at[pl.ds(row, height), span]
            target = shared.xs.at[pl.ds(stage * blocks.pitch, height)]
            plgpu.copy_gmem_to_smem(source, target, filled, collective_axes=axes.get("x"))
            if arrays.scale is not None:
                plgpu.copy_gmem_to_smem(arrays.scale.at[span], shared.scales.at[stage], filled)

        pl.loop(0, self.own_steps)(fetch_step)
        if arrays.extra_x is not None:
            pl.loop(self.own_steps, self.steps)(functools.partial(fetch_step, is_extra=True))

    def work(self, turn: jax.Array) -> None:
        blocks = self.blocks
        split, row, column = self.corner(turn)
        row += self.role * blocks.height
        columns = pl.ds(column, blocks.columns)
        self.fetch_addends(row, columns)
        accumulator = plgpu.ACC((blocks.height, self.halves * blocks.columns), jnp.float32)
        sums = pl.run_scoped(functools.partial(self.multiply, turn * self.steps), accumulator)
        stored = min(SLAB, blocks.stride)
        for start in range(0, blocks.height, SLAB):
            if start and self.shared.addend_ready is not None:
                self.fetch_addends(row + start, columns)
            target = self.arrays.out.at[split, pl.ds(row + start, stored), columns]
            self.finish(sums[start : start + SLAB], target)

    def multiply(self, first: jax.Array, accumulator: Any) -> jax.Array:
        """Runs the steps from `first` on, and gives the sums [height, halves * columns]."""
        blocks = self.blocks
        shared = self.shared

        def release(count: jax.Array) -> None:
            plgpu.barrier_arrive(shared.emptied.at[lax.rem(count, blocks.stages)])

        def step(count: jax.Array, squares: jax.Array | None) -> jax.Array | None:
            stage = lax.rem(count, blocks.stages)
            x = shared.xs.at[pl.ds(stage * blocks.pitch + self.role * blocks.height, blocks.height)]
            plgpu.barrier_wait(shared.filled.at[stage])
            if squares is not None:
                squares = self.scale_in_place(x.at[: len(squares)], stage, squares)
            plgpu.wgmma(accumulator, x, shared.weights.at[stage].transpose((1, 0)))
            if blocks.workers > 1:
                # The other workers keep the tensor cores busy, so the stage can go back at once.
                plgpu.wgmma_wait(0)
                release(count)
            else:
                # This product runs on, and the one before it is done with its stage.
                plgpu.wgmma_wait(1)
                pl.when(count > first)(lambda: release(count - 1))
            return squares

        squares = None
        if shared.scales is not None:
            height = min(SLAB, self.arrays.x.shape[0])
            squares = plgpu.layout_cast(jnp.zeros((height, 128), jnp.float32), STRIP)
        squares = lax.fori_loop(first, first + self.steps, step, squares)
        factors = None if squares is None else self.norm_factors(squares)
        sums = accumulator[...]
        if blocks.workers == 1:
            release(first + self.steps - 1)
        return sums if factors is None else sums * spread(factors, sums.shape, 0, MATRIX)

    def scale_in_place(self, x: Any, stage: jax.Array, squares: jax.Array) -> jax.Array:
        """Multiplies x [rows, depth] by the norm's scale, and adds to its squares [rows, 128]."""
        assert self.norm is not None
        for start in range(0, x.shape[1], 128):
            span = pl.ds(start, 128)
            strip = load(x.at[:, span], STRIP)
            wide = strip.astype(jnp.float32)
            scale = load(self.shared.scales.at[stage, span], STRIP.reduce(0))
            if self.norm.offset:
                scale = scale.astype(jnp.float32) + self.norm.offset
                scaled = (wide * spread(scale, strip.shape, 1, STRIP)).astype(strip.dtype)
            else:
                scaled = strip * spread(scale, strip.shape, 1, STRIP)
            store(x.at[:, span], scaled)
            squares += wide * wide
        plgpu.commit_smem()
        return squares

    def norm_factors(self, squares: jax.Array) -> jax.Array:
        """The norm divides a whole row by one number, so the division can wait until the end."""
        assert self.norm is not None
        factors = self.shared.factors.at[self.role]
        mean_squares = squares.sum(axis=1) * (1 / self.inputs)
        store(factors.at[: len(squares)], lax.rsqrt(mean_squares + self.norm.eps))
        plgpu.commit_smem()  # Other warps hold these rows' sums, and wait here for the store.
        return load(factors, COLUMN)

    def fetch_addends(self, row: jax.Array, columns: Any) -> None:
        arrays = self.arrays
        shared = self.shared
        if shared.addend_ready is None:
            return
        ready = shared.addend_ready.at[self.role]
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        if arrays.bias is not None:
            source = arrays.bias.at[pl.ds(columns.start, shared.biases.shape[1])]
            plgpu.copy_gmem_to_smem(source, shared.biases.at[self.role], ready)
        if arrays.residual is not None:
            source = arrays.residual.at[pl.ds(row, SLAB), columns]
            plgpu.copy_gmem_to_smem(source, shared.staging.at[self.role], ready)

    def finish(self, y: jax.Array, target: Any) -> None:
        """From the sums [SLAB, halves * columns] to the result in device memory."""
        arrays = self.arrays
        shared = self.shared
        width = self.blocks.columns
        staging = shared.staging.at[self.role]
        if self.halves == 2:
            y = silu(y[:, :width]) * y[:, width:]
        if shared.addend_ready is not None:
            plgpu.barrier_wait(shared.addend_ready.at[self.role])
        if arrays.bias is not None:
            bias = load(shared.biases.at[self.role, :width], ROW)
            y += spread(bias.astype(jnp.float32), y.shape, 1, MATRIX)
        if arrays.residual is not None:
            y += load(staging, MATRIX).astype(jnp.float32)
        result = y.astype(staging.dtype)
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        if _is_swizzled(arrays.out.shape[1], width) or (width % 16 and result.itemsize == 2):
            staging[...] = result
        else:
            store(staging, result)  # Pallas refuses an assignment with bank conflicts.
        plgpu.commit_smem()
        # The copy engine leaves out whatever lies past an edge.
        plgpu.copy_smem_to_gmem(staging.at[: target.shape[0]], target)
