"""The first half of a gated MLP, silu(x @ gate.T) * (x @ up.T), as one kernel for Hopper GPUs.

As separate steps, both products go to device memory and back, which is a tenth of a prefill.
Here a thread block computes the same columns of both, and combines them in its registers. One
warpgroup only fetches, the others multiply, and two blocks that need the same x each fetch half
of it for both.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

DEPTH = 64  # of the summed axis, fetched at a time
BAND = 8  # row tiles that are worked on together, so that their x stays in the L2 cache
_SHARED_BYTES = 226 * 1024


class Tiles(NamedTuple):
    workers: int  # warpgroups that multiply
    rows: int  # of each worker
    columns: int  # of the result; twice as many are multiplied
    pair: int  # thread blocks that share x


def choose_tiles(rows: int, inner: int, multiprocessors: int) -> Tiles:
    is_short = rows <= 192 or 256 < rows <= 384
    workers, height = (min(3, pl.cdiv(rows, 64)), 64) if is_short else (2, 128)
    # With one tile of rows, x is small and sharing it only makes the two blocks wait.
    pair = 2 if rows > 256 else 1

    def cost(columns: int) -> float:
        tiles = pl.cdiv(rows, workers * height) * pl.cdiv(inner, pair * columns)
        return pl.cdiv(tiles, multiprocessors // pair) * columns * (1 if columns == 64 else 1.03)

    # The width that leaves the fewest multiprocessors idle in the last round.
    return Tiles(workers, height, 72 if rows % 8 else min((64, 72), key=cost), pair)


def gated_product(
    x: jax.Array,  # [rows, width]; the width is a multiple of 64
    weight: jax.Array,  # [2, inner, width]: gate, then up; inner is a multiple of 64, from 256
    multiprocessors: int,
    **kernel_options: Any,
) -> jax.Array:  # [rows, inner]
    (rows, width), inner = x.shape, weight.shape[1]
    workers, height, columns, pair = choose_tiles(rows, inner, multiprocessors)
    tall, steps = workers * height, width // DEPTH
    down, across = pl.cdiv(rows, tall), pl.cdiv(inner, pair * columns)
    band = max(size for size in range(1, BAND + 1) if down % size == 0)
    teams = min(multiprocessors // pair, down * across)
    stages = min(8, (_SHARED_BYTES // 2 - workers * 64 * columns) // ((tall + 2 * columns) * DEPTH))
    paired: dict[str, Any] = {"collective_axes": "member"} if pair > 1 else {}

    def gated(
        x: Any, weight: Any, out: Any, xs: Any, ws: Any, staging: Any, full: Any, empty: Any
    ) -> None:
        team, role = lax.axis_index("team"), lax.axis_index("role")
        member = lax.axis_index("member") if pair > 1 else 0
        turns = lax.div(down * across - team + (teams - 1), teams)

        def corner(turn: jax.Array) -> tuple[jax.Array, jax.Array]:
            tile = turn * teams + team
            row = lax.div(tile, band * across) * band + lax.rem(tile, band)
            return row * tall, (lax.rem(lax.div(tile, band), across) * pair + member) * columns

        def fetch(count: jax.Array) -> None:
            (row, column), slot = corner(lax.div(count, steps)), lax.rem(count, stages)
            depth = pl.ds(lax.rem(count, steps) * DEPTH, DEPTH)
            pl.when(count >= stages)(lambda: plgpu.barrier_wait(empty.at[slot]))
            plgpu.copy_gmem_to_smem(
                x.at[pl.ds(row, tall), depth], xs.at[slot], full.at[slot], **paired
            )
            for half in range(2):
                source = weight.at[half, pl.ds(column, columns), depth]
                target = ws.at[slot, pl.ds(half * columns, columns)]
                plgpu.copy_gmem_to_smem(source, target, full.at[slot])

        def multiply(first: jax.Array, accumulator: Any) -> jax.Array:
            def release(count: jax.Array) -> None:
                plgpu.barrier_arrive(empty.at[lax.rem(count, stages)])

            @pl.loop(first, first + steps)
            def _step(count: jax.Array) -> None:
                slot = lax.rem(count, stages)
                plgpu.barrier_wait(full.at[slot])
                own = xs.at[slot, pl.ds(role * height, height)]
                plgpu.wgmma(accumulator, own, ws.at[slot].transpose((1, 0)))
                plgpu.wgmma_wait(1)  # This product runs on; the one before is done with its slot.
                pl.when(count > first)(lambda: release(count - 1))

            both = accumulator[...]
            release(first + steps - 1)
            return both

        def work(turn: jax.Array) -> None:
            both = pl.run_scoped(
                functools.partial(multiply, turn * steps),
                plgpu.ACC((height, 2 * columns), jnp.float32),
            )
            row, column = corner(turn)
            for start in range(0, height, 64):
                # silu(g) = g/2 * (1 + tanh(g/2)), which takes one special function instead of two.
                gate, up = (
                    both[start : start + 64, :columns] * 0.5,
                    both[start : start + 64, columns:],
                )
                result = ((gate + gate * jnp.tanh(gate)) * up).astype(out.dtype)
                plgpu.wait_smem_to_gmem(0, wait_read_only=True)
                staging[role] = result
                plgpu.commit_smem()
                # The copy engine clips what lies past the edge, here as when fetching.
                target = out.at[pl.ds(row + role * height + start, 64), pl.ds(column, columns)]
                plgpu.copy_smem_to_gmem(staging.at[role], target)

        @pl.when(role == workers)
        def _fetcher() -> None:
            if height > 64:
                plgpu.set_max_registers(40, action="decrease")
            total = turns * steps
            pl.loop(0, total)(fetch)
            # A block must outlive its partner's last signals to it.
            last = lax.min(total, stages)
            pl.loop(0, last)(lambda slot: plgpu.barrier_wait(empty.at[slot]))

        @pl.when(role < workers)
        def _worker() -> None:
            if height > 64:
                plgpu.set_max_registers(232, action="increase")
            pl.loop(0, turns)(work)
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    swizzled = plgpu.TilingTransform((8, DEPTH)), plgpu.SwizzleTransform(128)
    barrier = (
        functools.partial(plgpu.ClusterBarrier, collective_axes=("member",))
        if pair > 1
        else plgpu.Barrier
    )
    cluster: dict[str, Any] = {"cluster": (pair,), "cluster_names": ("member",)} if pair > 1 else {}
    return plgpu.kernel(
        gated,
        out_type=jax.ShapeDtypeStruct((rows, inner), x.dtype),
        scratch_types=[
            plgpu.SMEM((stages, tall, DEPTH), x.dtype, transforms=swizzled),
            plgpu.SMEM((stages, 2 * columns, DEPTH), x.dtype, transforms=swizzled),
            plgpu.SMEM(
                (workers, 64, columns), x.dtype, transforms=() if columns % 64 else swizzled
            ),
            plgpu.Barrier(num_arrivals=3, num_barriers=stages),
            barrier(num_arrivals=workers, num_barriers=stages),
        ],
        grid=(teams,),
        grid_names=("team",),
        num_threads=workers + 1,
        thread_name="role",
        compiler_params=plgpu.CompilerParams(
            approx_math=True,
            lowering_semantics=plgpu.LoweringSemantics.Lane,
            reduction_scratch_bytes=0,
            unsafe_no_auto_barriers=True,
        ),
        **cluster,
        **kernel_options,
    )(jnp.pad(x, ((0, -rows % 8), (0, 0))), weight)
