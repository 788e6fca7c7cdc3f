"""Sleep and new weights: the states in which an engine may not generate, and the ways out."""

from __future__ import annotations

import dataclasses
import os
import uuid
import warnings
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxserve.errors import EngineAsleepError, EngineDeadError, EngineError
from jaxserve.models.weights import lora, orbax_format
from jaxserve.models.weights.checkpoint import Checkpoint, read_tensors
from jaxserve.models.weights.layout import Part
from jaxserve.runtime import tensors
from jaxserve.runtime.devices.mesh import KEPT_BY_JAX
from jaxserve.runtime.memory import GIB
from jaxserve.runtime.weight_store import Residence

if TYPE_CHECKING:
    from jaxserve.engine.engine import Engine

TAGS = ("weights", "kv_cache")
Weights = Iterable[tuple[str, Any]] | Mapping[str, Any] | str | os.PathLike[str]
Adapter = Mapping[str, Any] | str | os.PathLike[str] | None


class Lifecycle:
    """Like the engine that it belongs to, it is called by one thread at a time."""

    def __init__(self, engine: Engine) -> None:
        # Weakly, so that dropping an engine frees the device without waiting for the collector.
        self.engine: Engine = weakref.proxy(engine)
        self.runner = engine.runner
        self.residence = Residence(self.runner.blueprint, self.runner.programs)
        self.asleep: set[str] = set()  # of TAGS
        self.version = 0
        self._torn: dict[str, str] = {}  # the calls that stopped half way, and why
        self._unmerged: dict[str, np.ndarray] = {}  # what an adapter has changed, as it was

    def check_ready(self) -> None:
        """Raises unless a request could be served."""
        self._check_awake(TAGS)
        self._check_whole()

    def _check_awake(self, tags: Sequence[str]) -> None:
        if self.engine.dead:
            raise EngineDeadError("the engine has been closed, or has failed; build a new one")
        if asleep := [tag for tag in tags if tag in self.asleep]:
            raise EngineAsleepError(f"the engine is asleep; call wake_up({asleep}) first")

    def _check_whole(self) -> None:
        if missing := sorted(self.residence.missing):
            raise EngineAsleepError(
                f"{len(missing)} of the weights are missing, such as {missing[0]}; "
                "give them to load_weights"
            )
        if self._torn:
            call, reason = min(self._torn.items())
            raise EngineAsleepError(f"the weights are half updated ({reason}); call {call} again")

    # Sleep

    def sleep(self, level: int) -> None:
        if isinstance(level, bool) or level not in (1, 2):
            raise ValueError(f"level must be 1 (park the weights) or 2 (drop them), not {level!r}")
        self._check_awake(())
        if self.asleep == set(TAGS):
            return
        if self.runner.card and self.runner.card.is_hoarded:
            warnings.warn(KEPT_BY_JAX, RuntimeWarning, stacklevel=1)
        self.engine.drain()
        if level == 2:
            self.forget()
        elif "weights" not in self.asleep:
            self.residence.park()
        self.engine.scheduler.reset("abort")
        self.asleep = set(TAGS)
        self.runner.free(keep_weights=False)

    def forget(self) -> None:
        """Drops whatever the host holds of the weights."""
        self.residence.forget()
        self._unmerged.clear()
        self._torn.clear()

    def wake_up(self, tags: Sequence[str] | None) -> None:
        tags = TAGS if tags is None else tags
        if not isinstance(tags, list | tuple | set) or not all(tag in TAGS for tag in tags):
            raise ValueError(f"tags must be a list drawn from {list(TAGS)}, not {tags!r}")
        self._check_awake(())
        if not (waking := self.asleep.intersection(tags)):
            return
        self._check_room(waking)
        programs = self.runner.programs
        before = set(programs.buffers)
        try:
            # The weights cross the bus while the driver maps the pages.
            if "weights" in waking:
                self.residence.restore()
            if "kv_cache" in waking:
                self.runner.allocate()
            jax.block_until_ready(programs.buffers)
        except BaseException:
            programs.free(programs.buffers.keys() - before)
            if self.runner.card:
                self.runner.card.release()
            raise
        if "weights" in waking:
            self.residence.settle()
        self.asleep -= waking

    def _check_room(self, waking: set[str]) -> None:
        plan = self.runner.planner.plan
        weights = plan.claims["weights"]
        sizes = {"weights": weights, "kv_cache": plan.allocated - weights}
        needed = sum(sizes[tag] for tag in waking)
        if self.runner.card and (free := self.runner.card.available()) < needed:
            raise EngineError(
                f"waking needs {needed / GIB:.1f} GiB of the card, but {free / GIB:.1f} GiB is "
                "free; PyTorch returns its unused memory on torch.cuda.empty_cache()"
            )

    # New weights

    def load_weights(self, weights: Weights) -> int:
        self._check_awake(["weights"])
        if isinstance(weights, str | os.PathLike):
            if not (path := Path(weights).expanduser()).exists():
                raise ValueError(f"weights={str(weights)!r} is not a folder or a safetensors file")
            weights = read_tensors(path) if path.is_file() else Checkpoint.open(path).tensors()
        elif isinstance(weights, Mapping):
            weights = list(weights.items())
        elif not isinstance(weights, Iterable):
            kind = type(weights).__name__
            raise ValueError(f"weights must be (name, tensor) pairs, a dict or a path, not {kind}")
        # A list is checked whole before anything changes. An iterator can be read only once.
        for pair in weights if isinstance(weights, Sequence) else ():
            self._locate(pair)
        return self._update(weights, as_base=True)

    def merge_lora(self, adapter: Adapter, config: Any) -> int:
        self._check_awake(["weights"])
        blueprint, changes = self.runner.blueprint, {}
        for name, change in _read_changes(
            adapter, config, blueprint.config.tied_embeddings
        ).items():
            if place := blueprint.locate(name, change.shape):
                changes[place[1].name] = change
        if missing := changes.keys() & self.residence.missing:
            raise EngineAsleepError(f"{min(missing)} is missing; give it to load_weights first")

        def merged() -> Iterator[tuple[str, np.ndarray]]:
            # Always from the base, never by taking the last adapter off: rounding would add up.
            for name in sorted(changes.keys() | self._unmerged.keys()):
                if name not in self._unmerged:
                    self._unmerged[name] = self.residence.read(*blueprint.parts[name])
                base = self._unmerged[name]
                change = changes.get(name, base)
                yield name, change.added_to(base) if isinstance(change, lora.LowRank) else change

        version = self._update(merged(), as_base=False)
        self._unmerged = {name: self._unmerged[name] for name in changes}
        return version

    def _update(self, pairs: Iterable[tuple[str, Any]], as_base: bool) -> int:
        blueprint = self.runner.blueprint
        written: set[str] = set()
        try:
            for pair in pairs:
                if (place := self._locate(pair)) is None:
                    continue
                (name, tensor), (leaf, part) = pair, place
                if blueprint.is_tied_head(name) and part.name in written:
                    continue
                if not written:
                    self._begin_version()
                written.add(part.name)
                self.residence.write(leaf, part, tensor)
                if as_base:
                    self._unmerged.pop(part.name, None)
        except BaseException as error:
            if written:
                call = "load_weights" if as_base else "merge_lora"
                self._torn[call] = f"{type(error).__name__}: {error}"
                self.engine.scheduler.reset("error", "an update of the weights failed")
            raise
        # Neither an iterator that is used up nor an adapter mends a half-loaded base.
        if written and as_base:
            self._torn.clear()
        elif written:
            self._torn.pop("merge_lora", None)
        return self.version

    def _locate(self, pair: Any) -> tuple[int, Part] | None:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise ValueError(f"weights must hold (name, tensor) pairs, not {type(pair).__name__}")
        name, tensor = pair
        tensors.check(name, tensor)
        return self.runner.blueprint.locate(name, tensor.shape)

    def _begin_version(self) -> None:
        """Voids all that came of the old weights. Running requests go on, recomputed."""
        self.engine.drain()
        self.version += 1
        self.engine.scheduler.forget_pages()
        self.engine.reset_prefix_cache()
        for request in self.engine.scheduler.requests():
            prompt = request.prompt
            if prompt.scores and prompt.scores.blocks:
                # It keeps the prompt logprobs that it has, which others must not borrow.
                prompt.salt, prompt.keys = uuid.uuid4().hex, []
            elif not any(seq.output for seq in request.sequences):
                request.weight_version = self.version

    # Weights out

    def read_weights(self) -> dict[str, np.ndarray]:
        """A copy on the host, by Hugging Face's names."""
        self._check_awake(["weights"])
        self._check_whole()
        parts = self.runner.blueprint.parts
        return {name: self.residence.read(*place) for name, place in parts.items()}

    def save_checkpoint(self, path: str | os.PathLike[str]) -> None:
        folder = Path(path).expanduser()
        files = self.engine.checkpoint.settings(self.engine.config.tokenizer)
        orbax_format.check_target(folder, files["config.json"])
        orbax_format.save(folder, files, self.read_weights())


def _read_changes(
    adapter: Adapter, config: Any, tied: bool
) -> dict[str, lora.LowRank | np.ndarray]:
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
    on_host = {name: tensors.to_host(x, float32) for name, x in adapter.items()}
    return lora.changes(on_host, config, tied)
