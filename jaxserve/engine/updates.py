"""Writes new weights or a merged adapter into a running engine, and reads the weights back."""

from __future__ import annotations

import dataclasses
import os
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxserve.core.scheduler import Scheduler
from jaxserve.engine.readiness import Readiness
from jaxserve.errors import EngineAsleepError
from jaxserve.models.weights import lora
from jaxserve.models.weights.checkpoint import Checkpoint, read_tensors
from jaxserve.models.weights.layout import Part
from jaxserve.runtime import tensors
from jaxserve.runtime.runner import Runner
from jaxserve.runtime.weight_store import WeightStore

Weights = Iterable[tuple[str, Any]] | Mapping[str, Any] | str | os.PathLike[str]
Adapter = Mapping[str, Any] | str | os.PathLike[str] | None
Change = lora.LowRank | np.ndarray  # what an adapter adds to a tensor, or puts in its place


@dataclasses.dataclass
class Updates:
    runner: Runner
    scheduler: Scheduler
    store: WeightStore
    readiness: Readiness
    drain: Callable[[], object]  # commits the step in flight
    version: int = 0
    # The base model's values of the tensors that an adapter has changed.
    _unmerged: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)

    def load_weights(self, weights: Weights) -> int:
        self.readiness.check_awake(["weights"])
        pairs = _read_pairs(weights)
        # A list is checked whole before anything changes. An iterator can be read only once.
        if isinstance(pairs, Sequence):
            for pair in pairs:
                self._locate(pair)
        return self._update(pairs, as_base=True)

    def merge_lora(self, adapter: Adapter, config: Any) -> int:
        self.readiness.check_awake(["weights"])
        blueprint = self.runner.blueprint
        given = _read_changes(adapter, config, blueprint.config.tied_embeddings)
        changes = {}
        for name, change in given.items():
            location = blueprint.locate(name, change.shape)
            if location is not None:
                _, part = location
                changes[part.name] = change
        missing = changes.keys() & self.store.missing
        if missing:
            raise EngineAsleepError(f"{min(missing)} is missing; give it to load_weights first")
        version = self._update(self._merged(changes), as_base=False)
        self._unmerged = {name: self._unmerged[name] for name in changes}
        return version

    def read_weights(self) -> dict[str, np.ndarray]:
        """A copy on the host, by Hugging Face's names."""
        self.readiness.check_awake(["weights"])
        self.readiness.check_weights_complete()
        parts = self.runner.blueprint.parts
        return {name: self.store.read(*location) for name, location in parts.items()}

    def forget(self) -> None:
        """Drops whatever the host holds of the weights."""
        self.store.forget()
        self._unmerged.clear()
        self.readiness.failed_updates.clear()

    def _merged(self, changes: dict[str, Change]) -> Iterator[tuple[str, np.ndarray]]:
        """Merges into the base each time: subtracting the last adapter would add up rounding."""
        for name in sorted(changes.keys() | self._unmerged.keys()):
            if name not in self._unmerged:
                self._unmerged[name] = self.store.read(*self.runner.blueprint.parts[name])
            base = self._unmerged[name]
            change = changes.get(name, base)
            yield name, change.added_to(base) if isinstance(change, lora.LowRank) else change

    def _update(self, pairs: Iterable[tuple[str, Any]], as_base: bool) -> int:
        failed_updates = self.readiness.failed_updates
        written: set[str] = set()
        try:
            for pair in pairs:
                location = self._locate(pair)
                if location is None:
                    continue
                name, tensor = pair
                leaf, part = location
                if self.runner.blueprint.is_tied_head(name) and part.name in written:
                    continue
                if not written:
                    self._begin_version()
                written.add(part.name)
                self.store.write(leaf, part, tensor)
                if as_base:
                    self._unmerged.pop(part.name, None)
        except BaseException as error:
            if written:
                call = "load_weights" if as_base else "merge_lora"
                failed_updates[call] = f"{type(error).__name__}: {error}"
                self.scheduler.reset("error", "an update of the weights failed")
            raise
        # A half-loaded base stays an error after an empty iterator, and after an adapter.
        if written and as_base:
            failed_updates.clear()
        elif written:
            failed_updates.pop("merge_lora", None)
        return self.version

    def _locate(self, pair: Any) -> tuple[int, Part] | None:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise ValueError(f"weights must hold (name, tensor) pairs, not {type(pair).__name__}")
        name, tensor = pair
        tensors.check(name, tensor)
        return self.runner.blueprint.locate(name, tensor.shape)

    def _begin_version(self) -> None:
        """Drops all that the old weights computed. Running requests are recomputed and go on."""
        self.drain()
        self.version += 1
        self.scheduler.forget_pages()
        self.runner.launcher.images.cache.clear()
        for request in self.scheduler.requests():
            prompt = request.prompt
            if prompt.scores and prompt.scores.blocks:
                # It keeps the old weights' prompt logprobs. A new salt stops others sharing them.
                prompt.salt = uuid.uuid4().hex
                prompt.keys = []
            elif not any(seq.output for seq in request.sequences):
                request.weight_version = self.version


def _read_pairs(weights: Weights) -> Iterable[tuple[str, Any]]:
    if isinstance(weights, str | os.PathLike):
        path = Path(weights).expanduser()
        if not path.exists():
            raise ValueError(f"weights={str(weights)!r} is not a folder or a safetensors file")
        return read_tensors(path) if path.is_file() else Checkpoint.open(path).tensors()
    if isinstance(weights, Mapping):
        return list(weights.items())
    if not isinstance(weights, Iterable):
        kind = type(weights).__name__
        raise ValueError(f"weights must be (name, tensor) pairs, a dict or a path, not {kind}")
    return weights


def _read_changes(adapter: Adapter, config: Any, tied: bool) -> dict[str, Change]:
    if adapter is None:
        return {}
    if isinstance(adapter, str | os.PathLike):
        if config is not None:
            raise ValueError("config goes with tensors; an adapter's folder has its own")
        adapter, config = lora.read_adapter(Path(adapter).expanduser())
    if not isinstance(adapter, Mapping) or not adapter:
        raise ValueError("adapter must be a folder, a dict of PEFT's tensors, or None")
    if dataclasses.is_dataclass(config):
        config = vars(config)
    if not isinstance(config, Mapping):
        raise ValueError(f"config must be a LoraConfig or a dict with lora_alpha, not {config!r}")
    for name, tensor in adapter.items():
        tensors.check(name, tensor)
    float32 = np.dtype(np.float32)
    on_host = {name: tensors.to_host(tensor, float32) for name, tensor in adapter.items()}
    return lora.changes(on_host, config, tied)
