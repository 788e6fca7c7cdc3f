from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxserve.ops.attention import Attention, kv, order_rows
from jaxserve.ops.attention.tiles import Tile, Tiling, enumerate_ranges
from jaxserve.ops.attention.window import WindowTiling
from jaxserve.ops.backend import choose_kernel
from tests.ops.attention_cases import Batch, lay_out, prefix, random_forest, row, worst_error

CASES = {
    "one key": [row(1)],
    "page edges": [row(n) for n in (15, 16, 17, 63, 64, 65, 128, 129)],
    "prefill": [row(33, 33), row(2, 2), row(29, 29)],
    "chunks among decodes": [row(200, 37), row(5), row(70, 9), row(300)],
    "samples": [prefix(150, *[row(n) for n in range(1, 12)]), row(40)],
    "nested": [prefix(200, prefix(130, row(1), row(70)), prefix(260, row(3), row(9)), row(4, 3))],
}


@pytest.mark.parametrize("share, window", [(True, None), (False, None), (True, 21), (True, 300)])
@pytest.mark.parametrize("case", CASES)
def test_xla_matches_dense_attention(case, share, window):
    attention = Attention("xla", 2, 3, 8, page_size=16, tokens=64, rows=16, window=window)
    batch = lay_out(CASES[case], 16)
    assert worst_error(attention, batch, np.float32, share, pool=64, width=32) < 1e-5


@pytest.mark.parametrize(
    "page_size, tokens, dtype, tolerance", [(32, 1, np.float32, 1e-5), (64, 8, jnp.bfloat16, 5e-3)]
)
def test_xla_with_other_pages_and_types(page_size, tokens, dtype, tolerance):
    attention = Attention("xla", 1, 7, 16, page_size, tokens, rows=tokens)
    batch = lay_out([prefix(200, *[row(9 * n + 1) for n in range(tokens)])], page_size)
    assert worst_error(attention, batch, dtype) < tolerance


@pytest.mark.parametrize("kv_heads", [1, 2])
def test_xla_memory_does_not_grow_with_the_context_or_the_cache(kv_heads):
    attention = Attention("xla", kv_heads, 3, 8, page_size=16, tokens=16, rows=16)

    def layer(pages, q, table, work):
        pages = kv.write(pages, q[:, :, 0], q[:, :, 1], table[:, 0])
        return pages, attention(q, pages, table, work)

    def temporary_bytes(width):
        q = jax.ShapeDtypeStruct((16, kv_heads, 3, 8), np.float32)
        pages = jax.ShapeDtypeStruct(kv.pages_shape(16 * width, kv_heads, 16, 8), np.float32)
        table, work = np.zeros((16, width), np.int32), np.zeros(attention.work_size, np.int32)
        compiled = jax.jit(layer, donate_argnums=0).lower(pages, q, table, work).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporary_bytes(4096) == temporary_bytes(16)


def planned_tiles(tiling, batch, share=True):
    tiles, sources, parts_used = tiling.unpack(
        tiling.plan(batch.starts, batch.stops, batch.table, share)
    )
    assert not tiles[-1].any() and (sources[parts_used[0] :] == -1).all()
    return [Tile(*tile) for tile in tiles.tolist() if Tile(*tile).tokens], sources


@pytest.mark.parametrize("slides", [False, True])
@pytest.mark.parametrize("seed", range(60))
def test_each_query_meets_each_of_its_keys_once(seed, slides):
    rng = np.random.default_rng(seed)
    page_size = int(rng.choice([16, 32, 64]))
    forest = random_forest(rng, int(rng.integers(1, 40)), int(rng.choice([20, 300, 900])))
    batch = lay_out(forest, page_size, seed)
    rows = min(batch.tokens, len(batch.starts) + int(rng.choice([0, 30])))
    tile_tokens, parts, spread = (int(rng.choice(x)) for x in ([1, 2, 9, 64], [4, 32], [1, 200]))
    tiling = Tiling(batch.tokens, rows, page_size, 3, 3 * tile_tokens + 1, parts, spread)
    window = int(rng.choice([1, 50, 256, 1000])) if slides else 10**6
    if slides:
        tiling = WindowTiling.of(tiling, window)
    tiles, sources = planned_tiles(tiling, batch)

    owner = np.arange(len(batch.starts)).repeat(batch.stops - batch.starts)
    position = np.concatenate(
        [np.arange(a, b) for a, b in zip(batch.starts, batch.stops, strict=True)]
    )
    met = np.zeros((batch.tokens, batch.stops.max()), np.int8)
    expected_sources = np.full_like(sources, -1)
    for index, tile in enumerate(tiles):
        assert tile.tokens <= tile_tokens and tile.start % page_size == 0
        assert tile.start < tile.stop <= batch.stops[tile.row]
        held = slice(tile.start // page_size, -(-tile.stop // page_size))
        for place, token in enumerate(range(tile.token, tile.token + tile.tokens)):
            assert (batch.table[owner[token], held] == batch.table[tile.row, held]).all()
            met[token, tile.start : min(tile.stop, tile.position + place + 1)] += 1
            if token < rows:
                assert expected_sources[tile.part, token] == -1
                expected_sources[tile.part, token] = index * tiling.height + 3 * place
            else:
                assert tile.stop > position[token]
                assert tile.start <= max(0, position[token] - window + 1)
    distance = position[:, None] - np.arange(met.shape[1])
    assert (met == (distance >= 0))[distance < window].all()
    assert (sources == expected_sources).all() and (sources[0] >= 0).all()


def with_drafts(batch, drafts):
    """Each decoding row, followed by rows of the same pages at its next positions."""
    decoding = batch.stops - batch.starts == 1
    index, place = enumerate_ranges(np.where(decoding, 1 + drafts, 1))
    earlier = np.where(decoding[index], drafts - place, 0).astype(np.int32)
    starts, stops = batch.starts[index] - earlier, batch.stops[index] - earlier
    return Batch(starts, stops, batch.table[index], batch.page_size), index


@pytest.mark.parametrize("window", [None, 21, 300])
def test_advanced_work_serves_rows_that_moved_by_their_own_steps(window):
    attention = Attention("xla", 2, 3, 8, page_size=16, tokens=64, rows=16, window=window)
    forest = [prefix(250, row(22), row(70)), row(258), row(20), row(90, 9)]
    batch, owner = with_drafts(lay_out(forest, 16), 2)
    steps = np.zeros(attention.tokens, np.int32)
    steps[:12] = np.array([16, 0, 3, 9])[owner[:12]]
    back = steps[: len(owner)]
    planned = attention.plan(batch.starts - back, batch.stops - back, batch.table, True)
    before = planned.copy()
    work = attention.tiling.advanced(planned, steps)
    assert (planned == before).all()
    assert (jax.jit(attention.tiling.advanced)(planned, steps) == work).all()
    sizes = dict(pool=64, width=32)
    assert worst_error(attention, batch, np.float32, work=work, **sizes) < 1e-5
    assert worst_error(attention, batch, np.float32, work=planned, **sizes) > 0.1


def test_rows_of_one_sequence_read_its_pages_once():
    batch, _ = with_drafts(lay_out([row(1030)], 32), 4)
    tiling = Tiling(5, 5, 32, group=7, height=64, parts=8, spread=64)
    tiles, _ = planned_tiles(tiling, batch)
    assert sum(tile.stop - tile.start for tile in tiles) == 1024 + 2 + 3 + 4 + 5 + 6


def keys_read(forest, share=True, window=None):
    batch = lay_out(forest, 32)
    tiling = Tiling(batch.tokens, batch.tokens, 32, group=7, height=64, parts=8, spread=64)
    if window:
        tiling = WindowTiling.of(tiling, window)
    return sum(tile.stop - tile.start for tile in planned_tiles(tiling, batch, share)[0])


def test_shared_pages_are_read_once():
    groups = [prefix(1024, *[row(10)] * 8)] * 4
    assert keys_read(groups) == 4 * 1024 + 32 * 10
    assert keys_read(groups, share=False) == 32 * 1034
    beams = prefix(256, row(5), row(5))
    nested = prefix(512, prefix(320, beams, beams), prefix(320, beams, beams))
    assert keys_read([nested]) == 512 + 2 * 320 + 4 * 256 + 8 * 5


def test_only_the_pages_of_the_window_are_read():
    assert keys_read([row(32768)], window=1024) == 1024
    assert keys_read([row(32769)], window=1024) == 1025
    # Ten tiles of prefill, each with its nine queries' windows and less than a page more.
    assert keys_read([row(9000, 90)], window=128) < 10 * (128 + 9 + 32)
    assert keys_read([prefix(4096, *[row(64)] * 8)], window=1024) == 960 + 8 * 64
    assert keys_read([prefix(4096, *[row(1024)] * 8)], window=1024) == 8 * 1024


def test_a_prefix_too_short_to_pay_is_not_shared():
    assert keys_read([prefix(32, row(100), row(100))]) == 2 * 132


def test_one_long_row_is_split_evenly():
    tiling = Tiling(1, 1, 32, group=7, height=64, parts=32, spread=64)
    tiles, _ = planned_tiles(tiling, lay_out([row(32768)], 32))
    assert [tile.stop - tile.start for tile in tiles] == [1024] * 32


def test_order_rows_puts_decodes_first_and_relatives_together():
    table = np.array([[7, 1, 0], [3, 4, 5], [7, 2, 0], [3, 9, 0], [7, 1, 6], [3, 4, 8]], np.int32)
    assert order_rows(np.array([1, 1, 1, 5, 1, 1]), table).tolist() == [1, 5, 0, 4, 2, 3]


def card(capability):
    return SimpleNamespace(compute_capability=capability, device_kind=f"a {capability} card")


@pytest.mark.parametrize(
    "device, dtype, head_dim, kernel",
    [
        (card("9.0"), jnp.bfloat16, 128, "hopper"),
        (card("9.0"), jnp.bfloat16, 256, "hopper"),
        (card("8.0"), jnp.float16, 64, "ampere"),
        (card("12.0"), jnp.bfloat16, 128, "ampere"),
        (card("7.5"), jnp.float16, 128, "xla"),
        (card("gfx942"), jnp.bfloat16, 128, "xla"),
        (card("9.0"), jnp.float32, 128, "xla"),
        (card("9.0"), jnp.bfloat16, 96, "xla"),
        (jax.devices("cpu")[0], jnp.bfloat16, 128, "xla"),
    ],
)
def test_auto_chooses_by_card_and_shape(device, dtype, head_dim, kernel):
    assert choose_kernel("auto", device, dtype, head_dim, 7) == kernel


def test_a_jax_without_triton_has_no_ampere_kernel(monkeypatch):
    monkeypatch.setattr("jaxserve.ops.backend.has_triton", lambda: False)
    assert choose_kernel("auto", card("8.0"), jnp.bfloat16, 128, 7) == "xla"
    with pytest.raises(ValueError, match="Triton backend"):
        choose_kernel("ampere", card("8.0"), jnp.bfloat16, 128, 7)


def test_a_forced_kernel_is_honoured_or_refused():
    assert choose_kernel("ampere", card("9.0"), jnp.bfloat16, 128, 7) == "ampere"
    with pytest.raises(ValueError, match=r"'hopper' needs .* capability 9, not a 8\.0 card"):
        choose_kernel("hopper", card("8.0"), jnp.bfloat16, 128, 7)
    with pytest.raises(ValueError, match="not float32"):
        choose_kernel("ampere", card("8.0"), jnp.float32, 128, 7)
    with pytest.raises(ValueError, match="'flash' is unknown"):
        choose_kernel("flash", card("9.0"), jnp.bfloat16, 128, 7)
