"""What a request may and may not say, as plain data for the device."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

import numpy as np

ALWAYS = -1
EDITS_PER_ROW = 256  # that the device takes at once; a longer list takes several calls
_BAN = int(np.float32("-inf").view(np.int32))


class Constraints:
    """Bans and biases as logit edits, and an allow-list as a bit mask.

    An edit is (token, condition, float32 bits to add). It applies if the condition is `ALWAYS` or
    equals the sequence's latest token. The device checks that, since it has the token a step
    before the host does: so banned phrases do not make the host wait.
    """

    def __init__(
        self,
        vocab_size: int,
        *,
        stop_ids: Collection[int] = (),
        min_tokens: int = 0,
        phrases: Iterable[tuple[int, ...]] = (),
        bias: Mapping[int, float] | None = None,
        allowed: Collection[int] | None = None,
    ) -> None:
        self.stop_ids, self._min_tokens = frozenset(stop_ids), min_tokens
        banned = set()
        endings = defaultdict(list)
        for phrase in set(phrases):
            if len(phrase) == 1:
                banned.add(phrase[0])
            else:
                endings[phrase[:-2]].append((phrase[-1], phrase[-2], _BAN))
        added = {**(bias or {}), **dict.fromkeys(banned, -np.inf)}
        self._always = _edits((t, ALWAYS, np.float32(v).view(np.int32)) for t, v in added.items())
        self._too_early = _edits((token, ALWAYS, _BAN) for token in stop_ids if min_tokens)
        self._endings = {stem: _edits(edits) for stem, edits in endings.items()}
        self._stem_lengths = sorted({len(stem) for stem in endings})
        self._most_edits = len(added) + len(self._too_early) + sum(map(len, endings.values()))
        self.has_edits = self._most_edits > 0

        self.mask = None if allowed is None else _bit_mask(allowed, vocab_size)
        excluded = {token for token, value in added.items() if value == -np.inf}
        excluded |= self.stop_ids if min_tokens else set()
        if len(excluded) >= vocab_size or (allowed is not None and excluded.issuperset(allowed)):
            raise ValueError(
                "allowed_token_ids, bad_words, logit_bias and min_tokens together leave no token "
                "to sample; relax one of them"
            )

    def is_steady(self, generated: int, tokens: int) -> bool:
        """Whether one short list of edits is all that the next `tokens` tokens need."""
        if self.mask is not None or any(self._stem_lengths):
            return False
        changes = generated < self._min_tokens < generated + tokens or (
            generated == 0 and bool(self._endings)
        )
        return not changes and self._most_edits <= EDITS_PER_ROW

    def edits(self, output: list[int], generated: int) -> np.ndarray:
        """[edits, 3] for the token after `generated` others; `output` may lack the latest one."""
        parts = [self._always]
        if generated < self._min_tokens:
            parts.append(self._too_early)
        latest = generated - 1
        for length in self._stem_lengths:
            if length <= latest:
                ending = self._endings.get(tuple(output[latest - length : latest]))
                if ending is not None:
                    parts.append(ending)
        return parts[0] if len(parts) == 1 else np.concatenate(parts)


def _edits(edits: Iterable[tuple[int, int, int | np.integer]]) -> np.ndarray:
    return np.array(list(edits), np.int32).reshape(-1, 3)


def _bit_mask(tokens: Collection[int], vocab_size: int) -> np.ndarray:
    bits = np.zeros(vocab_size + -vocab_size % 32, bool)
    bits[list(tokens)] = True
    return np.packbits(bits, bitorder="little").view(np.uint32)
