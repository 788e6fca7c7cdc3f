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
    # Counted, not a `while_loop` on the flag itself: in a CUDA graph, XLA lets a loop whose
    # condition computes nothing start before the work ahead of it has finished.
    return lax.fori_loop(0, condition.astype(jnp.int32), lambda _, value: update(value), value)


def compute_if(condition: Array, compute: Callable[[], T], otherwise: T) -> T:
    return update_if(condition, lambda _: compute(), otherwise)
