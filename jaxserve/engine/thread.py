"""The thread that steps an engine for asyncio callers.

It shares the GIL with their event loops, and the device idles if it waits for the GIL too long.
So a step wakes an event loop once, however many streams it feeds, and a `Pacer` limits the outputs.
"""

from __future__ import annotations

import contextlib
import logging
import os
import queue
import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from jaxserve.core.request import Request
from jaxserve.engine.delivery import Delivery
from jaxserve.engine.engine import Engine
from jaxserve.engine.pacing import Pacer
from jaxserve.engine.submission import Message, Output, Submission, send
from jaxserve.engine.tally import Tally
from jaxserve.errors import EngineDeadError, EngineError
from jaxserve.stats import Histogram

logger = logging.getLogger(__name__)
T = TypeVar("T")


class _Call(NamedTuple):
    function: Callable[[], Any]
    future: Future[Any]


@dataclass(slots=True)
class _Reader:
    """Who waits for a live request."""

    submission: Submission
    delivery: Delivery
    prompt_index: int
    arrival: float
    since: float  # its arrival, then its latest token
    started: bool = False
    tokens: int = 0  # of its longest sample


class EngineThread:
    """Owns an engine. Other threads change its state only through `post`."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.paused = False
        self.draining: list[Future[None]] = []  # pauses that wait for the running requests
        self.error: str | None = None  # why it has stopped
        # Published after each step, for any thread to read.
        self.stats = engine.stats()
        self.first_token = Histogram()
        self.between_tokens = Histogram()
        self.tally = Tally()

        self._held: list[Submission] = []  # came during a drain, and are queued when it ends
        self._readers: dict[Request, _Reader] = {}
        # The streams that have undelivered tokens, by submission, longest wait first.
        self._due: dict[Submission, dict[Request, None]] = {}
        self._pacer = Pacer(time.monotonic())
        self._calls: queue.SimpleQueue[_Call | None] = queue.SimpleQueue()
        self._current_call: Future[Any] = Future()
        self._working_since: float | None = None
        self._lock = threading.Lock()
        self._pid = os.getpid()
        self._thread = threading.Thread(target=self._run, name="jaxserve-engine", daemon=True)
        self._thread.start()

    # From any thread

    def post(self, function: Callable[[], T]) -> Future[T]:
        """Runs `function` between two steps. Calls run in the order in which they were posted."""
        if os.getpid() != self._pid:
            raise EngineError("the engine cannot be used in a forked child; use the spawn method")
        future: Future[T] = Future()
        with self._lock:
            if self.error:
                future.set_exception(EngineDeadError(self.error))
            else:
                self._calls.put(_Call(function, future))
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
            self.error = reason
            waiting = [self._current_call, *self.draining]
            while call := self._next_call(wait=False):
                waiting.append(call.future)
            self._calls.put(None)  # wakes the thread if it is idle
        for future in waiting:
            _settle(future.set_exception, EngineDeadError(reason))
        submissions = {reader.submission for reader in self._readers.copy().values()}
        send((submission, EngineDeadError(reason)) for submission in submissions)

    def close(self) -> None:
        if os.getpid() != self._pid:
            return
        self.abandon("the engine is closed")
        if threading.current_thread() is not self._thread:
            self._thread.join(timeout=60)

    # On the engine's thread

    def add(self, submission: Submission, arrival: float) -> None:
        if self.draining:
            self.engine.readiness.check_ready()
            self._held.append(submission)
        else:
            self.engine.add(submission.requests)
        for index, request in enumerate(submission.requests):
            delivery = self.engine.delivery(request, submission.id_of(request))
            self._readers[request] = _Reader(submission, delivery, index, arrival, arrival)

    def drop(self, submission: Submission) -> None:
        """Ends the requests of a reader that has gone."""
        self._due.pop(submission, None)
        for request in submission.requests:
            reader = self._readers.pop(request, None)
            if reader:
                self.engine.abort(request)
                self.tally.add(request, reader.arrival)

    def abort(self, request_ids: set[str]) -> None:
        for request, reader in self._readers.items():
            if reader.delivery.request_id in request_ids:
                self.engine.abort(request)

    def pause(self, mode: str, keeps_kv: bool, done: Future[None]) -> None:
        """`done` is settled when the engine has stopped, which with "wait" takes further steps."""
        self.engine.updates.keeps_kv = keeps_kv
        if mode == "wait" and not self.paused:
            self.draining.append(done)
            return
        if mode == "abort" and not self.paused:
            for request in self._readers:
                self.engine.abort(request)
        self.paused = True
        self._stop_draining()
        _settle(done.set_result, None)

    def resume(self) -> None:
        self.engine.updates.keeps_kv = False
        self.paused = False
        self._stop_draining()

    def _stop_draining(self) -> None:
        """Answers those who wait for the running requests, and queues what was held back."""
        cut_short = self.engine.scheduler.request_count > 0
        held = self._held
        self._held = []
        for submission in held:
            try:
                self.engine.add([each for each in submission.requests if not each.finished])
            except EngineError as error:  # It was put to sleep meanwhile.
                self.drop(submission)
                send([(submission, error)])
        self.stats = self.engine.stats()

        waiting = self.draining
        self.draining = []
        for done in waiting:
            if cut_short:
                reason = "another call paused or resumed the engine before its requests had ended"
                _settle(done.set_exception, EngineError(reason))
            else:
                _settle(done.set_result, None)

    def _run(self) -> None:
        try:
            while not self.error:
                self._run_calls()
                if self.engine.busy and not self.paused and not self.error:
                    self._step()
                if self.draining and not self.engine.busy:
                    self.paused = True
                    self._stop_draining()
                if self.engine.readiness.dead:
                    self.abandon("the engine failed and could not be rebuilt")
        except BaseException as error:
            logger.exception("The engine's thread failed")
            self.abandon(f"the engine's thread failed: {error!r}")
        finally:
            self.engine.close()

    def _next_call(self, wait: bool) -> _Call | None:
        try:
            return self._calls.get(wait)
        except queue.Empty:
            return None

    def _run_calls(self) -> None:
        self._working_since = None
        call = self._next_call(wait=self.paused or not self.engine.busy)
        self._working_since = time.monotonic()
        if call is None:
            return
        # Only what is already there, so that a flood of arrivals cannot hold up the steps.
        queued = self._calls.qsize()
        self._run_call(call)
        for _ in range(queued):
            call = self._next_call(wait=False)
            if call is None:
                break
            self._run_call(call)
        self._current_call = Future()
        # A call may have ended requests. Most only add one, so the readers are seldom searched.
        some_ended = len(self._readers) > self.engine.scheduler.request_count
        self._deliver([each for each in self._readers if each.finished] if some_ended else [])

    def _run_call(self, call: _Call) -> None:
        self._current_call = call.future
        if not call.future.set_running_or_notify_cancel():
            return
        try:
            _settle(call.future.set_result, call.function())
        except Exception as error:
            _settle(call.future.set_exception, error)

    def _step(self) -> None:
        try:
            changed = self.engine.step()
        except Exception as error:
            logger.exception("A step failed")
            self._fail_readers(error)
        else:
            self._deliver(changed)

    def _fail_readers(self, error: Exception) -> None:
        if self.engine.readiness.dead:
            self.abandon(f"a step failed and the engine could not be rebuilt: {error!r}")
            return
        failed = {reader.submission for reader in self._readers.values()}
        for submission in failed:
            self.drop(submission)
        self.stats = self.engine.stats()
        send((submission, EngineError(f"a step failed: {error!r}")) for submission in failed)

    def _deliver(self, changed: list[Request]) -> None:
        now = time.monotonic()
        changed = [request for request in changed if request in self._readers]
        finished = [request for request in changed if request.finished]
        self.stats = self.engine.stats()

        # A request's first and last outputs never wait for their turn.
        urgent = []
        for request in changed:
            reader = self._readers[request]
            if request.finished or (reader.delivery.streams and not reader.started):
                urgent.append(request)
                self._due.get(reader.submission, {}).pop(request, None)
            elif reader.delivery.streams:
                self._due.setdefault(reader.submission, {})[request] = None
        self._time_tokens(changed, now)

        messages = [self._message(request) for request in urgent + self._take_turns(now)]
        for request in dict.fromkeys(finished):
            self.tally.add(request, self._readers[request].arrival)
        orphans = send(messages, self._pacer.record)
        for request in finished:  # only now, so that a failure above still finds its reader
            self._readers.pop(request, None)
        for submission in orphans:
            self.drop(submission)

    def _time_tokens(self, changed: list[Request], now: float) -> None:
        waits = []
        for request in changed:
            reader = self._readers[request]
            tokens = max([len(sample.output) for sample in request.sequences])
            if reader.started:
                waits.append((reader.since, tokens - reader.tokens))
            elif tokens and not request.beams:
                self.first_token.add(now - reader.since)
            reader.since = now
            reader.started = True
            reader.tokens = tokens
        # Most requests of a step have waited equally long, so they are counted in bulk.
        for (since, new_tokens), count in Counter(waits).items():
            if new_tokens:
                self.between_tokens.add((now - since) / new_tokens, count * new_tokens)

    def _take_turns(self, now: float) -> list[Request]:
        """The streams whose new tokens go out in this step."""
        self._pacer.refill(now)
        chosen: list[Request] = []
        for submission, requests in list(self._due.items()):
            if not requests:
                del self._due[submission]
            elif submission.wants_output and self._pacer.allowance > 0:
                del self._due[submission]
                submission.wants_output = False
                self._pacer.allowance -= len(requests)
                chosen += requests
        return chosen

    def _message(self, request: Request) -> Message:
        reader = self._readers[request]
        value = self.engine.beam_output(request) if request.beams else reader.delivery.output()
        return reader.submission, Output(reader.prompt_index, value, request.finished)


def _settle(settle: Callable[[Any], None], outcome: Any) -> None:
    """`abandon`, the caller and the call itself race to end a future. The first wins."""
    with contextlib.suppress(InvalidStateError):
        settle(outcome)
