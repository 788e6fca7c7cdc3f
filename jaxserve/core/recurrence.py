"""Where sequences resume in a model with recurrent layers, and when their states are kept.

Pages serve any prefix, but a state can only go back to the start of the page that it has reached.
So a sequence copies a sibling's state while that is in the prompt's last page, or else a snapshot.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable

from jaxserve.core.pages import PagePool
from jaxserve.core.prompt import Prompt
from jaxserve.core.request import Sequence
from jaxserve.core.reuse import offer_pages
from jaxserve.core.states import StatePool

# A chat's next turn may spell the last few tokens of this prompt differently.
PROMPT_TAIL = 8
LOOKAHEAD = 16  # sequences next in line, among which a common prefix is sought


class Recurrence:
    """A position in a sequence is given here as the number of whole pages before it."""

    def __init__(self, states: StatePool, page_size: int) -> None:
        self.states = states
        self._page_size = page_size
        self._donors: dict[Prompt, Sequence] = {}  # the sequence whose state its siblings copy
        self._reached: set[Prompt] = set()  # prompts whose donor has computed all but one token
        self._wanted: dict[Sequence, list[int]] = {}  # where it is to leave snapshots, ascending
        self._coming: set[bytes] = set()  # the keys of the snapshots in `_wanted`
        self._held_back: dict[Sequence, None] = {}  # waiting for a snapshot in `_coming`

    def emptied(self) -> Recurrence:
        return Recurrence(StatePool(self.states.slots, self.states.snapshots), self._page_size)

    def audit(self, running: Iterable[Sequence]) -> None:
        self.states.audit()
        known = {*self._donors.values(), *self._wanted, *self._held_back}
        assert known <= set(running), "a sequence has left, and is remembered"
        wanted = {self._key(seq, page) for seq, pages in self._wanted.items() for page in pages}
        assert wanted == self._coming, "a snapshot is awaited, and nobody will take it"

    # Steps

    def before_step(self) -> None:
        """Takes the snapshots that are due. A copy precedes its step, and sees earlier steps."""
        for seq in list(self._wanted):
            self._keep_wanted(seq)
        for prompt, donor in list(self._donors.items()):
            if self._latest_page(donor) * self._page_size >= prompt.length:
                self._drop_donor(prompt)
            elif donor.computed >= prompt.length - 1:
                self._reached.add(prompt)

    def chunk_stop(self, seq: Sequence, stop: int) -> int:
        """A chunk ends while its state can still go back to the next snapshot's place."""
        wanted = self._wanted.get(seq)
        return min(stop, (wanted[0] + 1) * self._page_size - 1) if wanted else stop

    # The way in

    def must_wait(self, seq: Sequence) -> bool:
        """Whether another sequence is about to reach a better state than any there is."""
        prompt = seq.prompt
        if prompt in self._donors:
            return prompt not in self._reached
        if self._coming:
            prompt.name_pages(self._page_size)
            for page in range(_usable(prompt, (prompt.length - 1) // self._page_size), 0, -1):
                key = self._key(seq, page)
                if key in self.states:
                    break
                if key in self._coming:
                    self._held_back[seq] = None
                    return True
        return False

    def resume(self, seq: Sequence, waiting: Iterable[Sequence]) -> None:
        """Finds a state for a sequence that has just got its lease: a sibling's, or a snapshot.

        `computed` moves back to that state. The tokens after it are computed again, for the states
        alone: their pages are only read.
        """
        self._held_back.pop(seq, None)
        donor = self._donors.setdefault(seq.prompt, seq)
        if donor is not seq and seq.computed == seq.prompt.length - 1:
            seq.state_source = donor.slot
            return
        if not self.states.snapshots:
            seq.computed = 0
            seq.state_source = None
            return

        found = seq.computed // self._page_size
        kept = (page for page in range(found, 0, -1) if self._key(seq, page) in self.states)
        resumed = next(kept, 0)
        seq.computed = resumed * self._page_size
        seq.state_source = self.states.use(self._key(seq, resumed)) if resumed else None

        # A snapshot pays where prompts diverge: at the end of its cached pages, and at the end of
        # what it shares with those next in line.
        places = {found, self._common_with_next(seq.prompt, waiting)}
        if _may_be_continued(seq):
            places.add((seq.prompt.length - PROMPT_TAIL) // self._page_size)
        keys = {page: self._key(seq, page) for page in sorted(places) if page > resumed}
        wanted = [page for page, key in keys.items() if not self._is_known(key)]
        if wanted:
            self._wanted[seq] = wanted
            self._coming.update(keys[page] for page in wanted)

    def _common_with_next(self, prompt: Prompt, waiting: Iterable[Sequence]) -> int:
        in_line = (itertools.islice(queue, LOOKAHEAD) for queue in (self._held_back, waiting))
        most = 0
        for other in {seq.prompt for seq in itertools.chain(*in_line)} - {prompt}:
            other.name_pages(self._page_size)
            pairs = zip(prompt.keys, other.keys, strict=False)
            common = sum(1 for _ in itertools.takewhile(lambda keys: keys[0] == keys[1], pairs))
            # Each must be left a token to compute.
            limit = (min(prompt.length, other.length) - 1) // self._page_size
            most = max(most, _usable(other, min(common, limit)))
        return most

    # The way out

    def finish(self, seq: Sequence, pool: PagePool) -> None:
        """Keeps the last state of a sequence, for a prompt that goes on from its answer."""
        self._keep_wanted(seq)
        if seq.slot is None or seq.is_stale or not self.states.snapshots:
            return
        page = seq.computed // self._page_size
        if seq.output and _may_be_continued(seq) and page == self._latest_page(seq):
            offer_pages(pool, seq)
            if 0 < page <= seq.offered_pages:
                self.states.keep(self._key(seq, page), seq.slot)

    def forget(self, seq: Sequence) -> None:
        """For when a sequence's state is lost, or is of no more use to others."""
        self._held_back.pop(seq, None)
        self._coming -= {self._key(seq, page) for page in self._wanted.pop(seq, ())}
        if self._donors.get(seq.prompt) is seq:
            self._drop_donor(seq.prompt)

    def _drop_donor(self, prompt: Prompt) -> None:
        del self._donors[prompt]
        self._reached.discard(prompt)

    def _keep_wanted(self, seq: Sequence) -> None:
        wanted = self._wanted.get(seq)
        if wanted and seq.slot is not None and seq.computed >= wanted[0] * self._page_size:
            key = self._key(seq, wanted.pop(0))
            self._coming.remove(key)
            self.states.keep(key, seq.slot)
            if not wanted:
                del self._wanted[seq]

    def _latest_page(self, seq: Sequence) -> int:
        """The furthest that its state may have come."""
        return (seq.computed + seq.drafts_in_flight) // self._page_size

    def _is_known(self, key: bytes) -> bool:
        return key in self.states or key in self._coming

    def _key(self, seq: Sequence, pages: int) -> bytes:
        return seq.page_key(pages - 1, self._page_size)


def _usable(prompt: Prompt, pages: int) -> int:
    """Scoring a token takes the hidden state before it, so scoring starts a page earlier."""
    return pages - 1 if prompt.scores else pages


def _may_be_continued(seq: Sequence) -> bool:
    """Whether a later prompt may extend it, as a chat's next turn does. Scoring has none."""
    return seq.request.max_tokens > 1 or not seq.prompt.scores
