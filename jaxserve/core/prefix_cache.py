"""An index from token prefixes to the pages that hold their keys and values."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass

import numpy as np


def page_key(previous: bytes, identity: np.ndarray) -> bytes:
    """Names a page by its own tokens (int64) and, through `previous`, by all before it."""
    return hashlib.blake2b(previous + identity.tobytes(), digest_size=16).digest()


@dataclass(slots=True)
class CachedPage:
    page: int
    scores: np.ndarray | None  # [page_size, width]: its tokens' prompt logprobs, if ever asked for


class PrefixCache:
    """Knows which page holds which prefix. It owns none: the pool may reuse an unleased page."""

    def __init__(self) -> None:
        self._entries: dict[bytes, CachedPage] = {}
        self._keys: dict[int, bytes] = {}

    def __contains__(self, page: int) -> bool:
        return page in self._keys

    def get(self, key: bytes) -> CachedPage | None:
        return self._entries.get(key)

    def add(self, key: bytes, page: int, scores: np.ndarray | None = None) -> None:
        """Lists a full page. If its prefix is listed already, only better scores are kept."""
        entry = self._entries.get(key)
        if entry is None:
            self._entries[key] = CachedPage(page, scores)
            self._keys[page] = key
        elif scores is not None and (entry.scores is None or entry.scores.size < scores.size):
            entry.scores = scores

    def move(self, old: int, new: int) -> None:
        """Lists another page with the same tokens in place of the old one."""
        key = self._keys.pop(old)
        self._keys[new] = key
        self._entries[key].page = new

    def forget(self, page: int) -> None:
        if page in self._keys:
            del self._entries[self._keys.pop(page)]
