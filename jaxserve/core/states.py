"""The pool of recurrent states: a row for each slot, and after those the snapshots."""

from __future__ import annotations

from collections import OrderedDict


class StatePool:
    """A snapshot is named like the page at whose end it resumes. No sequence holds one."""

    def __init__(self, slots: int, snapshots: int) -> None:
        self.slots = slots
        self.snapshots = snapshots
        self._kept: OrderedDict[bytes, int] = OrderedDict()  # the least recently used first
        self._blank = list(range(slots, slots + snapshots))
        self._copies: dict[int, int] = {}

    def __contains__(self, key: bytes) -> bool:
        return key in self._kept

    def use(self, key: bytes) -> int:
        """The row of a snapshot."""
        self._kept.move_to_end(key)
        return self._kept[key]

    def keep(self, key: bytes, slot: int) -> None:
        """Takes a snapshot of the slot's state as the steps planned so far leave it."""
        if key not in self._kept:
            row = self._blank.pop() if self._blank else self._kept.popitem(last=False)[1]
            self._kept[key] = row
            self.copy(slot, row)

    def copy(self, source: int, target: int) -> None:
        # The device does a step's copies at once, so a copy of a copy reads the original.
        self._copies[target] = self._copies.get(source, source)

    def take_copies(self) -> dict[int, int]:
        """The copies, from each target row to its source, that must precede the next step."""
        copies = self._copies
        self._copies = {}
        return copies

    def clear(self) -> None:
        self._blank += self._kept.values()
        self._kept.clear()

    def audit(self) -> None:
        rows = sorted([*self._kept.values(), *self._blank])
        expected = range(self.slots, self.slots + self.snapshots)
        assert rows == list(expected), "a snapshot's row is lost, or in two places"
