"""The text of one sample, as its tokens arrive."""

from __future__ import annotations

import codecs
import copy
from collections.abc import Sequence

import numpy as np

from jaxserve.text.codec import Codec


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
        self._stop = tuple(stop)
        self._include_stop = include_stop
        self._bytes = codec.token_bytes(skip_special_tokens)
        self._opening = not any(self._bytes[token] for token in reversed(prompt_ids))
        self._decoded = ""
        self._unfinished = b""  # the first bytes of a character
        self._taken = 0  # characters of `_decoded` that `take` has returned
        self._ended = False

    @property
    def text(self) -> str:
        if self._ended or self._include_stop or not self._stop:
            return self._decoded
        return self._decoded[: min(self._possible_start(stop) for stop in self._stop)]

    def take(self) -> str:
        """The text since the last call. Use this or `text`, not both."""
        text = self.text
        new = text[self._taken :]
        if self._stop:
            self._taken = len(text)  # a stop string may begin in text that was taken
        else:
            self._decoded = ""
        return new

    def push(self, token: int, may_stop: bool = True) -> str | None:
        """Add a token. If it completes a stop string, end the text there and return the string."""
        seen = len(self._decoded)
        self.extend((token,))
        if not (may_stop and self._stop) or len(self._decoded) == seen:
            return None
        matches = []
        for stop in self._stop:
            start = self._decoded.find(stop, max(0, seen - len(stop) + 1))
            if start >= 0:
                matches.append((start, len(stop), stop))
        if not matches:
            return None
        start, length, stop = min(matches)
        self._decoded = self._decoded[: start + length if self._include_stop else start]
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
        self._decoded += text
        self._unfinished = data[used:]

    def finish(self) -> None:
        """No more tokens will come: release what was held back."""
        if not self._ended:
            self._decoded += self._unfinished.decode(errors="replace")
            self._ended = True

    def copy(self) -> TextStream:
        return copy.copy(self)

    def _possible_start(self, stop: str) -> int:
        """The first place from which the text so far could still grow into `stop`."""
        text = self._decoded
        start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
        while start >= 0 and not stop.startswith(text[start:]):
            start = text.find(stop[0], start + 1)
        return len(text) if start < 0 else start
