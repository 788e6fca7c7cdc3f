"""Errors that are not the caller's input. A bad value is a `ValueError`."""


class EngineError(RuntimeError):
    """The engine cannot do what was asked in its present state."""


class EngineAsleepError(EngineError):
    """The engine is asleep, or some of its weights are missing."""


class EngineDeadError(EngineError):
    """The engine was closed, or failed beyond repair."""
