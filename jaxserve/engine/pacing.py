"""Limits how much of the GIL the readers of streams may take from the engine's thread."""

from __future__ import annotations

# The device runs a step while the host plans the next, so readers can have this share for free.
READERS_SHARE = 0.5
MIN_OUTPUTS_PER_SECOND = 3000  # however slow the readers are
MAX_SAVED_OUTPUTS = 256  # of allowance that earlier steps did not use
_DECAY = 0.9


class Pacer:
    """A token bucket of outputs. Its rate follows the measured time that a reader takes for one.

    While readers need less than their share of the time, every token goes out in its own step.
    """

    def __init__(self, now: float) -> None:
        self.allowance = float(MAX_SAVED_OUTPUTS)
        self._refilled_at = now
        # Decaying sums over the latest batches. Event loops write them, and a race loses a sample.
        self._outputs = 0.0
        self._seconds = 0.0

    def record(self, outputs: int, seconds: float) -> None:
        self._outputs = _DECAY * self._outputs + outputs
        self._seconds = _DECAY * self._seconds + seconds

    def refill(self, now: float) -> None:
        affordable = READERS_SHARE * self._outputs / self._seconds if self._seconds else 0.0
        earned = (now - self._refilled_at) * max(affordable, MIN_OUTPUTS_PER_SECOND)
        self.allowance = min(self.allowance + earned, max(earned, MAX_SAVED_OUTPUTS))
        self._refilled_at = now
