"""What the bfloat16 and FP8 products have in common: who computes which block, and in what role.

A *team* is one thread block, or a pair that shares its copies. It takes a block of the result each
turn. In a thread block the last warpgroup fetches, and the others, the workers, multiply.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxserve.ops.linear.blocks import Teamwork
from jaxserve.ops.mosaic import compiler_params

BAND = 8  # Blocks of rows that are worked on together, so that their x stays in the L2 cache.


class Place(NamedTuple):
    """Of a block, counted in blocks."""

    split: jax.Array
    row: jax.Array
    column: jax.Array


def kernel(body: Callable[..., None], blocks: Teamwork, out_type: Any, scratch_types: Any) -> Any:
    pairs: dict[str, Any] = {"cluster": (2,), "cluster_names": ("member",)}
    return plgpu.kernel(
        body,
        out_type=out_type,
        scratch_types=scratch_types,
        grid=(blocks.teams,),
        grid_names=("team",),
        num_threads=blocks.workers + 1,
        thread_name="role",
        compiler_params=compiler_params(approx_math=True, unsafe_no_auto_barriers=True),
        **(pairs if blocks.shared else {}),
    )


def emptied_barriers(blocks: Teamwork) -> Any:
    """One for each stage. In a pair, the workers of both must be done with a stage."""
    counts: dict[str, Any] = {"num_arrivals": blocks.workers, "num_barriers": blocks.stages}
    if blocks.shared:
        return plgpu.ClusterBarrier(collective_axes=("member",), **counts)
    return plgpu.Barrier(**counts)


class Team:
    """A thread block's share of a result of `down` by `across` blocks."""

    def __init__(self, blocks: Teamwork, down: int, across: int, used: Any) -> None:
        """In a grouped product, `used` [1] says how many blocks of rows have an expert."""
        self._blocks = blocks
        self._down = down
        self._across = across
        self._used = used
        self._number = lax.axis_index("team")
        self.role = lax.axis_index("role")

    def run(
        self,
        fetch: Callable[[jax.Array], None],  # a turn's copies, in `steps` stages
        work: Callable[[jax.Array], None],  # a turn's products, and their result
        steps: int,
        emptied: Any,  # from `emptied_barriers`
        registers: tuple[int, int] | None,  # of the fetcher and of a worker, if they are to differ
    ) -> None:
        blocks = self._blocks
        down = self._down if self._used is None else self._used[0]
        count = blocks.splits * down * self._across
        turns = lax.div(count - self._number + (blocks.teams - 1), blocks.teams)

        @pl.when(self.role == blocks.workers)
        def _fetcher() -> None:
            if registers:
                plgpu.set_max_registers(registers[0], action="decrease")
            pl.loop(0, turns)(fetch)
            if blocks.shared:
                # A thread block must outlive its partner's last signals to it.
                stages = lax.min(turns * steps, blocks.stages)
                pl.loop(0, stages)(lambda stage: plgpu.barrier_wait(emptied.at[stage]))

        @pl.when(self.role < blocks.workers)
        def _worker() -> None:
            if registers:
                plgpu.set_max_registers(registers[1], action="increase")
            pl.loop(0, turns)(work)
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    def place(self, turn: jax.Array) -> Place:
        blocks = self._blocks
        bands = range(1, BAND + 1) if self._used is None else [1]
        band = max(size for size in bands if self._down % size == 0)
        block = turn * blocks.teams + self._number
        split = lax.rem(block, blocks.splits)
        block = lax.div(block, blocks.splits)
        row = lax.div(block, band * self._across) * band + lax.rem(block, band)
        column = lax.rem(lax.div(block, band), self._across)
        if blocks.shared == "x":
            column = 2 * column + lax.axis_index("member")
        if blocks.shared == "weight":
            row = 2 * row + lax.axis_index("member")
        return Place(split, row, column)
