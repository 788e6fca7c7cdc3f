"""The step loop. One thread at a time may call an engine; only `prepare` is free of that."""

from __future__ import annotations

import logging
import os
import time
import weakref
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from jaxserve.config import EngineConfig
from jaxserve.core.commit import commit
from jaxserve.core.pages import PagePool
from jaxserve.core.request import Request
from jaxserve.core.sampling import mask_scratch, prepare_sampling
from jaxserve.core.scheduler import Scheduler
from jaxserve.core.step import Step
from jaxserve.engine.delivery import Delivery, beam_output
from jaxserve.engine.intake import Intake, Params
from jaxserve.engine.readiness import Readiness
from jaxserve.engine.sleep import Sleeper
from jaxserve.engine.updates import Adapter, Updates, Weights
from jaxserve.models.weights import orbax_format
from jaxserve.models.weights.checkpoint import Checkpoint
from jaxserve.outputs import BeamSearchOutput, RequestOutput, Stats
from jaxserve.runtime.launcher import Launch
from jaxserve.runtime.memory import MemoryPlan
from jaxserve.runtime.runner import Runner
from jaxserve.runtime.weight_store import WeightStore
from jaxserve.sampling_params import RequestOutputKind, SamplingParams
from jaxserve.text.codec import Codec

log = logging.getLogger("jaxserve")


class Engine:
    def __init__(self, config: EngineConfig) -> None:
        started = time.perf_counter()
        self.config = config
        self.checkpoint = Checkpoint.open(config.model, config.revision)
        if config.load_format == "orbax" and not orbax_format.is_orbax(self.checkpoint.folder):
            raise ValueError(f"load_format='orbax' needs `jaxserve convert {config.model}` first")
        self.runner = Runner(config, self.checkpoint)
        with ThreadPoolExecutor(1) as pool:
            loading = pool.submit(self._load_codec)
            self.runner.start()
            self.codec = loading.result()

        geometry = self.runner.geometry
        self.max_model_len = geometry.max_model_len
        self.intake = Intake(geometry, self.codec, config)
        self.scheduler = Scheduler(
            PagePool(geometry.pages, geometry.page_size),
            geometry.max_sequences,
            geometry.token_buckets,
            config.enable_prefix_caching,
        )
        self._mask_scratch = mask_scratch(geometry.max_sequences, geometry.model.vocab_size)
        self.in_flight: tuple[Step, Launch] | None = None

        # Held weakly, so that dropping an engine frees the device without a garbage collection.
        engine = weakref.proxy(self)

        def drain() -> None:
            engine.drain()

        self.store = WeightStore(self.runner.blueprint, self.runner.executor)
        self.readiness = Readiness(self.store)
        self.updates = Updates(self.runner, self.scheduler, self.store, self.readiness, drain)
        self.sleeper = Sleeper(
            self.runner, self.scheduler, self.store, self.readiness, self.updates, drain
        )
        self._log_ready(time.perf_counter() - started)

    def _load_codec(self) -> Codec | None:
        if self.config.skip_tokenizer_init:
            return None
        source: str | Path = self.checkpoint.folder
        if self.config.tokenizer and self.config.tokenizer != self.config.model:
            source = self.config.tokenizer
        # On a GPU, lowering the programs holds the GIL meanwhile.
        return Codec.load(source, in_subprocess=self.runner.geometry.on_gpu)

    def _log_ready(self, seconds: float) -> None:
        geometry = self.runner.geometry
        log.info(
            "%s is ready on %s%s after %.1f s: %s, %s attention, %d tokens of KV pages",
            self.config.model,
            f"the GPU ({geometry.device.device_kind})" if geometry.on_gpu else "the CPU",
            f" x {geometry.mesh.size}" if geometry.mesh.size > 1 else "",
            seconds,
            geometry.dtype,
            geometry.kernel,
            geometry.pages * geometry.page_size,
        )

    # Requests in

    def default_params(self) -> SamplingParams:
        """The checkpoint's own sampling settings, for callers who give none at all."""
        return SamplingParams(**self.checkpoint.sampling_defaults)

    def prepare(
        self,
        prompts: Sequence[Any],
        params: Sequence[Params],
        output_kind: RequestOutputKind | None = RequestOutputKind.FINAL_ONLY,
    ) -> list[Request]:
        """Checks requests, and queues nothing. `output_kind=None` keeps that of the params."""
        return self.intake.requests(prompts, params, output_kind)

    def add(self, requests: Iterable[Request]) -> None:
        self.readiness.check_ready()
        for request in requests:
            request.weight_version = self.updates.version
            self.scheduler.add(request)

    def abort(self, request: Request) -> None:
        self.scheduler.end(request, "abort")

    # Steps

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting or self.in_flight)

    def step(self) -> list[Request]:
        """Launches the next step, commits the one that was running, and returns what changed.

        The device always has work queued while the host plans, commits and builds masks.
        """
        try:
            step = self.scheduler.plan()
            if step.is_empty:
                if self.busy and not (self.in_flight or step.preempted):
                    raise RuntimeError("there are requests, but none can advance")
                return self.drain()

            launcher = self.runner.launcher
            launch = launcher.forward(step.to_plan())
            changed = self.drain()
            launcher.sample(launch, prepare_sampling(step, self._mask_scratch))
            self.in_flight = step, launch
            if not self.config.async_scheduling:
                changed += self.drain()
            return changed
        except BaseException as error:
            self._recover(error)
            raise

    def drain(self) -> list[Request]:
        """Waits for the step in flight, if there is one, and commits it."""
        if self.in_flight is None:
            return []
        step, launch = self.in_flight
        self.in_flight = None
        return commit(self.scheduler, step, launch.wait())

    def _recover(self, error: BaseException) -> None:
        """Fails every request and allocates anew: a failed step may have lost donated buffers."""
        self.in_flight = None
        self.scheduler.reset("error", f"a step failed: {type(error).__name__}: {error}")
        self.readiness.dead = True
        try:
            self.runner.free(keep_weights=True)
            self.runner.allocate()
            self.readiness.dead = False
        except Exception:
            log.exception("The engine could not be rebuilt.")

    # Results out

    def delivery(self, request: Request, request_id: str) -> Delivery:
        """What builds the outputs of a request, as its `output_kind` asks."""
        return Delivery(request, request_id, self.codec, self.config.logprobs_mode)

    def output(self, request: Request) -> RequestOutput:
        """The one output of a request that nobody streams."""
        return self.delivery(request, request.id).output()

    def beam_output(self, request: Request) -> BeamSearchOutput:
        return beam_output(request, self.codec)

    @property
    def memory_plan(self) -> MemoryPlan:
        return self.runner.planner.plan

    def stats(self, requests: int | None = None) -> Stats:
        """Counting requests walks every sequence, so a caller who knows their number gives it."""
        scheduler = self.scheduler
        pool = scheduler.pool
        return Stats(
            requests=len(scheduler.requests()) if requests is None else requests,
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            pages_in_use=pool.total - pool.available,
            pages_total=pool.total,
            compilations=self.runner.executor.compilations,
            **vars(scheduler.counts),
        )

    # Memory and weights

    def reset_prefix_cache(self) -> None:
        self.scheduler.pool.clear_cache()
        self.runner.launcher.images.cache.clear()

    def sleep(self, level: int) -> None:
        self.sleeper.sleep(level)

    def wake_up(self, tags: Sequence[str] | None) -> None:
        self.sleeper.wake_up(tags)

    def load_weights(self, weights: Weights) -> int:
        return self.updates.load_weights(weights)

    def merge_lora(self, adapter: Adapter, config: Any) -> int:
        return self.updates.merge_lora(adapter, config)

    def read_weights(self) -> dict[str, np.ndarray]:
        return self.updates.read_weights()

    def save_checkpoint(self, path: str | os.PathLike[str]) -> None:
        folder = Path(path).expanduser()
        files = self.checkpoint.settings(self.config.tokenizer)
        orbax_format.check_target(folder, files["config.json"])
        orbax_format.save(folder, files, self.read_weights())

    def close(self) -> None:
        self.readiness.dead = True
        self.in_flight = None
        self.scheduler.reset("abort")
        self.updates.forget()
        self.runner.free(keep_weights=False)
