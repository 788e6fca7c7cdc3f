"""Exact attention gives a query the same bits, however its step was cut into tiles."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxserve.ops.attention import Attention, hopper, kv
from jaxserve.ops.attention.segments import SEGMENTS, STARTS, ExactTiling, ExactWindowTiling
from jaxserve.ops.attention.tiles import BLOCK, Tile
from tests.ops.attention_cases import (
    Batch,
    dense_attention,
    fill,
    lay_out,
    prefix,
    random_forest,
    row,
)
from tests.ops.kernels import interpreted_in_order, lowers_for_cuda, needs_interpreter, on_hopper

CHUNK = 5
# The second row ends just after the start of a segment, so that a chunk and a move both cross it.
NESTED = [prefix(290, row(40), prefix(260, row(220), row(9)))]

_run = jax.jit(lambda attention, *arrays: attention(*arrays), static_argnums=0)


def last_results(kernel, heads, forest, dtype, window=None, exact=True, ways=None):
    """The result of each row's last query, as each way of computing it gives it, and the truth."""
    whole = lay_out(forest, 32)
    count = len(whole.stops)
    build = functools.partial(Attention, kernel, *heads, 32, window=window, exact=exact)
    chunks = Batch(whole.stops - CHUNK, whole.stops, whole.table, 32)
    q, pages = fill(build(CHUNK * count, count), chunks, dtype)
    last = q[CHUNK - 1 :: CHUNK]

    def run(attention, q, rows, starts, share=False, moved=0):
        stops, table = whole.stops[rows], whole.table[rows]
        work = attention.plan(starts[rows] - moved, stops - moved, table, share)
        work = attention.tiling.advanced(work, np.full(attention.tokens, moved, np.int32))
        return np.asarray(_run(attention, q, pages, table, work))

    def alone(i):
        return run(build(1, 1), last[i : i + 1], [i], whole.starts)

    everyone = functools.partial(run, rows=slice(None))
    decode = functools.partial(everyone, build(count, count), last, starts=whole.starts)
    prefill = functools.partial(everyone, q=q, starts=chunks.starts)
    ends = slice(CHUNK - 1, None, CHUNK)
    every_way = {
        "prefill": lambda: prefill(build(len(q), count))[ends],
        "shared and moved": lambda: decode(share=True, moved=7),
        "alone": lambda: np.concatenate([alone(i) for i in range(count)]),
        "split prefill": lambda: prefill(build(len(q), len(q)))[ends],
        "shared": lambda: decode(share=True),
        "apart": decode,
    }
    results = {way: every_way[way]() for way in ways or every_way}
    return results, dense_attention(last, pages, whole, window)


def assert_same_and_right(results, truth, tolerance):
    first, *_ = results.values()
    for way, result in results.items():
        np.testing.assert_array_equal(result.view(np.uint8), first.view(np.uint8), way)
    error = np.linalg.norm(first.astype(np.float64) - truth, axis=-1)
    assert (error / np.linalg.norm(truth, axis=-1)).max() < tolerance


def differ(results):
    return len({result.tobytes() for result in results.values()}) > 1


@pytest.mark.parametrize("window", [None, pytest.param(500, marks=pytest.mark.wide)])
def test_xla_gives_the_same_bits_every_way(window):
    assert_same_and_right(*last_results("xla", (2, 3, 8), NESTED, np.float32, window), 1e-5)


def test_plain_attention_does_not():
    ways = ["prefill", "shared"]
    assert differ(last_results("xla", (2, 3, 8), NESTED, np.float32, exact=False, ways=ways)[0])


@needs_interpreter
@pytest.mark.parametrize(
    "heads, window, exact",
    [((1, 7, 128), None, True), ((1, 2, 256), 300, True), ((1, 3, 64), None, False)],
    ids=["plain", "large heads in a window", "control"],
)
def test_hopper_in_the_interpreter(heads, window, exact, capsys, monkeypatch):
    monkeypatch.setattr(hopper, "RESIDENT", 4)
    monkeypatch.setattr(hopper, "WAVES", 1)
    forest = [prefix(290, row(40), row(224))]
    ways = ["prefill", "shared and moved"]
    with interpreted_in_order():
        results, truth = last_results("hopper", heads, forest, jnp.bfloat16, window, exact, ways)
    assert "RACE DETECTED" not in capsys.readouterr().out
    if exact:
        assert_same_and_right(results, truth, 1e-2)
    else:
        assert differ(results)


@on_hopper
@pytest.mark.parametrize(
    "heads, window", [((4, 7, 128), None), ((3, 3, 64), None), ((4, 2, 256), 1024)]
)
def test_hopper_on_the_card(heads, window):
    groups = [prefix(900 * n, *[row(97 * k + 8) for k in range(8)]) for n in range(1, 8)]
    forest = [prefix(1100, *groups), *NESTED, row(8194)]
    assert_same_and_right(*last_results("hopper", heads, forest, jnp.bfloat16, window), 1e-2)
    ways = ["prefill", "shared"]
    assert differ(last_results("hopper", heads, forest, jnp.bfloat16, window, False, ways)[0])


def test_hopper_lowers():
    attention = Attention("hopper", 4, 7, 128, 32, 512, 256, 1024, exact=True)
    q = jax.ShapeDtypeStruct((512, 4, 7, 128), jnp.bfloat16)
    pages = jax.ShapeDtypeStruct(kv.pages_shape(99, 4, 32, 128), jnp.bfloat16)
    work = np.zeros(attention.work_size, np.int32)
    assert lowers_for_cuda(attention, q, pages, np.zeros((256, 64), np.int32), work)


@pytest.mark.parametrize("seed", range(80))
def test_each_segment_of_a_query_is_whole_in_one_tile_that_the_merge_finds(seed):
    rng = np.random.default_rng(seed)
    forest = random_forest(rng, int(rng.integers(1, 30)), int(rng.choice([200, 900, 3000])))
    batch = lay_out(forest, int(rng.choice([16, 32, 64])), seed)
    rows = min(batch.tokens, len(batch.starts) + int(rng.choice([0, 30])))
    tile_tokens, spread = int(rng.choice([1, 2, 9, 64])), int(rng.choice([1, 20, 200]))
    height = 3 * tile_tokens + 1
    tiling = ExactTiling(batch.tokens, rows, batch.page_size, 3, height, SEGMENTS, spread)
    window = int(rng.choice([1, 256, 1000])) if seed % 2 else 10**6
    if seed % 2:
        tiling = ExactWindowTiling.of(tiling, window)
    work = tiling.plan(batch.starts, batch.stops, batch.table, share=True)
    listed, sources, _ = tiling.unpack(work)
    assert not listed[-1].any()

    tiles_of = [[] for _ in range(batch.tokens)]
    for tile in map(Tile._make, listed.tolist()):
        for token in range(tile.token, tile.token + tile.tokens):
            tiles_of[token].append(tile)
    positions = np.concatenate(list(map(np.arange, batch.starts, batch.stops)))
    assert (work[tiling.positions_offset :][:rows] == positions[:rows]).all()
    for token, (position, tiles) in enumerate(zip(positions, tiles_of, strict=True)):
        first, *later = tiles = sorted(tiles, key=lambda tile: tile.start)
        assert first.level == 0 and first.start % BLOCK == 0
        assert first.start <= max(0, position - window + 1) and tiles[-1].stop > position
        assert [tile.stop for tile in tiles[:-1]] == [tile.start for tile in later]
        if token >= rows:
            assert not later
            continue
        source = {tile: tile.token * height + 3 * (token - tile.token) for tile in tiles}
        assert sources[0, token] == source[first]
        assert work[tiling.resumes_offset + token] == (later[0].part if later else SEGMENTS)
        for tile in later:
            assert tile.level > 0 and STARTS[tile.part] == tile.start
            stop = None if tile is later[-1] else STARTS.index(tile.stop)
            assert (sources[tile.part : stop, token] == source[tile]).all()


def test_whole_segments_of_a_prefix_are_read_once():
    batch = lay_out([prefix(1100, *[row(10)] * 8)], 32)
    tiling = ExactTiling(8, 8, 32, 7, 64, SEGMENTS, 64)
    tile = Tile(*tiling.unpack(tiling.plan(batch.starts, batch.stops, batch.table, True)).tiles.T)
    assert (tile.stop - tile.start).sum() == 1024 + 8 * 86
