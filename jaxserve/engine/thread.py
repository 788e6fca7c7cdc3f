"""The thread that steps an engine for asyncio callers, and the hand-over between the two.

Both sides need the GIL, and the device idles whenever this thread waits for it. So a step wakes an
event loop once, however many streams it feeds, and under load a stream gets its tokens in groups.
"""

from __future__ import annotations

import asyncio
import bisect
import contextlib
import logging
import os
import queue
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass
from typing import Any, TypeVar

from jaxserve.core.request import Request
from jaxserve.engine.delivery import Delivery
from jaxserve.engine.engine import Engine
from jaxserve.errors import EngineDeadError, EngineError

logger = logging.getLogger(__name__)
T = TypeVar("T")

# Shared by all streams. A request's first and last outputs never wait for their turn.
OUTPUTS_PER_SECOND = 3000
_BURST = 100


class Histogram:
    """Durations in seconds, counted in bulk: most requests of a step have waited equally long."""

    BOUNDS = (0.002, 0.005, 0.01, 0.015, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)

    def __init__(self) -> None:
        self.counts = [0] * (len(self.BOUNDS) + 1)
        self.sum = 0.0

    def add(self, seconds: float, count: int = 1) -> None:
        self.counts[bisect.bisect_left(self.BOUNDS, seconds)] += count
        self.sum += seconds * count


class Submission:
    """Requests that arrived together. Iterating gives (place of the prompt, its output).

    An output is made only when the reader has asked for one, or its request has ended. What a slow
    reader has not taken stays in the request, as token ids.
    """

    def __init__(self, requests: list[Request], label: str | None) -> None:
        self.requests, self.label = requests, label
        self.loop = asyncio.get_running_loop()
        self.unfinished = len(requests)
        self.hungry = True  # set by the reader, cleared by the engine's thread
        self.news: dict[Request, None] = {}  # the engine's thread alone touches this
        self._inbox: deque[tuple[int, Any, bool] | EngineError] = deque()
        self._waiter: asyncio.Future[None] | None = None

    def id_of(self, request: Request) -> str:
        """The id that the caller knows it by. The engine's own may equal another caller's label."""
        return request.id if self.label is None else self.label

    def __aiter__(self) -> Submission:
        return self

    async def __anext__(self) -> tuple[int, Any]:
        if not self.unfinished:
            raise StopAsyncIteration
        while not self._inbox:
            self._waiter, self.hungry = self.loop.create_future(), True
            await self._waiter
        item = self._inbox.popleft()
        if isinstance(item, EngineError):
            self.unfinished = 0
            raise item
        place, output, last = item
        self.unfinished -= last
        return place, output

    def receive(self, item: tuple[int, Any, bool] | EngineError) -> None:
        self._inbox.append(item)
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)


@dataclass(slots=True)
class _Reader:
    """Who waits for a live request."""

    submission: Submission
    delivery: Delivery
    place: int
    since: float  # its arrival, then its latest token
    started: bool = False
    tokens: int = 0  # of its longest sample


Parcel = tuple[Submission, "tuple[int, Any, bool] | EngineError"]


class EngineThread:
    """Owns an engine. Other threads reach it only through `post`."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.stats = engine, engine.stats()
        self.paused = False
        self.first_token, self.between_tokens = Histogram(), Histogram()
        self.error: str | None = None  # why it has stopped
        self._working_since: float | None = None
        self._readers: dict[Request, _Reader] = {}
        self._due: dict[Submission, None] = {}  # those with news, longest wait first
        self._allowance, self._allowed_at = float(_BURST), time.monotonic()
        self._mailbox: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None]
        self._mailbox = queue.SimpleQueue()
        self._calling: Future[Any] = Future()
        self._lock, self._pid = threading.Lock(), os.getpid()
        self._thread = threading.Thread(target=self._run, name="jaxserve-engine", daemon=True)
        self._thread.start()

    # From any thread

    def post(self, call: Callable[[], T]) -> Future[T]:
        """Runs `call` between two steps. Calls run in the order in which they were posted."""
        if os.getpid() != self._pid:
            raise EngineError("the engine cannot be used in a forked child; use the spawn method")
        future: Future[T] = Future()
        with self._lock:
            if self.error:
                future.set_exception(EngineDeadError(self.error))
            else:
                self._mailbox.put((call, future))
        return future

    def stuck_for(self) -> float:
        """Seconds that the present step or call has taken so far."""
        since = self._working_since
        return 0.0 if since is None else time.monotonic() - since

    def abandon(self, reason: str) -> None:
        """Fails everyone who waits and takes no more work. The thread itself may be stuck."""
        with self._lock:
            if self.error:
                return
            self.error, waiting = reason, [self._calling]
            while not self._mailbox.empty():
                if letter := _take(self._mailbox, wait=False):
                    waiting.append(letter[1])
            self._mailbox.put(None)
        for future in waiting:
            _settle(future.set_exception, EngineDeadError(reason))
        submissions = {reader.submission for reader in self._readers.copy().values()}
        _send((submission, EngineDeadError(reason)) for submission in submissions)

    def close(self) -> None:
        if os.getpid() == self._pid:
            self.abandon("the engine is closed")
            if threading.current_thread() is not self._thread:
                self._thread.join(timeout=60)

    # On the engine's thread

    def add(self, submission: Submission, arrival: float) -> None:
        self.engine.add(submission.requests)
        for place, request in enumerate(submission.requests):
            delivery = self.engine.delivery(request, submission.id_of(request))
            self._readers[request] = _Reader(submission, delivery, place, arrival)

    def drop(self, submission: Submission) -> None:
        """Ends the requests of a reader that has gone."""
        self._due.pop(submission, None)
        for request in submission.requests:
            if self._readers.pop(request, None):
                self.engine.abort(request)

    def abort(self, request_ids: list[str]) -> None:
        for request, reader in self._readers.items():
            if reader.submission.id_of(request) in request_ids:
                self.engine.abort(request)

    def _run(self) -> None:
        try:
            while not self.error:
                self._open_mail()
                if self.engine.busy and not self.paused and not self.error:
                    self._step()
                if self.engine.readiness.dead:
                    self.abandon("the engine failed and could not be rebuilt")
        except BaseException as error:
            logger.exception("The engine's thread failed")
            self.abandon(f"the engine's thread failed: {error!r}")
        finally:
            self.engine.close()

    def _open_mail(self) -> None:
        self._working_since = None
        letter = _take(self._mailbox, wait=self.paused or not self.engine.busy)
        self._working_since = time.monotonic()
        if not letter:
            return
        # Only what is already there, so that a flood of arrivals cannot hold up the steps.
        for remaining in reversed(range(self._mailbox.qsize() + 1)):
            call, self._calling = letter
            if self._calling.set_running_or_notify_cancel():
                try:
                    _settle(self._calling.set_result, call())
                except Exception as error:
                    _settle(self._calling.set_exception, error)
            if not remaining or not (letter := _take(self._mailbox, wait=False)):
                break
        self._calling = Future()
        # Any call may have ended requests.
        self._deliver([request for request in self._readers if request.finished])

    def _step(self) -> None:
        try:
            changed = self.engine.step()
        except Exception as error:
            logger.exception("A step failed")
            if self.engine.readiness.dead:
                self.abandon(f"a step failed and the engine could not be rebuilt: {error!r}")
                return
            failed = {reader.submission for reader in self._readers.values()}
            for submission in failed:
                self.drop(submission)
            self.stats = self.engine.stats()
            _send((submission, EngineError(f"a step failed: {error!r}")) for submission in failed)
        else:
            self._deliver(changed)

    def _deliver(self, changed: list[Request]) -> None:
        self.stats, now = self.engine.stats(), time.monotonic()
        urgent, waits = [], []
        for request in changed:
            if (reader := self._readers.get(request)) is None:
                continue
            streams = reader.delivery.streams
            if request.finished or (streams and not reader.started):
                urgent.append(request)
            elif streams:
                reader.submission.news[request] = self._due[reader.submission] = None
            tokens = max([len(sample.output) for sample in request.sequences])
            if reader.started:
                waits.append((reader.since, tokens - reader.tokens))
            elif tokens and not request.beams:
                self.first_token.add(now - reader.since)
            reader.since, reader.started, reader.tokens = now, True, tokens
        for (since, new), count in Counter(waits).items():
            if new:  # a step may bring several tokens, which then share its time
                self.between_tokens.add((now - since) / new, count * new)

        parcels = [self._parcel(request) for request in urgent]
        parcels += map(self._parcel, self._take_turns(now))
        for submission in _send(parcels):
            self.drop(submission)
        for request in urgent:
            if request.finished:  # only now, so that a failure above still finds its reader
                self._readers.pop(request, None)

    def _take_turns(self, now: float) -> list[Request]:
        """The requests whose news goes out in this step."""
        earned = (now - self._allowed_at) * OUTPUTS_PER_SECOND
        self._allowance = min(self._allowance + earned, max(earned, _BURST))
        self._allowed_at = now
        chosen: list[Request] = []
        for submission in list(self._due):
            if self._allowance <= 0:
                break
            if submission.hungry or not submission.news:
                del self._due[submission]
                if submission.news:
                    submission.hungry = False
                    self._allowance -= len(submission.news)
                    chosen.extend(submission.news)
        return chosen

    def _parcel(self, request: Request) -> Parcel:
        reader = self._readers[request]
        submission = reader.submission
        submission.news.pop(request, None)
        output = self.engine.beam_output(request) if request.beams else reader.delivery.output()
        return submission, (reader.place, output, request.finished)


def _take(mailbox: queue.SimpleQueue[T | None], wait: bool) -> T | None:
    try:
        return mailbox.get(wait)
    except queue.Empty:
        return None


def _settle(settle: Callable[[Any], None], outcome: Any) -> None:
    """`abandon`, the caller and the call itself race to end a future. The first wins."""
    with contextlib.suppress(InvalidStateError):
        settle(outcome)


def _send(parcels: Iterable[Parcel]) -> list[Submission]:
    """Wakes each event loop once. Returns the submissions whose loop has closed."""
    by_loop, orphans = defaultdict(list), []
    for parcel in parcels:
        by_loop[parcel[0].loop].append(parcel)
    for loop, batch in by_loop.items():
        try:
            loop.call_soon_threadsafe(_hand_out, batch)
        except RuntimeError:
            orphans += [submission for submission, _ in batch]
    return orphans


def _hand_out(parcels: list[Parcel]) -> None:
    for submission, item in parcels:
        submission.receive(item)
