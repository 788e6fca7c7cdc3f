"""The asyncio side of requests: where outputs from the engine's thread wait for their reader."""

from __future__ import annotations

import asyncio
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, Self

from jaxserve.core.request import Request
from jaxserve.errors import EngineError

_TOKEN_BYTES = 48  # in the engine's array, and in the list of an output


class Output(NamedTuple):
    prompt_index: int
    value: Any  # a `RequestOutput` or a `BeamSearchOutput`
    is_last: bool


class Submission:
    """Requests that arrived together. Iterating gives (index of the prompt, its output).

    An output is made only when the reader has asked for one, or its request has ended. What a slow
    reader has not taken stays in the request, as token ids. Closing ends what is still running.
    """

    def __init__(
        self, requests: list[Request], label: str | None, on_close: Callable[[Submission], object]
    ) -> None:
        self.requests = requests
        self.loop = asyncio.get_running_loop()
        self.wants_output = True  # set by the reader, cleared by the engine's thread
        self._label = label
        self._on_close = on_close
        self._unfinished = len(requests)
        self._inbox: deque[Output | EngineError] = deque()
        self._waiter: asyncio.Future[None] | None = None

    def id_of(self, request: Request) -> str:
        """The id that the caller knows it by. The engine's own may equal another caller's label."""
        return request.id if self._label is None else self._label

    @property
    def prompt_bytes(self) -> int:
        """About the memory that the prompts take on the host, with their images and scores."""
        total = 0
        for request in self.requests:
            prompt = request.prompt
            # Scores are int32, and are held twice: in blocks, and in the output's table.
            scores = 8 * prompt.scores.width if prompt.scores else 0
            total += prompt.length * (_TOKEN_BYTES + scores)
            total += sum(image.payload.nbytes for image in prompt.images)
        return total

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> tuple[int, Any]:
        while self._unfinished and not self._inbox:
            self._waiter = self.loop.create_future()
            self.wants_output = True
            await self._waiter
        if not self._unfinished:
            raise StopAsyncIteration
        item = self._inbox.popleft()
        if isinstance(item, EngineError):
            self._unfinished = 0
            raise item
        if item.is_last:
            self._unfinished -= 1
        return item.prompt_index, item.value

    def receive(self, item: Output | EngineError) -> None:
        self._inbox.append(item)
        self._wake_reader()

    def close(self) -> None:
        if self._unfinished:
            self._unfinished = 0
            self._on_close(self)
            if not self.loop.is_closed():
                self._wake_reader()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _wake_reader(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


Message = tuple[Submission, Output | EngineError]
OnRead = Callable[[int, float], None]  # (outputs, seconds that their readers took)


def send(messages: Iterable[Message], on_read: OnRead | None = None) -> list[Submission]:
    """Wakes each event loop once, from any thread. Returns the submissions of closed loops."""
    by_loop = defaultdict(list)
    for submission, item in messages:
        by_loop[submission.loop].append((submission, item))
    orphans = []
    for loop, batch in by_loop.items():
        try:
            loop.call_soon_threadsafe(_hand_out, batch, on_read)
        except RuntimeError:
            orphans += [submission for submission, _ in batch]
    return orphans


def _hand_out(messages: list[Message], on_read: OnRead | None) -> None:
    started = time.perf_counter()
    for submission, item in messages:
        submission.receive(item)
    if on_read:
        # The loop runs callbacks in order, so this one follows all the readers woken above.
        loop = asyncio.get_running_loop()
        loop.call_soon(lambda: on_read(len(messages), time.perf_counter() - started))
