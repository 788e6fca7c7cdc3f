"""Logprobs as callers read them: dicts that are built on demand from the device's table."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, overload

import numpy as np


@dataclass
class Logprob:
    logprob: float
    rank: int | None = None
    decoded_token: str | None = None


def table_width(top: int) -> int:
    """Columns of a logprob table, which has one int32 row per position.

    A row is the token's (logprob, rank), then the (logprob, id) of each of the `top` likeliest
    tokens, best first. Logprobs are stored as their float32 bits. Cutting columns off a table
    gives the table of a smaller `top`.
    """
    return 2 + 2 * top


Entry = dict[int, Logprob] | None


class _ListLike(Sequence[Entry]):
    """Compares, prints and adds as the list of its entries would."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)

    def __repr__(self) -> str:
        return repr(list(self))

    def __add__(self, other: Sequence[Entry]) -> list[Entry]:
        return [*self, *other]

    def __radd__(self, other: Sequence[Entry]) -> list[Entry]:
        return [*other, *self]


class Logprobs(_ListLike):
    """Per position, a dict from token id to `Logprob`, built only when it is read.

    The token at the position comes first in its dict. A position without a score, such as the
    first of a prompt, reads as `None`. `values` and `ranks` give whole columns without any dicts.
    An entry that has been read is kept, and so is an edit to it. The columns ignore edits.
    """

    def __init__(
        self,
        token_ids: Sequence[int] | np.ndarray,
        table: np.ndarray,  # [positions, table_width(top)]; rank 0 marks a position with no score
        decode: Callable[[int], str] | None = None,
    ) -> None:
        self._token_ids = token_ids
        self._table = table
        self._decode = decode

    @property
    def values(self) -> np.ndarray:
        """The logprob of the token at each position; NaN where there is none."""
        return np.where(self.ranks > 0, self._table[:, 0].view(np.float32), np.float32("nan"))

    @property
    def ranks(self) -> np.ndarray:
        """The rank of the token at each position, from 1; 0 where there is none."""
        return self._table[:, 1]

    def __len__(self) -> int:
        return len(self._table)

    @overload
    def __getitem__(self, index: int) -> dict[int, Logprob] | None: ...
    @overload
    def __getitem__(self, index: slice) -> Logprobs: ...
    def __getitem__(self, index: int | slice) -> dict[int, Logprob] | Logprobs | None:
        if isinstance(index, slice):
            part = Logprobs(self._token_ids[index], self._table[index], self._decode)
            part._kept = self._kept
            part._positions = self._positions[index]
            return part
        position = self._positions[index]
        if position not in self._kept:
            self._kept[position] = self._entry(index)
        return self._kept[position]

    def __setitem__(self, index: int | slice, value: Any) -> None:
        if not isinstance(index, slice):
            self._kept[self._positions[index]] = value
            return
        positions = self._positions[index]
        entries = list(value)
        if len(entries) != len(positions):
            raise ValueError("Logprobs cannot change their length; edit list(logprobs) instead")
        self._kept.update(zip(positions, entries, strict=True))

    def scan(self) -> Iterator[Entry]:
        """The entries as the engine gave them. None is kept, so a long read takes no memory."""
        return map(self._entry, range(len(self)))

    @cached_property
    def _kept(self) -> dict[int, Entry]:
        """By position. Slices share it, as those of a list share its entries."""
        return {}

    @cached_property
    def _positions(self) -> range:
        return range(len(self))

    def _entry(self, index: int) -> Entry:
        row = self._table[index]
        logprob, *top_logprobs = row[::2].view(np.float32).tolist()
        rank, *top_ids = row[1::2].tolist()
        if rank == 0:
            return None
        token = int(self._token_ids[index])
        entry = {token: self._logprob(token, logprob, rank)}
        for other_rank, (other, value) in enumerate(zip(top_ids, top_logprobs, strict=True), 1):
            if other != token and value > -np.inf:
                entry[other] = self._logprob(other, value, other_rank)
        return entry

    def _logprob(self, token: int, value: float, rank: int) -> Logprob:
        return Logprob(value, rank, self._decode(token) if self._decode else None)

    def __reduce__(self) -> tuple[Any, ...]:
        # Trainers pickle outputs between ranks: send the strings in use, never the tokenizer.
        decode = None
        if self._decode:
            used = {*map(int, self._token_ids), *self._table[:, 3::2].ravel().tolist()}
            decode = {token: self._decode(token) for token in used}.__getitem__
        kept = {index: self[index] for index, at in enumerate(self._positions) if at in self._kept}
        return Logprobs, (self._token_ids, self._table, decode), {"_kept": kept}


class BeamLogprobs(_ListLike):
    """For each token of a beam, a dict of that token alone. They are built when first read."""

    def __init__(self, build: Callable[[], list[Entry]]) -> None:
        self._build = build

    @cached_property
    def _entries(self) -> list[Entry]:
        return self._build()

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: Any) -> Any:
        return self._entries[index]

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (self._entries,)
