"""Unmerged LoRA adapters, and which of them the device holds."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class Adapter:
    """It never changes, so a request keeps its own whatever becomes of the name or the files."""

    digest: bytes  # of `packed`
    packed: np.ndarray  # as `AdapterLayout.pack` gives it


class AdapterPool:
    """Hands out the device's places for adapters, which are numbered from 1.

    It counts no references: a place is taken for as long as a running sequence has its adapter.
    """

    def __init__(self, total: int) -> None:
        self.total = total
        self._numbers: dict[bytes, int] = {}  # by digest, least recently admitted first

    def holds(self, adapter: Adapter | None) -> bool:
        return adapter is None or adapter.digest in self._numbers

    def number(self, adapter: Adapter | None) -> int:
        return 0 if adapter is None else self._numbers[adapter.digest]

    def has_room(self, adapter: Adapter, running: Iterable[Adapter | None]) -> bool:
        return self.holds(adapter) or len(_digests(running)) < self.total

    def place(self, adapter: Adapter, running: Iterable[Adapter | None]) -> None:
        """Gives it a number, if need be that of an idle adapter. There must be room."""
        numbers = self._numbers
        if adapter.digest in numbers:
            number = numbers.pop(adapter.digest)
        elif len(numbers) < self.total:
            number = len(numbers) + 1
        else:
            in_use = _digests(running)
            number = numbers.pop(next(digest for digest in numbers if digest not in in_use))
        numbers[adapter.digest] = number


def _digests(adapters: Iterable[Adapter | None]) -> set[bytes]:
    return {adapter.digest for adapter in adapters if adapter}
