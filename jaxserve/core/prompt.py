"""A checked prompt, shared by all the sequences that continue it."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from jaxserve.core.adapters import Adapter
from jaxserve.core.pages import Lease
from jaxserve.core.prefix_cache import page_key
from jaxserve.logprobs import table_width


class PromptScores:
    """A prompt's logprob table, in one block per page so that the prefix cache can share them.

    A block is handed to the cache when its rows are planned, before they are computed. Steps are
    committed in order, so it is filled before any request that borrowed it can finish.
    """

    def __init__(self, top: int, page_size: int) -> None:
        self.top = top
        self.temperature = 1.0  # With any other, the prompt needs a salt of its own.
        self.page_size = page_size
        self.width = table_width(top)
        self.planned = 1  # positions before this are accounted for; the first has no score
        self.blocks: list[np.ndarray] = []

    def lacks(self, page: int) -> bool:
        return self.planned < (page + 1) * self.page_size

    def can_borrow(self, block: np.ndarray | None) -> bool:
        return block is not None and block.shape[1] >= self.width

    def borrow(self, page: int, block: np.ndarray) -> None:
        self.blocks[page:] = [block]
        self.planned = (page + 1) * self.page_size

    def plan(self, stop: int) -> list[np.ndarray]:
        """Accounts for the positions up to `stop`, and returns the views that will hold them."""
        views = []
        while self.planned < stop:
            page, offset = divmod(self.planned, self.page_size)
            if page == len(self.blocks):
                self.blocks.append(np.zeros((self.page_size, self.width), np.int32))
            views.append(self.blocks[page][offset : offset + stop - self.planned])
            self.planned += len(views[-1])
        return views

    def table(self, length: int) -> np.ndarray:
        blocks = [block[:, : self.width] for block in self.blocks]
        return np.concatenate(blocks or [np.zeros((1, self.width), np.int32)])[:length]


@dataclass(frozen=True)
class ImageSpan:
    """The run of placeholder tokens that stands for one image."""

    offset: int
    length: int
    key: bytes
    payload: Any


@dataclass(eq=False)
class Prompt:
    tokens: np.ndarray  # [length] int32
    salt: str = ""
    images: tuple[ImageSpan, ...] = ()
    positions: np.ndarray | None = None  # [axes, length], if they are not 0, 1, 2...
    identity: np.ndarray | None = None  # [length] int64, if ids alone do not tell prompts apart
    adapter: Adapter | None = None
    scores: PromptScores | None = None
    sequences: int = 0  # how many that continue it have yet to finish
    leader: Lease | None = None  # a running sequence's lease, which the others can fork
    keys: list[bytes] = field(default_factory=list)  # of its full pages, once it is admitted

    def __post_init__(self) -> None:
        self.length = len(self.tokens)
        # Generated tokens count on from the prompt's highest position.
        self.shift = 0 if self.positions is None else int(self.positions.max()) + 1 - self.length

    def identities(self, start: int, stop: int) -> np.ndarray:
        source = self.tokens if self.identity is None else self.identity
        return source[start:stop].astype(np.int64)

    def root_key(self) -> bytes:
        """What every page's name starts from: the salt, and the adapter's content."""
        salt = self.salt.encode(errors="surrogatepass")
        key = self.adapter.digest if self.adapter else b""
        return hashlib.blake2b(salt, key=key, digest_size=16).digest()

    def name_pages(self, page_size: int) -> None:
        if self.keys:
            return
        key = self.root_key()
        whole = self.length - self.length % page_size
        for page in self.identities(0, whole).reshape(-1, page_size):
            key = page_key(key, page)
            self.keys.append(key)

    def fingerprint(self) -> bytes:
        """Equal for prompts that give the model the same input."""
        return page_key(self.root_key(), self.identities(0, self.length))

    @cached_property
    def family(self) -> int:
        """The fingerprint as a positive int32."""
        return int.from_bytes(self.fingerprint(), "little") % (2**31 - 1) + 1
