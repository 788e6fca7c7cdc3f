"""Gated DeltaNet token by token in NumPy, and a driver that feeds sequences to it in runs."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxserve.ops.delta.inputs import DeltaInputs
from jaxserve.ops.delta.runs import Runs
from jaxserve.ops.delta.state import state_shapes
from jaxserve.ops.delta.stateful import StatefulDelta
from jaxserve.ops.norm import Norm

EPS = 1e-6


class Heads(NamedTuple):
    key_heads: int
    value_heads: int
    key_dim: int = 128
    value_dim: int = 128
    conv_width: int = 4


SMALL = Heads(2, 4, key_dim=16, value_dim=8)


def random_inputs(spec, tokens, dtype, seed=0):
    """The weights depend on `spec` alone. Heads range from long memories to none."""
    weights = np.random.default_rng(0)
    rng = np.random.default_rng(seed + 1)
    heads = spec.value_heads
    group = heads // spec.key_heads
    channels = 2 * spec.key_dim + group * spec.value_dim

    def cast(x):
        return x.astype(jnp.dtype(dtype))

    return DeltaInputs(
        projected=cast(
            rng.normal(size=(tokens, spec.key_heads, channels + group * spec.value_dim))
        ),
        logits=cast(2 * rng.normal(size=(tokens, spec.key_heads, 2, group))),
        taps=cast(0.6 * weights.normal(size=(spec.key_heads, spec.conv_width, channels))),
        log_rates=cast(np.linspace(-6, 2, heads)),
        decay_bias=cast(weights.normal(size=heads)),
        norm=Norm(cast(1 + 0.2 * weights.normal(size=spec.value_dim)), EPS),
    )


def by_token(spec, inputs):
    """One sequence's results [tokens, value_heads * value_dim], in float64."""
    projected, logits, taps, log_rates, bias = (np.asarray(x, np.float64) for x in inputs[:5])
    taps = taps.swapaxes(0, 1)
    tokens = len(projected)
    heads = spec.value_heads

    def silu(x):
        return x / (1 + np.exp(-x))

    def unit(x):
        x = x.reshape(tokens, spec.key_heads, -1).repeat(heads // spec.key_heads, axis=1)
        return x / np.sqrt((x * x).sum(-1, keepdims=True) + 1e-6)

    raw, z = np.split(projected, [taps.shape[2]], axis=2)
    raw = np.pad(raw, ((len(taps) - 1, 0), (0, 0), (0, 0)))
    mixed = silu(np.stack([(raw[at : at + len(taps)] * taps).sum(0) for at in range(tokens)]))
    q, k, v = np.split(mixed, [spec.key_dim, 2 * spec.key_dim], axis=2)
    q, k, v = unit(q) / spec.key_dim**0.5, unit(k), v.reshape(tokens, heads, -1)
    strengths = 1 / (1 + np.exp(-logits[:, :, 0].reshape(tokens, heads)))
    decays = np.exp(
        -np.exp(log_rates) * np.logaddexp(0, logits[:, :, 1].reshape(tokens, heads) + bias)
    )
    matrix = np.zeros((heads, spec.value_dim, spec.key_dim))
    results = np.zeros_like(v)
    for at in range(tokens):
        matrix *= decays[at, :, None, None]
        error = v[at] - np.einsum("hvk,hk->hv", matrix, k[at])
        matrix += np.einsum("h,hv,hk->hvk", strengths[at], error, k[at])
        results[at] = np.einsum("hvk,hk->hv", matrix, q[at])
    results /= np.sqrt((results**2).mean(-1, keepdims=True) + EPS)
    z = z.reshape(tokens, -1)
    return (results * np.asarray(inputs.norm.scale, np.float64)).reshape(z.shape) * silu(z)


class Run(NamedTuple):
    state: int
    sequence: DeltaInputs
    start: int
    count: int
    drafts: int = 0


class Driver:
    """Holds one layer's states, which start as NaN, and runs steps of one size on them."""

    def __init__(self, spec, backend, page_size, dtype, tokens, rows, states=4):
        self.tokens = tokens
        self.rows = rows
        self.cache = tuple(
            jnp.full((states, *row.shape), 77 if row.dtype == np.int32 else np.nan, row.dtype)
            for row in state_shapes(*spec, page_size, dtype)
        )

        def run(arrays, scale, runs, cache):
            inputs = DeltaInputs(*arrays, Norm(scale, EPS))
            return StatefulDelta(backend, page_size, runs)(inputs, cache)

        self.program = jax.jit(run, donate_argnums=3)

    def arguments(self, runs):
        def packed(field):
            parts = [getattr(run.sequence, field)[run.start :][: run.count] for run in runs]
            joined = np.concatenate(parts)
            return np.pad(joined, [(0, self.tokens - len(joined))] + [(0, 0)] * (joined.ndim - 1))

        table = np.zeros((5, self.rows), np.int32)
        first = 0
        for row, run in enumerate(runs):
            table[:, row] = run.state, first, run.count, run.start, run.count - run.drafts
            first += run.count
        weights = runs[0].sequence
        arrays = packed("projected"), packed("logits"), *weights[2:5]
        return arrays, weights.norm.scale, Runs(*table), self.cache

    def step(self, *runs):
        """Each run's results."""
        mixed, self.cache = self.program(*self.arguments(runs))
        ends = np.cumsum([run.count for run in runs])
        return np.split(np.asarray(mixed, np.float32), ends)[:-1]

    def copy(self, source, target):
        self.cache = tuple(buffer.at[target].set(buffer[source]) for buffer in self.cache)


def with_other_tokens(spec, sequence, start, seed):
    """A sequence that differs from `start` on."""
    other = random_inputs(spec, len(sequence.logits), sequence.logits.dtype, seed)
    return sequence._replace(
        projected=np.concatenate([sequence.projected[:start], other.projected[start:]]),
        logits=np.concatenate([sequence.logits[:start], other.logits[start:]]),
    )
