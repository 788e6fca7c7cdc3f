"""The states in which an engine may not generate, and the errors that name the way out."""

from __future__ import annotations

from collections.abc import Sequence

from jaxserve.errors import EngineAsleepError, EngineDeadError
from jaxserve.runtime.weight_store import WeightStore

TAGS = ("weights", "kv_cache")
DEAD = "the engine has been closed, or has failed; build a new one"


class Readiness:
    """The step loop, sleep and weight updates each write their own field here."""

    def __init__(self, store: WeightStore) -> None:
        self._store = store
        self.dead = False
        self.asleep: set[str] = set()  # of TAGS
        self.failed_updates: dict[str, str] = {}  # the calls that stopped half way, and why

    def check_ready(self) -> None:
        """Raises unless a request could be served."""
        self.check_awake(TAGS)
        self.check_weights_complete()

    def check_alive(self) -> None:
        if self.dead:
            raise EngineDeadError(DEAD)

    def check_awake(self, tags: Sequence[str]) -> None:
        self.check_alive()
        asleep = [tag for tag in tags if tag in self.asleep]
        if asleep:
            raise EngineAsleepError(f"the engine is asleep; call wake_up({asleep}) first")

    def check_weights_complete(self) -> None:
        missing = self._store.missing
        if missing:
            raise EngineAsleepError(
                f"{len(missing)} of the weights are missing, such as {min(missing)}; "
                "give them to load_weights"
            )
        if self.failed_updates:
            call, reason = min(self.failed_updates.items())
            raise EngineAsleepError(f"the weights are half updated ({reason}); call {call} again")
