"""A page pool that gives back what sliding-window layers hold behind the window."""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Iterable

import numpy as np

from jaxserve.core.pages import Lease, PagePool

GIVEN_BACK = -1


def frames_needed(page_size: int, reach: int, sequences: int, step: int, drafts: int) -> int:
    """The most that can be held at once, in a step of so many tokens."""
    # A lease runs ahead by the drafts of two steps, and both of its ends can be in mid page.
    each = reach + 2 * drafts + 2 * page_size
    return (sequences * each + step) // page_size


class WindowedPagePool(PagePool):
    """A page keeps the layers that have a window in a second place, its *frame*.

    A lease holds all its pages as usual, but only the frames of the last `reach` tokens. There are
    enough frames for every sequence's window, so taking one never fails. A page keeps its frame
    until another needs it, and cached pages keep theirs longest.
    """

    def __init__(self, total: int, page_size: int, frames: int, reach: int) -> None:
        super().__init__(total, page_size)
        self.total_frames = frames
        self.reach = reach
        self.frames = np.full(total, GIVEN_BACK, np.int32)
        self._holders = [0] * total  # by page: the leases that hold its frame
        self._blank_frames = list(reversed(range(frames)))
        self._unheld: OrderedDict[int, None] = OrderedDict()  # pages with a frame, next to go first
        self._frame_copies: dict[int, int] = {}

    def emptied(self) -> WindowedPagePool:
        return WindowedPagePool(self.total, self.page_size, self.total_frames, self.reach)

    def resumable(self, cached: list[int]) -> int:
        most = 0
        run_start = 0
        for column, page in enumerate(cached):
            if self.frames[page] == GIVEN_BACK:
                run_start = column + 1
            elif run_start <= self._first_column((column + 1) * self.page_size):
                most = column + 1
        return most

    def can_fork(self, lease: Lease, length: int) -> bool:
        # A token's window includes itself, so `reach` has one position to spare.
        return lease.first_held <= self._first_column(length + 1)

    def offer(self, key: bytes, page: int, scores: np.ndarray | None) -> None:
        listed = self.cache.get(key)
        if listed and self.frames[listed.page] == GIVEN_BACK:
            # Otherwise the prefix would be computed again and again, and never be resumable.
            old = listed.page
            self.cache.move(old, page)
            if old in self._idle:
                del self._idle[old]
                self._blank.append(old)
        super().offer(key, page, scores)

    def open(self, cached: Iterable[int] = ()) -> Lease:
        lease = super().open(cached)
        lease.first_held = self._first_column(lease.length)
        self._hold(lease.pages[lease.first_held :])
        return lease

    def fork(self, lease: Lease, length: int) -> Lease:
        fork = super().fork(lease, length)
        fork.first_held = max(lease.first_held, self._first_column(length))
        self._hold(fork.pages[fork.first_held :])
        return fork

    def slide(self, lease: Lease, computed: int) -> None:
        """Only between steps: a step's first tokens still read what its last have left behind."""
        self._let_go_before(lease, self._first_column(computed))

    def trade(self, leases: list[Lease], parents: list[int], columns: range) -> int:
        first = max(lease.first_held for lease in leases)
        for lease in leases:
            self._let_go_before(lease, first)
        held = slice(max(first, columns.start), columns.stop)
        before = [lease.pages[held] for lease in leases]
        for parent in parents:
            self._hold(before[parent])
        for pages in before:
            self._let_go(pages)
        return super().trade(leases, parents, columns)

    def close(self, lease: Lease) -> None:
        self._let_go(reversed(lease.pages[lease.first_held :]))
        lease.first_held = 0
        super().close(lease)

    def take_frame_copies(self) -> dict[int, int]:
        copies = self._frame_copies
        self._frame_copies = {}
        return copies

    def audit(self, leases: Iterable[Lease]) -> None:
        leases = list(leases)
        super().audit(leases)
        held = Counter(page for lease in leases for page in lease.pages[lease.first_held :])
        assert self._holders == [held[page] for page in range(self.total)], "a count is wrong"
        framed = np.flatnonzero(self.frames != GIVEN_BACK).tolist()
        assert sorted([*held, *self._unheld]) == framed, "a page has a frame that it should not"
        frames = sorted([*self.frames[framed].tolist(), *self._blank_frames])
        assert frames == list(range(self.total_frames)), "a frame is lost, or in two places"

    def _first_column(self, computed: int) -> int:
        return max(computed - self.reach, 0) // self.page_size

    def _hold(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._unheld.pop(page, None)
            self._holders[page] += 1

    def _let_go_before(self, lease: Lease, column: int) -> None:
        if column > lease.first_held:
            self._let_go(lease.pages[lease.first_held : column])
            lease.first_held = column

    def _let_go(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._holders[page] -= 1
            if not self._holders[page]:
                self._unheld[page] = None
                self._unheld.move_to_end(page, last=page in self.cache)

    def _take(self) -> int:
        page = super()._take()
        if self.frames[page] == GIVEN_BACK:
            self.frames[page] = self._take_frame()
        self._hold([page])
        return page

    def _take_frame(self) -> int:
        if self._blank_frames:
            return self._blank_frames.pop()
        page, _ = self._unheld.popitem(last=False)
        frame = int(self.frames[page])
        self.frames[page] = GIVEN_BACK
        return frame

    def _copy(self, shared: int) -> int:
        page = super()._copy(shared)
        source, target = self.frames[[shared, page]].tolist()
        self._frame_copies[target] = self._frame_copies.get(source, source)
        self._let_go([shared])
        return page
