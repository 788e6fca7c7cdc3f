"""Work that an asyncio caller does on a thread, and that stops when the caller leaves."""

from __future__ import annotations

import asyncio
import contextvars
import threading
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")
_cancelled: contextvars.ContextVar[threading.Event] = contextvars.ContextVar("cancelled")


async def off_loop(function: Callable[..., T], *arguments: Any, **options: Any) -> T:
    """Like `asyncio.to_thread`, but a cancelled call ends only when its thread is free again.

    Otherwise callers who come and leave could pile up work that no limit counts.
    """
    cancelled = threading.Event()

    def work() -> T:
        _cancelled.set(cancelled)
        stop_if_cancelled()
        return function(*arguments, **options)

    running = asyncio.get_running_loop().run_in_executor(None, contextvars.copy_context().run, work)
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        cancelled.set()
        await asyncio.gather(running, return_exceptions=True)
        raise
    finally:
        del running  # An error's traceback holds this frame, and the future holds the error.


def stop_if_cancelled() -> None:
    """For long work to call between its parts. Outside `off_loop` it does nothing."""
    cancelled = _cancelled.get(None)
    if cancelled and cancelled.is_set():
        raise asyncio.CancelledError
