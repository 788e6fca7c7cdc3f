"""Batches for the attention tests, and the dense float64 attention that they are checked with."""

import itertools
from dataclasses import dataclass

import jax
import numpy as np

from jaxserve.ops.attention import kv, order_rows


def row(own, queries=1):
    """A row with `own` keys after those of the prefixes it is under, the last ones queries."""
    return own, queries


def prefix(keys, *children):
    """Rows and further prefixes that all start with the same `keys` keys."""
    return keys, list(children)


@dataclass
class Batch:
    starts: np.ndarray
    stops: np.ndarray
    table: np.ndarray
    page_size: int

    @property
    def tokens(self):
        return int((self.stops - self.starts).sum())

    def padded_table(self, rows, width):
        table = np.zeros((rows, width), np.int32)
        table[: len(self.table), : self.table.shape[1]] = self.table
        return table


def lay_out(nodes, page_size, seed=0):
    """Give scattered pages, never page 0, to the rows of a forest of `prefix` and `row`."""
    rng, fresh, rows = np.random.default_rng(seed), itertools.count(), []

    def visit(node, before, held):
        length, below = before + node[0], node[1]
        is_prefix = isinstance(below, list)
        needed = length // page_size if is_prefix else -(-length // page_size)
        held = held + [next(fresh) for _ in range(needed - len(held))]
        if not is_prefix:
            rows.append((length - below, length, held))
        for child in below if is_prefix else ():
            visit(child, length, held)

    for node in nodes:
        visit(node, 0, [])
    names = 1 + rng.permutation(next(fresh))
    table = np.zeros((len(rows), max(len(held) for *_, held in rows)), np.int32)
    for i, (*_, held) in enumerate(rows):
        table[i, : len(held)] = names[held]
    starts, stops = np.array([r[:2] for r in rows], np.int32).T
    order = rng.permutation(len(rows))
    order = order[order_rows((stops - starts)[order], table[order])]
    return Batch(starts[order], stops[order], table[order], page_size)


def random_forest(rng, rows, longest):
    """Up to `rows` rows under prefixes nested to any depth."""
    nodes = []
    while rows > 0:
        size, keys = int(rng.integers(1, rows + 1)), int(rng.integers(1, longest + 1))
        rows -= size
        if size > 1:
            nodes.append(prefix(keys, *random_forest(rng, size, longest)))
        else:
            nodes.append(row(keys, 1 if rng.random() < 0.8 else int(rng.integers(1, keys + 1))))
    return nodes


def fill(attention, batch, dtype, pool=None, seed=0):
    """Random queries and pages, with NaN in every padding token and every slot that no row uses."""
    rng, page_size = np.random.default_rng(seed), batch.page_size
    heads, dim = attention.kv_heads, attention.head_dim
    q = 2 * rng.standard_normal((attention.tokens, heads, attention.group, dim), np.float32)
    q[batch.tokens :] = np.nan
    pages = np.full(
        kv.pages_shape(pool or batch.table.max() + 2, heads, page_size, dim), np.nan, dtype
    )
    used = np.zeros((len(pages), page_size), bool)
    for held, stop in zip(batch.table, batch.stops, strict=True):
        key = np.arange(stop)
        used[held[key // page_size], key % page_size] = True
    page, offset = used.nonzero()
    pages[page, :, :, offset] = rng.standard_normal((len(page), heads, 2, dim), np.float32)
    return q.astype(dtype), pages


def dense_attention(q, pages, batch, window=None):
    outputs, token = [], 0
    for start, stop, held in zip(batch.starts, batch.stops, batch.table, strict=True):
        key = np.arange(stop)
        history = pages[held[key // batch.page_size], :, :, key % batch.page_size]
        keys, values = history.astype(np.float64).transpose(2, 1, 0, 3)[:, :, None]
        queries = q[token : token + stop - start].astype(np.float64).transpose(1, 2, 0, 3)
        scores = queries @ keys.swapaxes(-1, -2) / np.sqrt(q.shape[-1])
        distance = np.arange(start, stop)[:, None] - key
        scores = np.where((distance >= 0) & (distance < (window or stop)), scores, -np.inf)
        weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
        outputs.append((weights @ values / weights.sum(-1, keepdims=True)).transpose(2, 0, 1, 3))
        token += stop - start
    return np.concatenate(outputs)


_run = jax.jit(lambda attention, *arrays: attention(*arrays), static_argnums=0)


def worst_error(attention, batch, dtype, share=True, pool=None, width=None, work=None, fp8=False):
    """The largest relative error of any one head of any one token. NaN if any leaked."""
    q, pages = fill(attention, batch, dtype, pool)
    pages = pages.astype(kv.FP8) if fp8 else pages
    table = batch.padded_table(attention.rows, width or batch.table.shape[1])
    if work is None:
        work = attention.plan(batch.starts, batch.stops, batch.table, share)
    got = np.asarray(_run(attention, q, pages, table, work))[: batch.tokens]
    assert got.dtype == q.dtype
    want = dense_attention(q, pages, batch, attention.window)
    error = np.linalg.norm(got.astype(np.float64) - want, axis=-1)
    return (error / np.linalg.norm(want, axis=-1)).max()
