"""Writes new weights or a merged adapter into a running engine, and reads the weights back."""

from __future__ import annotations

import dataclasses
import logging
import os
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jaxserve.core.scheduler import Scheduler
from jaxserve.engine.readiness import Readiness
from jaxserve.errors import EngineAsleepError
from jaxserve.files import local_path
from jaxserve.models.spec import ModelConfig
from jaxserve.models.weights import lora
from jaxserve.models.weights.blueprint import Blueprint
from jaxserve.models.weights.checkpoint import Checkpoint, read_tensors
from jaxserve.models.weights.reader import Entry, Reader, untied_error
from jaxserve.runtime.runner import Runner
from jaxserve.runtime.weight_store import WeightStore

log = logging.getLogger("jaxserve")

Weights = Iterable[tuple[str, Any]] | Mapping[str, Any] | str | os.PathLike[str]
PeftAdapter = Mapping[str, Any] | str | os.PathLike[str] | None


@dataclasses.dataclass
class Updates:
    runner: Runner
    scheduler: Scheduler
    store: WeightStore
    readiness: Readiness
    between_steps: Callable[[Callable[[], None]], None]  # see `Engine.between_steps`
    version: int = 0
    keeps_kv: bool = False  # whether running requests go on from what the old weights computed
    # The base model's values of the tensors that an adapter has changed.
    _unmerged: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    _adapter_is_partial: bool = False
    # A tied table has two ends, the embedding and the head, which may come in separate calls.
    # None unless one has come, and is still to be compared with the other.
    _unpaired_is_head: bool | None = None

    def load_weights(self, weights: Weights) -> int:
        self.readiness.check_awake(["weights"])
        reader, entries = self._open(weights)
        self._write("load_weights", self._as_base(reader, entries))
        return self.version

    def merge_lora(self, adapter: PeftAdapter, config: Any) -> int:
        self.readiness.check_awake(["weights"])
        changes = _read_changes(adapter, config, self.runner.blueprint)
        _check_mergeable(changes, self.runner.blueprint)
        missing = (changes.keys() & self.store.missing) - self._unmerged.keys()
        if missing:
            raise EngineAsleepError(f"{min(missing)} is missing; give it to load_weights first")
        self._write("merge_lora", self._merged(changes))
        return self.version

    def read_weights(self, as_stored: bool = False) -> dict[str, Any]:
        """A copy on the host, by Hugging Face's names. `as_stored` leaves FP8 as it is."""
        self.readiness.check_awake(["weights"])
        self.readiness.check_weights_complete()
        self.mark_in_use()
        parts = self.runner.blueprint.parts
        read = self.store.read_stored if as_stored else self.store.read
        return {name: read(*location) for name, location in parts.items()}

    def mark_in_use(self) -> None:
        """The caller takes the weights as complete, so any further tensor starts a new update."""
        self._unpaired_is_head = None

    def forget(self) -> None:
        """Drops whatever the host holds of the weights."""
        self.store.forget()
        self._unmerged.clear()
        self._unpaired_is_head = None
        self.readiness.failed_updates.clear()

    def _open(self, weights: Weights) -> tuple[Reader, Iterable[Entry]]:
        """Files and lists are checked whole before anything changes. An iterator cannot be."""
        blueprint = self.runner.blueprint
        if isinstance(weights, Mapping):
            weights = list(weights.items())
        if isinstance(weights, str | os.PathLike):
            pairs = _checked_files(weights, blueprint)
            self._unpaired_is_head = None
            reader = Reader(blueprint, holds=self.store.holds)
            return reader, reader.read(pairs)
        if isinstance(weights, Sequence):
            reader = Reader(blueprint, allow_repeats=True)
            return reader, list(reader.read(weights))
        if isinstance(weights, Iterable):
            reader = Reader(blueprint, allow_repeats=True, holds=self.store.holds)
            return reader, reader.read(weights)
        kind = type(weights).__name__
        raise ValueError(f"weights must be (name, tensor) pairs, a dict or a path, not {kind}")

    def _as_base(self, reader: Reader, entries: Iterable[Entry]) -> Iterator[Entry]:
        """The entries. If they overwrite part of a merged adapter, the rest is unmerged too."""
        blueprint = self.runner.blueprint
        ends_differ = False
        for entry in entries:
            name = entry.part.name
            if blueprint.is_tied(name):
                ends_differ = not self._pair_ends(entry, reader)
            if name in self._unmerged:
                self._adapter_is_partial = True
            yield entry
            self._unmerged.pop(name, None)
        if reader.saw_both_ends:
            self._unpaired_is_head = None
        elif ends_differ:
            raise untied_error(blueprint)
        if self._adapter_is_partial:
            if self._unmerged:
                log.warning("New base weights take the whole adapter off; call merge_lora again.")
            yield from self._merged({})

    def _pair_ends(self, entry: Entry, reader: Reader) -> bool:
        """False if an earlier call of this update gave the tied table's other end other values."""
        is_other_end = self._unpaired_is_head == (not entry.is_tied_head)
        if not is_other_end or reader.saw_both_ends or entry.part.name in self.store.missing:
            self._unpaired_is_head = entry.is_tied_head
            return True
        self._unpaired_is_head = None
        return self.store.holds(entry.leaf, entry.tensor)

    def _merged(self, changes: Mapping[str, lora.Change]) -> Iterator[Entry]:
        """Merges into the base each time: subtracting the last adapter would add up rounding."""
        self._adapter_is_partial = True
        for name in sorted(changes.keys() | self._unmerged.keys()):
            leaf, part = self.runner.blueprint.parts[name]
            if name not in self._unmerged:
                self._unmerged[name] = self.store.read(leaf, part)
            merged = changes.get(name, lora.Change()).applied_to(self._unmerged[name])
            yield Entry(leaf, part, merged, is_tied_head=False)
        self._unmerged = {name: self._unmerged[name] for name in changes}
        self._adapter_is_partial = False

    def _write(self, call: str, entries: Iterable[Entry]) -> None:
        failed_updates = self.readiness.failed_updates
        has_begun = False
        try:
            for entry in entries:
                if not has_begun:
                    self.between_steps(self._begin_version)
                    has_begun = True
                self.store.write(entry.leaf, entry.part, entry.tensor)
        except BaseException as error:
            if has_begun:
                failed_updates[call] = "interrupted"  # before any call, which Ctrl-C could cut off
                failed_updates[call] = f"{type(error).__name__}: {error}"
                self.between_steps(self._fail_requests)
            raise
        # A half-loaded base stays an error after an empty iterator, and after an adapter.
        if has_begun and call == "load_weights":
            failed_updates.clear()
        elif call == "merge_lora":
            failed_updates.pop(call, None)

    def _fail_requests(self) -> None:
        self.scheduler.reset("error", "an update of the weights failed")

    def _begin_version(self) -> None:
        """No later request gets what the old weights computed. Running requests go on."""
        self.version += 1
        if self.keeps_kv:
            self.scheduler.outdate_pages()
        else:
            self.scheduler.forget_pages()
        self.runner.launcher.images.cache.clear()
        for request in self.scheduler.requests():
            for seq in request.sequences:
                seq.versions[len(seq.output)] = self.version
            prompt = request.prompt
            if prompt.scores and prompt.scores.blocks:
                # It keeps the old weights' prompt logprobs. A new salt stops others sharing them.
                prompt.salt = uuid.uuid4().hex
                prompt.keys = []
            elif not any(seq.output for seq in request.sequences):
                request.weight_version = self.version


def _checked_files(
    weights: str | os.PathLike[str], blueprint: Blueprint
) -> Iterator[tuple[str, Any]]:
    """The tensors of a file or a folder, after a first pass over their headers has passed."""
    path = local_path("weights", weights)
    if not path.exists():
        raise ValueError(f"weights={str(weights)!r} is not a folder or a safetensors file")
    reader = Reader(blueprint)
    if path.is_file():
        _exhaust(reader.read(read_tensors(path, needs_values=blueprint.is_tied)))
        return read_tensors(path)
    checkpoint = Checkpoint.open(path)
    _exhaust(reader.read(checkpoint.tensors(needs_values=blueprint.is_tied)))
    missing = reader.missing()
    if missing and checkpoint.config.tied_embeddings and not blueprint.config.tied_embeddings:
        raise ValueError(
            f"{path} lacks {missing}: its config.json has tie_word_embeddings, and the engine's "
            "has not; build a new engine from it"
        )
    if missing:
        log.warning("%s lacks %s, which the engine keeps as they are.", path, missing)
    if _arithmetic(checkpoint.config) != _arithmetic(blueprint.config):
        log.warning("%s has another config.json than the engine, which keeps its own.", path)
    return checkpoint.tensors()


def _exhaust(entries: Iterable[Entry]) -> None:
    for _ in entries:
        pass


def _arithmetic(config: ModelConfig) -> tuple[object, ...]:
    """The settings that change the logits without changing a tensor's shape."""
    return config.layers, config.rope.frequencies, config.rope.scale, config.vision


def _check_mergeable(changes: Mapping[str, lora.Change], blueprint: Blueprint) -> None:
    """A change smaller than half of FP8's step would round back to the base, and most are."""
    for name in sorted(changes):
        leaf, _ = blueprint.parts[name]
        if blueprint.is_quantized(leaf):
            raise ValueError(
                f"merge_lora cannot change {name}, which quantization has rounded to FP8; use "
                "enable_lora, or merge the adapter in the trainer and call load_weights"
            )


def _read_changes(
    adapter: PeftAdapter, config: Any, blueprint: Blueprint
) -> dict[str, lora.Change]:
    if adapter is None:
        return {}
    if isinstance(adapter, str | os.PathLike):
        if config is not None:
            raise ValueError("config goes with tensors; an adapter's folder has its own")
        return lora.read_adapter(local_path("adapter", adapter), blueprint)
    if not isinstance(adapter, Mapping) or not adapter:
        raise ValueError("adapter must be a folder, a dict of PEFT's tensors, or None")
    if dataclasses.is_dataclass(config):
        config = vars(config)
    if not isinstance(config, Mapping):
        raise ValueError(f"config must be a LoraConfig or a dict with lora_alpha, not {config!r}")
    return lora.changes(adapter, config, blueprint)
