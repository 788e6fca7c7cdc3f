"""Raises KeyboardInterrupt at a chosen point of jaxserve's own code, with no signal or clock."""

import contextlib
import linecache
import sys
from pathlib import Path

import jaxserve

PACKAGE = str(Path(jaxserve.__file__).parent)


class Interrupts:
    """The first comes at the `line`th line that runs, and the second `calls` calls after it."""

    def __init__(self, line=None, calls=None):
        self.lines = 0
        self.raised = 0
        self._line = line
        self._calls_left = calls

    def run(self, action):
        sys.settrace(self._on_line)
        try:
            with contextlib.suppress(KeyboardInterrupt):
                action()
        finally:
            sys.settrace(None)
            sys.setprofile(None)
        return self

    def _on_line(self, frame, event, _):
        file = frame.f_code.co_filename
        if not file.startswith(PACKAGE):
            return None
        # A `with` line runs again just before `__exit__`, where Python delivers no signal.
        if event == "line" and "with " not in linecache.getline(file, frame.f_lineno):
            self.lines += 1
            if self.lines == self._line:
                if self._calls_left is not None:
                    sys.setprofile(self._on_call)
                self._interrupt()
        return self._on_line

    def _on_call(self, frame, event, _):
        # A generator that is being closed would only print the exception.
        is_generator = frame.f_code.co_flags & 0x20
        is_ours = frame.f_code.co_filename.startswith(PACKAGE) and not is_generator
        if is_ours and event in ("call", "c_return"):
            self._calls_left -= 1
            if self._calls_left < 0:
                self._interrupt()

    def _interrupt(self):
        self.raised += 1
        raise KeyboardInterrupt  # Python then removes the hook that raised.


def seeded(action, rng, count):
    """`count` interrupts spread over `action`, which is run once. Most are followed by a second."""
    lines = Interrupts().run(action).lines
    seconds = [None, 0, 1, 2, 3, 5, 8, 13, 30, 60, 100]
    return [
        Interrupts(int(line), seconds[index % len(seconds)])
        for index, line in enumerate(rng.integers(1, lines + 1, count))
    ]
