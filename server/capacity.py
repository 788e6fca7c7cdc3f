"""What all requests together may take, and each request's share of it.

A small request never waits here. A large one, with a long body or with images, waits its turn
at each stage: to be uploaded, to be prepared, and to have its images decoded.
"""

from __future__ import annotations

import asyncio
import ctypes
import os
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeVar

from starlette.exceptions import HTTPException

from jaxserve.async_llm import off_loop
from jaxserve.server.settings import MAX_REQUEST_PIXELS, MAX_WAITING_UPLOADS, Settings

T = TypeVar("T")


class Quota:
    """An amount that requests take parts of. Those that wait are served in order."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.used = 0
        self.waiting = 0
        self._line = asyncio.Lock()
        self._freed = asyncio.Event()

    async def wait_for(self, amount: int) -> None:
        """Returns when the amount fits, or when nothing else is held."""
        self.waiting += 1
        try:
            async with self._line:
                while self.used and self.used + amount > self.size:
                    self._freed.clear()
                    await self._freed.wait()
        finally:
            self.waiting -= 1

    def take(self, amount: int, holder: ExitStack) -> None:
        """It is given back when the holder closes."""
        self.used += amount
        holder.callback(self._give_back, amount)

    def _give_back(self, amount: int) -> None:
        self.used -= amount
        self._freed.set()


class Capacity:
    def __init__(self, settings: Settings) -> None:
        self.max_json_values = settings.max_json_values
        self.sequences = Quota(settings.max_queued_sequences)
        self.memory = Quota(settings.max_queued_bytes)
        # The part of `memory` that submitted requests hold. It is safe to wait for, since they end
        # without taking more. Large requests do wait, and so leave the last third to small ones.
        self.answering = Quota(settings.max_queued_bytes * 2 // 3)
        self.uploads = Quota(max(settings.max_queued_bytes // 3, settings.max_body_bytes))
        # Fewer than asyncio has threads, so that small requests always find one.
        self.threads = Quota(min(max((os.cpu_count() or 1) // 2, 2), 16))
        # Parsed JSON takes up to ten times its text, and a decoded pixel ten bytes with its copies.
        self.parsing = Quota(settings.max_body_bytes)
        self.pixels = Quota(MAX_REQUEST_PIXELS)


class Ticket:
    """What one request holds. `exits` is closed when its reply has been sent, or it has failed."""

    def __init__(self, capacity: Capacity) -> None:
        self.capacity = capacity
        self.body = bytearray()
        self.parsed_bytes = 0  # about what its body takes, for as long as it is kept
        self.exits = ExitStack()
        self._preparing = self.exits.enter_context(ExitStack())
        # Bytes of `uploads` that are left for fetching images. None until it has waited for them.
        self._upload_room: int | None = None
        self._has_thread = False

    async def run(self, function: Callable[..., T], *arguments: Any) -> T:
        """Runs work that grows with the body: in a thread if the request is large, else at once."""
        return await off_loop(function, *arguments) if self._has_thread else function(*arguments)

    async def wait_to_upload(self, size: int) -> None:
        """Only the first call waits, since requests that each held a part could wait forever."""
        uploads = self.capacity.uploads
        if self._upload_room is not None:
            return
        if uploads.waiting >= MAX_WAITING_UPLOADS:
            raise _full(f"{MAX_WAITING_UPLOADS} large requests")
        await uploads.wait_for(size)
        uploads.take(size, self._preparing)
        self._upload_room = 0 if self.body else size  # A body that is being read fills the room.

    def count_download(self, size: int) -> None:
        """Bytes beyond the room that `wait_to_upload` took count as the request's memory."""
        covered = min(size, self._upload_room or 0)
        self._upload_room = (self._upload_room or 0) - covered
        if size > covered:
            self.hold_while_preparing(size - covered)

    async def wait_to_prepare(self, body_size: int) -> None:
        """Makes this a large request: it takes a thread, and room to parse `body_size` bytes."""
        capacity = self.capacity
        if self._has_thread:
            return
        await capacity.threads.wait_for(1)
        capacity.threads.take(1, self._preparing)
        self._has_thread = True
        await capacity.answering.wait_for(0)
        await self._take_memory(capacity.parsing, body_size)

    async def wait_to_decode(self, pixels: int) -> None:
        await self.wait_to_prepare(0)
        await self._take_memory(self.capacity.pixels, pixels)

    async def _take_memory(self, quota: Quota, amount: int) -> None:
        await quota.wait_for(amount)
        quota.take(amount, self._preparing)
        if amount > quota.size // 4:
            await off_loop(_return_freed_memory)

    def hold_while_preparing(self, size: int) -> None:
        memory = self.capacity.memory
        if memory.used >= memory.size:
            raise _full(f"{memory.size} bytes (--max-queued-bytes)")
        memory.take(size, self._preparing)

    def hold_sequences(self, count: int) -> None:
        """Held until the reply has been sent, so that slow readers count against the limit."""
        count = max(count, 1)
        sequences = self.capacity.sequences
        if count > sequences.size:
            raise ValueError(
                f"n: a request may ask for {sequences.size} choices in all; got {count}"
            )
        if sequences.used + count > sequences.size:
            raise _full(f"{sequences.size} sequences")
        sequences.take(count, self.exits)

    def prepared(self, size: int) -> None:
        """Makes way for the next large request. This one keeps its body, and `size` more bytes."""
        for quota in (self.capacity.memory, self.capacity.answering):
            quota.take(self.parsed_bytes + size, self.exits)
        self._preparing.close()


def _return_freed_memory() -> None:
    """glibc keeps what each thread has freed, so one thread's peak would add to another's."""
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if trim:
        trim(0)


def _full(limit: str) -> HTTPException:
    return HTTPException(
        429, f"the queue of {limit} is full; try again later", {"Retry-After": "1"}
    )
