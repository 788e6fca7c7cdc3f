"""What a program is."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jax.sharding import NamedSharding

Key = tuple[str, int]  # a program's name and size


@dataclass(frozen=True)
class Program:
    """`function(*reads, *updates, *inputs)` returns `(*updates, result)`.

    `reads` and `updates` name fields of `State`. Those updated are donated: XLA writes them in
    place. Every device of the mesh runs `function`, on its own slice of whatever is divided.
    """

    name: str
    size: int
    function: Callable[..., tuple[Any, ...]]
    inputs: tuple[Any, ...] = ()  # their shapes
    reads: tuple[str, ...] = ()
    updates: tuple[str, ...] = ()
    # The weights that it is given, if not all. The others are None. Each argument of a call
    # costs the host most of a microsecond, even one that the program does not read.
    leaves: tuple[int, ...] | None = None
    # Set for a program that the host waits for: the bytes that its inputs may take on the device.
    # No other program runs meanwhile, so they count as a part of its workspace.
    staging: int | None = None
    rewrites: bool = False  # whether its first input is a weight, which is donated
    result_sharding: NamedSharding | None = None  # unless every device has the whole result
