"""The text of one sample, as its tokens arrive."""

from __future__ import annotations

import bisect
import codecs
from collections.abc import Sequence

import numpy as np

from jaxserve.text.codec import Codec

_LONG = 4096  # characters; appending to a string copies it, so the recent text is kept shorter


class TextStream:
    """Joins the bytes of tokens into text, and looks for stop strings in it.

    `text` holds back an unfinished character and anything that may be the start of a stop string,
    so it only ever grows. How the tokens are split between calls makes no difference to it.
    """

    def __init__(
        self,
        codec: Codec,
        prompt_ids: Sequence[int] | np.ndarray,
        *,
        stop: Sequence[str] = (),
        skip_special_tokens: bool = True,
        include_stop: bool = False,
    ) -> None:
        self._codec = codec
        self._stop = tuple(sorted(stop))
        self._longest_stop = max(map(len, stop), default=0)
        self._include_stop = include_stop
        self._bytes = codec.token_bytes(skip_special_tokens)
        self._opening = not any(self._bytes[token] for token in reversed(prompt_ids))
        self._settled = ""  # no stop string can begin in this
        self._recent = ""  # what follows it
        self._unfinished = b""  # the first bytes of a character
        self._taken = 0  # characters of `text` that `take` has already returned
        self._ended = False

    @property
    def text(self) -> str:
        self._settle()
        return self._settled + self._recent if self._include_stop else self._settled

    def take(self) -> str:
        """The text since the last call. Use this or `text`, not both."""
        new = self.text[self._taken :]
        self._settled = ""
        self._taken = len(self._recent) if self._include_stop else 0
        return new

    def push(self, token: int, may_stop: bool = True) -> str | None:
        """Add a token. If it completes a stop string, end the text there and return the string."""
        if len(self._recent) > _LONG:
            self._settle()
        seen = len(self._recent)
        self.extend((token,))
        if may_stop:
            for end in range(seen + 1, len(self._recent) + 1):
                if self._recent.endswith(self._stop, 0, end):
                    return self._cut(seen)
        return None

    def _cut(self, seen: int) -> str:
        """Ends the text at the first stop string that is not wholly among the `seen` characters."""
        matches = []
        for stop in self._stop:
            start = self._recent.find(stop, max(0, seen - len(stop) + 1))
            if start >= 0:
                matches.append((start, len(stop), stop))
        start, length, stop = min(matches)
        self._recent = self._recent[: start + length if self._include_stop else start]
        self._ended = True
        return stop

    def extend(self, tokens: Sequence[int] | np.ndarray) -> None:
        """Add tokens without looking for stop strings."""
        if self._ended:
            return
        ids = tokens.tolist() if isinstance(tokens, np.ndarray) else tokens
        pieces = list(map(self._bytes.__getitem__, ids))
        if self._opening and any(pieces):
            first = next(index for index, piece in enumerate(pieces) if piece)
            pieces[first] = self._codec.opening_bytes(ids[first])
            self._opening = False
        data = self._unfinished + b"".join(pieces)
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._recent += text
        self._unfinished = data[used:]

    def finish(self) -> None:
        """No more tokens will come: release what was held back."""
        if not self._ended:
            self._recent += self._unfinished.decode(errors="replace")
            self._ended = True

    def copy(self) -> TextStream:
        other = object.__new__(TextStream)  # Each sample starts as a copy, and `copy.copy` is slow.
        vars(other).update(vars(self))
        return other

    def _settle(self) -> None:
        cut = self._possible_start() if self._stop and not self._ended else len(self._recent)
        self._settled += self._recent[:cut]
        self._recent = self._recent[cut:]

    def _possible_start(self) -> int:
        """The first place from which the recent text could still grow into a stop string."""
        text = self._recent
        for start in range(max(0, len(text) - self._longest_stop + 1), len(text)):
            # In sorted order, the strings that continue a text come right after it.
            after = bisect.bisect_right(self._stop, text[start:])
            if after < len(self._stop) and self._stop[after].startswith(text[start:]):
                return start
        return len(text)
