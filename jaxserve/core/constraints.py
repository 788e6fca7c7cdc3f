"""Which tokens a sequence may say next, as a bit mask.

Token i is allowed if bit i % 32 of word i // 32 is set.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Protocol, Self

import numpy as np


class Grammar(Protocol):
    """How far one sequence has come through a structured output."""

    def accept(self, token: int) -> object: ...
    @classmethod
    def fill_masks(cls, grammars: Sequence[Self], masks: np.ndarray) -> None: ...


class Constraints:
    """A request's allow-list, bad words and min_tokens."""

    def __init__(
        self,
        vocab_size: int,
        *,
        stop_ids: Collection[int] = (),
        min_tokens: int = 0,
        phrases: Iterable[tuple[int, ...]] = (),
        allowed: Collection[int] | None = None,
    ) -> None:
        self.stop_ids = frozenset(stop_ids)
        self._min_tokens = min_tokens

        endings = defaultdict(list)
        for phrase in sorted(set(phrases)):
            endings[phrase[:-1]].append(phrase[-1])
        banned = endings.pop((), [])
        self._endings = {prefix: tuple(tokens) for prefix, tokens in endings.items()}
        self._prefix_lengths: dict[int, set[int]] = {}  # by the prefix's last token
        for prefix in endings:
            self._prefix_lengths.setdefault(prefix[-1], set()).add(len(prefix))
        self.depends_on_output = bool(min_tokens or endings)

        excluded = {*banned, *self.banned_after([])}
        if len(excluded) >= vocab_size or (allowed is not None and excluded.issuperset(allowed)):
            raise ValueError(
                "allowed_token_ids, bad_words and min_tokens together leave no token to sample; "
                "relax one of them"
            )

        self.mask: np.ndarray | None = None  # what holds at every position
        if allowed is not None or banned:
            bits = np.full(32 * mask_words(vocab_size), allowed is None)
            bits[list(allowed or ())] = True
            bits[banned] = False
            self.mask = np.packbits(bits, bitorder="little").view(np.uint32)

    def banned_after(self, output: list[int]) -> tuple[int, ...]:
        """The tokens that may not follow `output`, besides those that `mask` forbids."""
        banned = tuple(self.stop_ids) if len(output) < self._min_tokens else ()
        for length in self._prefix_lengths.get(output[-1], ()) if output else ():
            if length <= len(output):
                banned += self._endings.get(tuple(output[-length:]), ())
        return banned


def mask_words(vocab_size: int) -> int:
    return -(-vocab_size // 32)


def forbid(mask: np.ndarray, tokens: Sequence[int]) -> None:
    words, bits = np.divmod(np.array(tokens, np.uint32), np.uint32(32))
    np.bitwise_and.at(mask, words, ~(np.uint32(1) << bits))
