"""How `product` cuts a matrix product into blocks, and which products are better left to XLA.

The thresholds were measured on an H100, with `benchmarks/layer.py`.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

SLAB = 64  # Rows that the tensor cores multiply at a time.
WIDEST = 144  # Columns whose sums the registers can hold for four slabs.
WIDE_FOR_ONE = 112  # Columns from which a single worker falls behind the estimate of its cycles.
SHARED_BYTES = 222 * 1024  # For the stages and the result. Barriers and vectors take the rest.
IN_FLIGHT = 64 * 1024  # Bytes of the weight on their way to each thread block, to keep memory busy.
SMALL_WEIGHT = 2**22  # Elements. Such a weight is still in the L2 cache when it is read again.
FEW_OUTPUTS = 2048  # With no more, cuBLAS leaves much of the card idle.
MANY_ROWS = 512  # With more, cuBLAS is as fast at every product that has no gate.
# Counts of rows at which cuBLAS picks slow kernels for large weights. A long product has more than
# twice as many inputs as outputs.
SLOW_LONG_PRODUCTS = (192, 256)
SLOW_SHORT_PRODUCTS = (192,)
SPLITS = 4
SHORTEST_SPLIT = 512  # inputs
PRODUCTS_A_CYCLE = 2048  # that a multiprocessor's tensor cores add up
FETCHED_A_CYCLE = 21  # numbers that it gets from the L2 cache, while all the others do too
MOVED_A_CYCLE = 64  # numbers that go into or out of its shared memory


class Shape(NamedTuple):
    rows: int
    inputs: int
    outputs: int
    halves: int = 1  # 2 for a gated product: a gate and an up for each output
    result_bytes: int = 2  # of each number


@dataclass(frozen=True)
class Teamwork:
    """The static sizes that a product's kernel has in any dtype. `teams.py` follows them."""

    workers: int  # warpgroups that multiply
    height: int  # rows of each worker: one slab or two
    columns: int  # of the result, in a block
    depth: int  # inputs in a stage
    stages: int
    teams: int  # clusters of thread blocks, which share out the blocks
    shared: str = ""  # "x" or "weight", if a team is a pair that fetches half of that each
    splits: int = 1  # ranges of the inputs that are summed apart

    @property
    def rows(self) -> int:
        return self.workers * self.height

    @property
    def stride(self) -> int:
        """Rows from one block to the next."""
        return self.rows

    def counts(self, rows: int, outputs: int) -> tuple[int, int]:
        """The teams' blocks down the result, and across it."""
        return count_blocks(rows, outputs, self.stride, self.columns, self.shared)


@dataclass(frozen=True, kw_only=True)
class Blocks(Teamwork):
    pitch: int  # rows of x from one stage to the next; with fewer than a block's, they overlap
    fuses_norm: bool = False
    always_fuses_addends: bool = False  # if not, XLA adds them to tall blocks
    tile: int = 0  # rows that have one expert, in a grouped product. A block takes one tile.

    @property
    def stride(self) -> int:
        return self.tile or self.rows

    @property
    def fuses_addends(self) -> bool:
        """Whether the kernel adds the bias and the residual."""
        return self.splits == 1 and (self.height == SLAB or self.always_fuses_addends)

    def can_take_extra(self, inputs: int) -> bool:
        """Whether a second product with so many inputs can follow in the same stages."""
        return self.splits == 1 and inputs % 64 == 0 and inputs >= self.depth


def choose_blocks(shape: Shape, multiprocessors: int, may_fuse_norm: bool) -> Blocks | None:
    """The blocks for a product, or None if XLA is as fast or the kernel cannot take the shape."""
    rows, inputs, outputs, halves, _ = shape
    if inputs % 64 or outputs % 8 or outputs < 64:
        return None
    if rows <= SLAB:
        return _for_few_rows(shape, multiprocessors, may_fuse_norm)
    if halves == 2:
        return _for_gate(shape, multiprocessors)
    if rows > MANY_ROWS:
        return None
    if inputs > 2 * outputs:
        beats_cublas = outputs <= FEW_OUTPUTS or rows in SLOW_LONG_PRODUCTS
        return _split_inputs(shape, multiprocessors) if beats_cublas else None
    beats_cublas = inputs * outputs <= SMALL_WEIGHT or rows in SLOW_SHORT_PRODUCTS
    return _slab_by_slab(shape, multiprocessors) if beats_cublas else None


def choose_exact_blocks(shape: Shape, multiprocessors: int) -> Blocks:
    """Blocks that sum all the inputs in one run, and leave nothing to XLA but the norm."""
    if shape.rows <= SLAB:
        blocks = _for_few_rows(shape, multiprocessors, may_fuse_norm=False)
    elif shape.halves == 2:
        blocks = _for_gate(shape, multiprocessors)
    else:
        blocks = _unsplit(shape, multiprocessors)
    return replace(blocks, always_fuses_addends=True)


def expert_blocks(tile: Shape, tiles: int, multiprocessors: int) -> Blocks:
    """For so many tiles of that shape, each with its own weight. Wide blocks read x least often."""
    widest = (256 if tile.rows > SLAB else 128) // tile.halves
    to_fill = round_up(cdiv(tiles * tile.outputs, multiprocessors), 16)
    columns = min(widest, to_fill, tile.outputs)
    blocks = _fit(tile, multiprocessors, round_up(tile.rows, SLAB), columns)
    teams = min(tiles * cdiv(tile.outputs, columns), multiprocessors)
    return replace(blocks, teams=teams, tile=tile.rows)


def narrow_blocks(shape: Shape, multiprocessors: int) -> Blocks | None:
    """For a few outputs, as LoRA's first product has. Only splitting the inputs fills the card."""
    if shape.rows > MANY_ROWS or shape.inputs % 64 or shape.outputs % 64:
        return None
    count = cdiv(shape.rows, SLAB) * shape.outputs // 64
    splits = max(1, min(multiprocessors // count, shape.inputs // SHORTEST_SPLIT))
    return _fit(shape, multiprocessors, SLAB, 64, splits=splits)


def _unsplit(shape: Shape, multiprocessors: int) -> Blocks:
    """The blocks that should take the fewest cycles."""

    def cycles(size: tuple[int, int, str]) -> float:
        rows, columns, shared = size
        down, across = count_blocks(shape.rows, shape.outputs, *size)
        moved = rows // SLAB * (SLAB + columns) + rows + columns
        multiplying = max(rows * columns / PRODUCTS_A_CYCLE, moved / MOVED_A_CYCLE)
        fetched = rows / (2 if shared == "x" else 1) + columns / (2 if shared == "weight" else 1)
        fetching = fetched / FETCHED_A_CYCLE
        # The two overlap, but not wholly.
        one_input = max(multiplying, fetching) + 0.1 * min(multiplying, fetching)
        return cdiv(down * across, count_teams(multiprocessors, shared)) * one_input

    sizes = [
        (rows, columns, shared)
        for rows in (SLAB, 2 * SLAB, 3 * SLAB, 4 * SLAB)
        for columns in range(16, min(WIDEST, shape.outputs) + 1, 8)
        for shared in (("", "x", "weight") if rows <= shape.rows else ("",))
        if shared != "weight" or columns % 16 == 0  # Each of a pair fetches whole tiles of eight.
        if _staging_bytes(shape, rows, columns) + 3 * 128 * (rows + columns) <= SHARED_BYTES
    ]
    rows, columns, shared = min(sizes, key=cycles)
    if rows == SLAB and shared == "weight" and columns >= WIDE_FOR_ONE:
        # The pair does the same work sooner with two workers each, and half the columns.
        return _fit(shape, multiprocessors, 2 * SLAB, columns // 2, depth=64)
    # A single worker holds two stages at a time, so a few deep ones leave little on its way.
    is_shallow = rows > 2 * SLAB or (rows == SLAB and columns > SLAB)
    return _fit(shape, multiprocessors, rows, columns, 64 if is_shallow else 128, shared=shared)


def count_blocks(
    rows: int, outputs: int, stride: int, columns: int, shared: str
) -> tuple[int, int]:
    down = cdiv(rows, stride * (2 if shared == "weight" else 1))
    return down, cdiv(outputs, columns * (2 if shared == "x" else 1))


def count_teams(multiprocessors: int, shared: str) -> int:
    return multiprocessors // (2 if shared else 1)


def _staging_bytes(shape: Shape, rows: int, columns: int) -> int:
    """Each worker has room for one slab of the result."""
    return rows // _height(rows) * SLAB * columns * shape.result_bytes


def _height(rows: int) -> int:
    return 2 * SLAB if rows == 4 * SLAB else SLAB


def _for_few_rows(shape: Shape, multiprocessors: int, may_fuse_norm: bool) -> Blocks:
    """Each thread block streams its own part of the weight, and all read the same x."""
    columns = _columns_to_fill(shape, multiprocessors)
    multiplied = shape.halves * columns
    # Every thread block norms all of x, which hides behind the stream only if that is wide enough.
    fuses_norm = may_fuse_norm and shape.rows <= 2 * multiplied and shape.inputs >= 128
    # A step has a fixed cost, so narrow blocks take deep ones.
    is_narrow = multiplied < (64 if fuses_norm else 32)
    depth = 256 if is_narrow else 128
    return _fit(shape, multiprocessors, SLAB, columns, depth, fuses_norm=fuses_norm)


def _for_gate(shape: Shape, multiprocessors: int) -> Blocks:
    if shape.rows <= 3 * SLAB:
        columns = _columns_to_fill(shape, multiprocessors)
        return _fit(shape, multiprocessors, round_up(shape.rows, SLAB), columns)
    rows = 3 * SLAB if 256 < shape.rows <= 384 else 4 * SLAB
    # With one block of rows, x is small and sharing it only makes the thread blocks wait.
    shared = "x" if shape.rows > 256 else ""

    def cost(columns: int) -> float:
        down, across = count_blocks(shape.rows, shape.outputs, rows, columns, shared)
        turns = cdiv(down * across, count_teams(multiprocessors, shared))
        return turns * columns * (1 if columns == 64 else 1.03)

    # The width that leaves the fewest multiprocessors idle in the last turn.
    columns = min((64, 72), key=cost)
    return _fit(shape, multiprocessors, rows, columns, depth=64, shared=shared)


def _split_inputs(shape: Shape, multiprocessors: int) -> Blocks | None:
    """Splitting lets blocks be larger, so that each multiprocessor fetches less."""
    sizes = []
    for rows in (4 * SLAB, 3 * SLAB, 2 * SLAB, SLAB):
        down = cdiv(shape.rows, rows)
        across = max(1, multiprocessors // (SPLITS * down))
        columns = round_up(cdiv(shape.outputs, across), 8)
        # A short last block would run ahead, and the weight would be read from memory twice.
        is_even = shape.rows % rows == 0 if down > 1 else shape.rows > rows - SLAB
        fits_registers = columns <= (192 if rows <= 2 * SLAB else WIDEST)
        if is_even and fits_registers:
            sizes.append((rows, columns))
    if not sizes:
        return None
    rows, columns = min(sizes, key=sum)
    return _fit(shape, multiprocessors, rows, columns, splits=SPLITS)


def _slab_by_slab(shape: Shape, multiprocessors: int) -> Blocks:
    """The thread blocks of each slab read the whole weight, mostly from the L2 cache."""
    columns = _columns_to_fill(shape, multiprocessors // cdiv(shape.rows, SLAB))
    return _fit(shape, multiprocessors, SLAB, columns)


def _columns_to_fill(shape: Shape, thread_blocks: int) -> int:
    """The width at which so many thread blocks cover the outputs evenly, in the fewest turns."""
    turns = cdiv(shape.halves * shape.outputs, WIDEST * thread_blocks)
    return max(16, round_up(cdiv(shape.outputs, turns * thread_blocks), 8))


def _fit(
    shape: Shape,
    multiprocessors: int,
    rows: int,
    columns: int,
    depth: int = 128,  # at most
    *,
    shared: str = "",
    splits: int = 1,
    fuses_norm: bool = False,
) -> Blocks:
    """Blocks of rows by columns, with the stages that shared memory has room for."""
    height = _height(rows)
    workers = rows // height
    multiplied = shape.halves * columns

    def stages_in_room(depth: int, pitch: int = rows) -> int:
        room = (SHARED_BYTES - _staging_bytes(shape, rows, columns)) // 2 - (rows - pitch) * depth
        return room // ((pitch + multiplied) * depth)

    # A single worker holds two stages at a time, so it needs one more.
    fewest_stages = 4 if workers == 1 else 3
    while depth > 64 and (depth > shape.inputs or stages_in_room(depth) < fewest_stages):
        depth //= 2
    wanted = 8
    pitch = rows
    if shape.rows <= SLAB:
        wanted = min(wanted, max(fewest_stages, IN_FLIGHT // (2 * multiplied * depth)))
        # Overlapping the stages' slabs is a little slower, but makes room for a long stream.
        if stages_in_room(depth) < wanted < shape.inputs // depth:
            pitch = round_up(shape.rows, 8)
    stages = min(stages_in_room(depth, pitch), wanted)
    down, across = count_blocks(shape.rows, shape.outputs, rows, columns, shared)
    teams = min(splits * down * across, count_teams(multiprocessors, shared))
    fuses_norm = fuses_norm and depth >= 128
    sizes = workers, height, columns, depth, stages, teams, shared, splits
    return Blocks(*sizes, pitch=pitch, fuses_norm=fuses_norm)


def cdiv(x: int, y: int) -> int:
    return -(-x // y)


def round_up(x: int, multiple: int) -> int:
    return cdiv(x, multiple) * multiple
