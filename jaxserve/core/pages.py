"""The pool of KV pages, and the leases through which sequences hold them."""

from __future__ import annotations

from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from jaxserve.core.prefix_cache import PrefixCache


@dataclass(slots=True, eq=False)
class Lease:
    pages: array[int]
    length: int  # tokens in the pages, counting those that a planned step will write
    first_held: int = 0  # the first column that is not behind a sliding window


class PagePool:
    """The only place where a reference count changes. Every operation is all or nothing."""

    def __init__(self, total: int, page_size: int) -> None:
        self.total = total
        self.page_size = page_size
        self.cache = PrefixCache()
        self._references = [0] * total
        self._blank = list(reversed(range(total)))
        self._idle: OrderedDict[int, None] = OrderedDict()  # unleased but cached, oldest first
        self._copies: dict[int, int] = {}

    def emptied(self) -> PagePool:
        return PagePool(self.total, self.page_size)

    @property
    def available(self) -> int:
        return len(self._blank) + len(self._idle)

    def free_pages(self) -> tuple[list[int], list[int]]:
        """Those that are blank and those that are cached, in the order that decides their reuse."""
        return list(self._blank), list(self._idle)

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def is_leased(self, page: int) -> bool:
        return self._references[page] > 0

    def resumable(self, cached: list[int]) -> int:
        """How many of these cached pages, from the first, a lease can be opened on."""
        return len(cached)

    def can_fork(self, lease: Lease, length: int) -> bool:
        return True

    def offer(self, key: bytes, page: int, scores: np.ndarray | None) -> None:
        """Lists a full page in the prefix cache."""
        self.cache.add(key, page, scores)

    def open(self, cached: Iterable[int] = ()) -> Lease:
        """Starts a lease on full pages that the prefix cache found."""
        pages = array("i", cached)
        for page in pages:
            self._idle.pop(page, None)
            self._references[page] += 1
        return Lease(pages, len(pages) * self.page_size)

    def fork(self, lease: Lease, length: int) -> Lease:
        """A second lease on the first `length` tokens. Nothing is copied until one is written."""
        pages = lease.pages[: self.pages_for(length)]
        for page in pages:
            self._references[page] += 1
        return Lease(pages, length)

    def extend(self, lease: Lease, length: int) -> bool:
        """Makes the lease the sole holder of room up to `length`, or returns False."""
        if length <= lease.length:
            return True
        pages = lease.pages
        ends_mid_page = lease.length % self.page_size != 0
        must_copy = ends_mid_page and self._references[pages[-1]] > 1
        if must_copy or length > len(pages) * self.page_size:
            missing = self.pages_for(length) - len(pages)
            if must_copy + missing > self.available:
                return False
            if must_copy:
                pages[-1] = self._copy(pages[-1])
            pages.extend(self._take() for _ in range(missing))
        if ends_mid_page:
            # A fork may be left alone with a page that its parent went on to fill and list.
            self.cache.forget(pages[lease.length // self.page_size])
        lease.length = length
        return True

    def trade(self, leases: list[Lease], parents: list[int], columns: range) -> int:
        """In these columns, gives lease i the pages of lease `parents[i]`.

        Returns how many of the columns, from the first, then have one page for all.
        """
        common = 0
        for index, column in enumerate(columns):
            before = [lease.pages[column] for lease in leases]
            after = [before[parent] for parent in parents]
            for lease, page in zip(leases, after, strict=True):
                lease.pages[column] = page
                self._references[page] += 1
            for page in before:
                self._drop(page)
            if common == index and len(set(after)) == 1:
                common += 1
        return common

    def close(self, lease: Lease) -> None:
        # Backwards, so that a cached prefix is reused from its end and the rest stays reachable.
        for page in reversed(lease.pages):
            self._drop(page)
        lease.pages = array("i")
        lease.length = 0

    def take_copies(self) -> dict[int, int]:
        """The copies, from each target page to its source, that must precede the next writes."""
        copies = self._copies
        self._copies = {}
        return copies

    def clear_cache(self) -> None:
        self.cache = PrefixCache()
        self._blank += self._idle
        self._idle.clear()

    def audit(self, leases: Iterable[Lease]) -> None:
        """Recounts every reference from the given leases, which must be all there are."""
        held: Counter[int] = Counter()
        for lease in leases:
            assert len(lease.pages) == self.pages_for(lease.length), "a lease has the wrong size"
            held.update(lease.pages)
        assert self._references == [held[page] for page in range(self.total)], "a count is wrong"
        pages = sorted([*held, *self._blank, *self._idle])
        assert pages == list(range(self.total)), "a page is lost, or in two places"
        assert all(page in self.cache for page in self._idle), "an idle page is not cached"
        assert not any(page in self.cache for page in self._blank), "a blank page is cached"

    def _drop(self, page: int) -> None:
        self._references[page] -= 1
        if self._references[page] == 0:
            if page in self.cache:
                self._idle[page] = None
            else:
                self._blank.append(page)

    def _copy(self, shared: int) -> int:
        """Swaps a reference to a shared page for a copy of it."""
        page = self._take()
        self._references[shared] -= 1
        # The device does a step's copies at once, so a copy of a copy reads the original.
        self._copies[page] = self._copies.get(shared, shared)
        return page

    def _take(self) -> int:
        if self._blank:
            page = self._blank.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            self.cache.forget(page)
        self._references[page] = 1
        return page
