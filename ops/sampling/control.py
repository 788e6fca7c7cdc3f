"""Skipping work on the device."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
from jax import Array, lax

T = TypeVar("T")


def update_if(condition: Array, update: Callable[[T], T], value: T) -> T:
    """`update(value)` if the condition holds, and otherwise `value`, as a loop of one turn or none.

    `lax.cond` would copy `value`, and XLA runs a short branch always, however much it reads. Each
    branch of a CUDA graph also takes the host 30 microseconds to launch, unless it is inside
    another, and a loop is one branch where `lax.cond` is two.
    """

    def turn(state: tuple[Array, T]) -> tuple[Array, T]:
        return jnp.zeros((), bool), update(state[1])

    return lax.while_loop(lambda state: state[0], turn, (condition, value))[1]


def compute_if(condition: Array, compute: Callable[[], T], otherwise: T) -> T:
    return update_if(condition, lambda _: compute(), otherwise)
