"""Which rows of the device's buffer of image features hold which image."""

from __future__ import annotations

from collections import OrderedDict

import numpy as np


class FeatureCache:
    """The least recently used image is evicted first."""

    def __init__(self, rows: int) -> None:
        self._total = rows
        self.clear()

    def clear(self) -> None:
        """For when the tower's weights change."""
        self._rows: OrderedDict[bytes, np.ndarray] = OrderedDict()
        self._free = np.arange(self._total, dtype=np.int32)

    def get(self, key: bytes) -> np.ndarray | None:
        if key in self._rows:
            self._rows.move_to_end(key)
        return self._rows.get(key)

    def make_room(self, length: int) -> set[bytes]:
        """Returns the keys of the images that it evicted."""
        evicted = set()
        while len(self._free) < length:
            key, rows = self._rows.popitem(last=False)
            self._free = np.concatenate([self._free, rows])
            evicted.add(key)
        return evicted

    def add(self, key: bytes, length: int) -> np.ndarray:
        rows = self._rows[key] = self._free[:length].copy()
        self._free = self._free[length:]
        return rows
