"""`Backend.linear` for a weight in FP8. The input is rounded to FP8 too."""

from __future__ import annotations

import functools
from collections.abc import Callable

import jax

from jaxserve.ops.backend import Backend
from jaxserve.ops.fp8 import xla
from jaxserve.ops.fp8.quantized import FP8Weight
from jaxserve.ops.linear.low_rank import Factors
from jaxserve.ops.norm import Norm


def quantized_linear(
    backend: Backend,
    x: jax.Array,
    weight: FP8Weight,
    bias: jax.Array | None = None,
    *,
    norm: Norm | None = None,
    gated: bool = False,
    residual: jax.Array | None = None,
    all_reduce: bool = False,
    adapters: tuple[Factors, jax.Array] | None = None,  # as `Backend.adapted_linear` takes them
) -> jax.Array:
    product: Callable[..., jax.Array] = backend.linear
    if adapters is not None:
        product = functools.partial(backend.adapted_linear, *adapters)
    return product(
        xla.rounded_input(x, weight, norm, is_normed=norm is not None),
        xla.rounded_weight(weight, x.dtype),
        bias,
        gated=gated,
        residual=residual,
        all_reduce=all_reduce,
    )
