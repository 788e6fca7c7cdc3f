"""The pool of slots. A slot is the row of the device's tables that a running sequence owns."""

from __future__ import annotations

from collections.abc import Iterable


class SlotPool:
    def __init__(self, total: int) -> None:
        self.total = total
        self._free = list(reversed(range(total)))

    def take(self) -> int:
        return self._free.pop()

    def give_back(self, slot: int) -> None:
        self._free.append(slot)

    def audit(self, owned: Iterable[int]) -> None:
        """`owned` must be all the slots that sequences hold."""
        slots = sorted([*owned, *self._free])
        assert slots == list(range(self.total)), "a slot is lost, or has two owners"
