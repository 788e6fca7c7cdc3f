"""Gives the device's memory up to a trainer, and takes it back."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jax

from jaxserve.core.scheduler import Scheduler
from jaxserve.engine.readiness import TAGS, Readiness
from jaxserve.engine.updates import Updates
from jaxserve.errors import EngineError
from jaxserve.runtime.devices.mesh import KEPT_BY_JAX
from jaxserve.runtime.memory import GIB
from jaxserve.runtime.runner import Runner
from jaxserve.runtime.weight_store import WeightStore


@dataclass
class Sleeper:
    runner: Runner
    scheduler: Scheduler
    store: WeightStore
    readiness: Readiness
    updates: Updates
    between_steps: Callable[[Callable[[], None]], None]  # see `Engine.between_steps`

    def sleep(self, level: int) -> None:
        if isinstance(level, bool) or level not in (1, 2):
            raise ValueError(f"level must be 1 (park the weights) or 2 (drop them), not {level!r}")
        self.readiness.check_alive()
        if self.readiness.asleep != set(TAGS):
            if self.runner.card and self.runner.card.keeps_freed_memory:
                warnings.warn(KEPT_BY_JAX, RuntimeWarning, stacklevel=1)
            if level == 1 and "weights" not in self.readiness.asleep:
                self.store.park()
            self.between_steps(lambda: self._free_device(level))
        elif level == 2:
            self.updates.forget()

    def _free_device(self, level: int) -> None:
        if level == 2:
            self.updates.forget()
        self.readiness.asleep = set(TAGS)
        self.scheduler.reset("abort")
        self.runner.free(keep_weights=False)

    def wake_up(self, tags: Sequence[str] | None) -> None:
        if tags is None:
            tags = TAGS
        if not isinstance(tags, list | tuple | set) or not all(tag in TAGS for tag in tags):
            raise ValueError(f"tags must be a list drawn from {list(TAGS)}, not {tags!r}")
        self.readiness.check_alive()
        waking = self.readiness.asleep.intersection(tags)
        if not waking:
            return
        self._check_room(waking)
        self._allocate(waking)
        self.readiness.asleep -= waking
        # Only now, so that an interrupt cannot leave the engine asleep without the host's copy.
        if "weights" in waking:
            self.store.settle()

    def _check_room(self, waking: set[str]) -> None:
        if not self.runner.card:
            return
        plan = self.runner.planner.plan
        weights = plan.claims["weights"]
        sizes = {"weights": weights, "kv_cache": plan.allocated - weights}
        needed = sum(sizes[tag] for tag in waking)
        free = self.runner.card.available()
        if free < needed:
            raise EngineError(
                f"waking needs {needed / GIB:.1f} GiB of the card, but {free / GIB:.1f} GiB is "
                "free; PyTorch returns its unused memory on torch.cuda.empty_cache()"
            )

    def _allocate(self, waking: set[str]) -> None:
        """Allocates all that is waking or, on failure, none of it."""
        executor = self.runner.executor
        before = set(executor.buffers)
        try:
            # The weights go first, so that they are copied while the driver maps the KV pages.
            if "weights" in waking:
                self.store.restore()
            if "kv_cache" in waking:
                self.runner.allocate()
            jax.block_until_ready(executor.buffers)
        except BaseException:
            executor.free(executor.buffers.keys() - before)
            if self.runner.card:
                self.runner.card.release()
            raise
