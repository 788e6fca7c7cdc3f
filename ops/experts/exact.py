"""The parts of a mixture of experts whose sums XLA would order by the count of tokens."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxserve.ops.exact import xla
from jaxserve.ops.exact.arithmetic import rounded, settle, sum_in_pairs
from jaxserve.ops.experts import routing
from jaxserve.ops.experts.routing import Routing


def route(
    logits: jax.Array, top_k: int, normalize: bool, replayed: jax.Array | None = None
) -> Routing:
    """As `routing.route`."""
    experts = routing.route(logits, top_k, normalize, replayed).experts
    chosen = jnp.take_along_axis(logits, experts, axis=1)
    rivals = chosen if normalize else logits
    peak = rivals.max(axis=1, keepdims=True)
    total = sum_in_pairs(jnp.exp(rivals - peak))[:, None]
    return Routing(experts, settle(settle(jnp.exp(chosen - peak)) * settle(1 / total)))


def grouped_product(x: jax.Array, weight: jax.Array, owners: jax.Array) -> jax.Array:
    """As `ops.experts.xla.grouped_product`, for tiles of `xla.ROWS` rows."""
    _, halves, _, inputs = weight.shape

    def multiply(tile: tuple[jax.Array, jax.Array]) -> jax.Array:
        rows, owner = tile
        own = jnp.take(weight, owner, axis=0, mode="clip").reshape(-1, inputs)
        return xla.block_product(rows, xla.widened(own))

    y = lax.map(multiply, (settle(x).reshape(-1, xla.ROWS, inputs), owners)).reshape(len(x), -1)
    return rounded(xla.gate(y) if halves == 2 else y, x.dtype)


def weighted_sum(results: jax.Array, shares: jax.Array) -> jax.Array:
    """results [tokens, top_k, hidden] and shares [tokens, top_k] give [tokens, hidden]."""
    return rounded(sum_in_pairs(settle(results) * shares[:, :, None], axis=1), results.dtype)
