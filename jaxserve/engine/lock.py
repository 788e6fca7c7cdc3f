"""Lets one thread at a time call an engine."""

from __future__ import annotations

import threading
from contextlib import AbstractContextManager

from jaxserve.runtime.devices.mesh import refuse_forked_child


class EngineLock:
    """A reentrant lock. It raises in a forked child, where the thread that holds it is gone."""

    def __init__(self) -> None:
        self._lock = threading.RLock()

    def held(self) -> AbstractContextManager[object]:
        """The built-in lock itself: Ctrl-C could cut a Python `__exit__` off before its release."""
        refuse_forked_child()
        return self._lock
