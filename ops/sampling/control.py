"""Skipping work on the device."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
from jax import Array, lax

T = TypeVar("T")


def update_if(condition: Array, update: Callable[[T], T], value: T) -> T:
    """A loop of one turn or none.

    `lax.cond` would copy `value`, and XLA runs a short branch always, however much it reads.
    """
    return lax.fori_loop(0, condition.astype(jnp.int32), lambda _, value: update(value), value)
