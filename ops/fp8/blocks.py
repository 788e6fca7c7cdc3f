"""How `product` cuts an FP8 product into blocks.

Every choice that fits the card gets an estimate of its cycles, and the least wins. The rates come
from an H100's specification and from `benchmarks/fp8.py`, which times the choices.
"""

from __future__ import annotations

import functools
import itertools
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeGuard

from jaxserve.ops.fp8.quantized import GROUP, FP8Weight
from jaxserve.ops.linear.blocks import SLAB, Teamwork, cdiv, count_teams, round_up

SHARED_BYTES = 221 * 1024  # For the stages and the result. Barriers and vectors take the rest.
STAGE_BYTES = 48 * 1024  # A step has a fixed cost, so narrow blocks take deep ones, up to this.
MEMORY_A_CYCLE = 1750  # bytes that the whole card reads from device memory
SHALLOW_READING = 1.06  # how much longer that takes if a step reads only 128 bytes of each row
FETCHED_A_CYCLE = 48  # bytes that a multiprocessor gets from the L2 cache, while the others do too
KERNEL_CYCLES = 4000  # for one more small kernel
WAIT_CYCLES = 100  # from the end of a product until its sums can be read


class Problem(NamedTuple):
    rows: int
    inputs: int
    outputs: int
    halves: int = 1  # 2 for a gated product: a gate and an up for each output
    x_has_groups: bool = False  # If so, each group's sum is scaled and added to a float32 total.
    weight_has_groups: bool = False
    wants_fp8: bool = False  # whether the result goes on to another product


@dataclass(frozen=True)
class Blocks(Teamwork):
    """Its depth is a multiple of GROUP."""

    quantizes: bool = False  # whether the result is in FP8, with a block's columns as a group

    def together(self, halves: int) -> int:
        """The groups of a stage that are multiplied at once, each into sums of its own."""
        in_registers = max(1, GROUP // (halves * self.columns))
        return min(in_registers, self.depth // GROUP)


def can_take(weight: object) -> TypeGuard[FP8Weight]:
    """Whether the kernels can take one device's slice of a weight."""
    if not isinstance(weight, FP8Weight):
        return False
    outputs, inputs = weight.shape[-2:]
    groups_fit = weight.group >= inputs or (weight.group == GROUP and inputs % GROUP == 0)
    is_aligned = inputs % 64 == 0 and outputs % 8 == 0
    return groups_fit and is_aligned and inputs >= GROUP and outputs >= 64


@functools.cache
def choose_blocks(problem: Problem, multiprocessors: int, exact: bool) -> Blocks:
    return ranked_blocks(problem, multiprocessors, exact)[0]


def ranked_blocks(problem: Problem, multiprocessors: int, exact: bool) -> list[Blocks]:
    """Best first. All blocks that do not split the inputs sum in the same order."""
    may_split = not (exact or problem.halves == 2 or problem.wants_fp8)
    choices = itertools.product(
        range(SLAB, min(4 * SLAB, problem.rows + SLAB - 1) + 1, SLAB),
        range(16, min(256 // problem.halves, problem.outputs) + 1, 8),
        ("", "x", "weight") if problem.rows > 2 * SLAB else ("",),
        (1, 2, 4) if may_split else (1,),
    )
    fitting = filter(None, (fit(problem, multiprocessors, *choice) for choice in choices))
    return sorted(fitting, key=functools.partial(estimated_cycles, problem))


def expert_blocks(problem: Problem, multiprocessors: int, rows: int) -> Blocks:
    """For tiles of so many rows, each with its own weight. Wide blocks read x least often."""
    widths = [width for width in (GROUP, 64) if width <= problem.outputs]
    return next(filter(None, (fit(problem, multiprocessors, rows, width) for width in widths)))


def fit(
    problem: Problem,
    multiprocessors: int,
    rows: int,
    columns: int,
    shared: str = "",
    splits: int = 1,
) -> Blocks | None:
    """Blocks of rows by columns with as many stages as fit, or None if the card cannot run them."""
    height = 2 * SLAB if rows == 4 * SLAB else SLAB
    workers = rows // height
    width = problem.halves * columns
    if not _fits_registers(problem, workers, height, width):
        return None
    # Each of a pair fetches whole tiles of eight rows.
    if (shared == "x" and problem.rows < rows) or (shared == "weight" and columns % 16):
        return None
    groups = cdiv(problem.inputs, GROUP * splits)
    # Whole rows are one contiguous copy, which would run on into the next split.
    if splits > 1 and (groups < 4 or columns == problem.outputs):
        return None

    has_whole_slabs = problem.rows < SLAB or problem.rows % SLAB == 0
    has_whole_groups = columns == GROUP and problem.outputs % GROUP == 0
    quantizes = problem.wants_fp8 and has_whole_slabs and has_whole_groups
    scales = (
        rows * problem.x_has_groups
        + problem.halves * round_up(columns, 32) * problem.weight_has_groups
    )
    group_bytes = (rows + width) * GROUP + 4 * scales
    deepest = max(1, STAGE_BYTES // ((rows + width) * GROUP))
    deep = max(size for size in (1, 2, 4) if size <= min(deepest, groups))
    room = SHARED_BYTES - workers * SLAB * columns * (1 if quantizes else 2)
    stages = min(8, room // (deep * group_bytes))
    # A single worker holds two stages at a time, so it needs one more.
    if stages < (4 if workers == 1 else 3):
        return None
    blocks = Blocks(workers, height, columns, deep * GROUP, stages, 0, shared, splits, quantizes)
    down, across = blocks.counts(problem.rows, problem.outputs)
    teams = min(splits * down * across, count_teams(multiprocessors, shared))
    return replace(blocks, teams=teams)


def _fits_registers(problem: Problem, workers: int, height: int, width: int) -> bool:
    """A thread has a 128th of its worker's sums. With groups, it also has a slab of a group's."""
    slabs = height // SLAB + problem.x_has_groups
    needed = slabs * width // 2
    if problem.weight_has_groups:
        needed += width // 4
    if problem.x_has_groups:
        return needed <= (128 if workers == 3 else 192)
    return needed <= (96 if workers == 3 else 144)


def estimated_cycles(problem: Problem, blocks: Blocks) -> float:
    width = problem.halves * blocks.columns
    slabs = blocks.rows // SLAB
    x_rows = min(blocks.rows, problem.rows)

    # For one group of inputs. Shared memory moves a row of it each cycle, in or out.
    multiplying = max(2 * slabs * width, slabs * (SLAB + width) + x_rows + width)
    if problem.x_has_groups and blocks.workers == 1:
        multiplying += width + WAIT_CYCLES // blocks.together(problem.halves)
    elif problem.x_has_groups:  # One worker adds while another multiplies.
        multiplying += WAIT_CYCLES
    fetched = x_rows / (2 if blocks.shared == "x" else 1)
    fetched += width / (2 if blocks.shared == "weight" else 1)
    group = _overlapped(multiplying, fetched * GROUP / FETCHED_A_CYCLE)
    if blocks.stages < 4:
        group *= 1.03

    groups = round_up(cdiv(problem.inputs, blocks.splits), blocks.depth) // GROUP
    finishing = 500 + 3 * slabs * width
    down, across = blocks.counts(problem.rows, problem.outputs)
    count = blocks.splits * down * across
    reading = problem.halves * problem.outputs * problem.inputs / MEMORY_A_CYCLE / count
    if blocks.depth == GROUP:
        reading *= SHALLOW_READING
    # A last turn with few teams takes a whole block's time, and leaves the memory idle.
    turns, left = divmod(count, blocks.teams)
    cycles = turns * _overlapped(groups * group + finishing, blocks.teams * reading)
    if left:
        cycles += _overlapped(groups * group + finishing, left * reading)

    if blocks.splits > 1 or (problem.wants_fp8 and not blocks.quantizes):
        passed_on = 2 * (blocks.splits + 1) * problem.rows * problem.outputs
        cycles += KERNEL_CYCLES + passed_on / MEMORY_A_CYCLE
    return cycles


def _overlapped(first: float, second: float) -> float:
    """Two things that run at once still slow each other a little."""
    return max(first, second) + 0.1 * min(first, second)
