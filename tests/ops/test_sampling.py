"""The filters keep exactly what a full sort would, on a vocabulary of many blocks."""

import jax
import numpy as np
import pytest

from jaxserve.ops.sampling import draw as sampling
from jaxserve.ops.sampling import filters
from jaxserve.ops.sampling.logits import Logits, top_k
from jaxserve.ops.sampling.logprobs import logprob_table
from tests.distributions import assert_drawn_from, filtered

VOCAB, ROWS = 20_011, 12


@jax.jit
def cutoffs(values, temperature, k, p):
    return filters.apply(Logits.of(values), temperature, k, p, k < 0)[0]


draw = jax.jit(lambda values, *rest: sampling.draw(Logits.of(values), *rest))


def column(value, rows=ROWS, dtype=np.float32):
    return np.full(rows, value, dtype)


@pytest.fixture(scope="module")
def logits():
    """From nearly flat to very sharp. Half the rows are mostly banned."""
    rng = np.random.default_rng(0)
    values = rng.normal(size=(ROWS, VOCAB)) * np.geomspace(0.1, 12, ROWS)[:, None]
    values[::2, rng.random(VOCAB) < 0.998] = -np.inf
    return values.astype(np.float32)


def assert_keeps(logits, cutoff, temperature, top_k, top_p):
    """float32 sums may misplace the edge of the nucleus by a few millionths of its mass."""
    for row, limit in zip(logits, np.asarray(cutoff), strict=True):
        kept = (row.max() - row <= limit) & (row > -np.inf)
        slack = 0 if top_p == 1 else 1e-5 * top_p
        least, most = (filtered(row, temperature, top_k, top_p + s) > 0 for s in (-slack, slack))
        assert (least <= kept).all() and (kept <= most).all()


@pytest.mark.parametrize("k", [1, 20, 128])
def test_top_k_equals_a_full_sort(logits, k):
    values, ids = jax.jit(lambda x: top_k(Logits.of(x), k))(logits)
    np.testing.assert_array_equal(values, -np.sort(-logits)[:, :k])
    finite = np.isfinite(values)
    found = np.take_along_axis(logits, np.where(finite, ids, 0), 1)
    np.testing.assert_array_equal(found[finite], values[finite])


@pytest.mark.parametrize("k", [0, 1, 7, 63, 64, 127, 128, 5000])
@pytest.mark.parametrize("temperature, p", [(1, 1), (0.7, 0.9), (2, 0.3), (2, 0.999), (1, 1e-30)])
def test_the_filters_are_exact(logits, temperature, k, p):
    cutoff = cutoffs(logits, column(temperature), column(k, dtype=np.int32), column(p))
    assert_keeps(logits, cutoff, temperature, k, p)


def test_a_row_is_filtered_alike_in_any_company():
    rng, rows = np.random.default_rng(2), 2 * filters.SEARCH_ROWS + 3
    values = (rng.normal(size=(rows, 700)) * rng.choice([0.3, 8], (rows, 1))).astype(np.float32)
    k = rng.choice([0, 0, 5, 100, 300, 300], rows).astype(np.int32)
    p = rng.choice([1, 0.9, 0.5], rows).astype(np.float32)
    together = np.asarray(cutoffs(values, column(1, rows), k, p))
    for row in range(rows):
        own = slice(row, row + 1)
        assert cutoffs(values[own], column(1, 1), k[own], p[own]) == together[row]
        assert_keeps(values[own], together[own], 1, k[row], p[row])


@pytest.mark.parametrize("ties", [3, 70, 200])
@pytest.mark.parametrize("k", [2, 64, 65, 130])
def test_tokens_that_tie_with_the_kth_are_kept_and_count_towards_top_p(k, ties):
    row = np.full((1, 700), -9, np.float32)
    row[0, : k - 1], row[0, -ties:] = 2, 1
    one, top_k = column(1, 1), column(k, 1, np.int32)
    assert cutoffs(row, one, top_k, one) == 1
    share_above = (k - 1) / (k - 1 + ties / np.e)
    assert cutoffs(row, one, top_k, column(share_above - 1e-3, 1)) == 0
    assert cutoffs(row, one, top_k, column(share_above + 1e-3, 1)) == 1


def draw_many(row, keys, positions, greedy=False):
    count = len(positions)
    rows, flags = np.tile(row, (count, 1)), column(greedy, count, bool)
    keys = np.broadcast_to(np.asarray(keys, np.uint32), (count, 2))
    return np.asarray(draw(rows, column(np.inf, count), column(0.8, count), flags, keys, positions))


def test_draws_follow_the_distribution_across_keys_and_across_positions():
    rng, count = np.random.default_rng(1), 20_000
    row = (1.5 * rng.normal(size=500)).astype(np.float32)
    keys, positions = rng.integers(0, 2**32, (count, 2)), np.arange(count, dtype=np.int32)
    assert_drawn_from(draw_many(row, keys, 0 * positions), filtered(row, 0.8))
    assert_drawn_from(draw_many(row, keys[0], positions), filtered(row, 0.8))


@pytest.mark.parametrize("greedy", [False, True])
@pytest.mark.parametrize(
    "fill, last, token",
    [
        (-np.inf, -np.inf, sampling.EMPTY),
        (0, np.nan, sampling.NOT_FINITE),
        (0, np.inf, sampling.NOT_FINITE),
        (-np.inf, -1e30, 499),
    ],
)
def test_a_row_without_a_token_says_why(greedy, fill, last, token):
    row = np.append(np.full(499, fill), last).astype(np.float32)
    assert draw_many(row, [0, 0], np.zeros(1, np.int32), greedy) == token


def test_a_logprob_table_holds_the_token_its_rank_and_its_rivals(logits):
    order = np.argsort(-logits)
    table = np.asarray(jax.jit(lambda x, t: logprob_table(Logits.of(x), t, 5))(logits, order[:, 9]))
    expected = np.take_along_axis(np.asarray(jax.nn.log_softmax(logits)), order[:, :10], 1)
    np.testing.assert_allclose(table[:, ::2].view(np.float32), expected[:, [9, *range(5)]], 0, 1e-4)
    np.testing.assert_array_equal(table[:, 1], 10)
    np.testing.assert_array_equal(table[:, 3::2], order[:, :5])


@pytest.mark.parametrize("spoilt", [slice(None), 200])
def test_nan_fails_its_own_row_as_not_finite(spoilt):
    values = np.random.default_rng(0).standard_normal((16, VOCAB), np.float32)
    values[3, spoilt] = np.nan
    ones, keys = np.ones(16, np.float32), np.zeros((16, 2), np.uint32)
    tokens = draw(values, ones * np.inf, ones, ones < 0, keys, np.arange(16))
    assert tokens[3] == sampling.NOT_FINITE and (tokens < 0).sum() == 1
