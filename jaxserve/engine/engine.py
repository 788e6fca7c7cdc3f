"""The step loop. One thread at a time may call an engine, but for `prepare` and `read_stats`."""

from __future__ import annotations

import logging
import os
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from jaxserve.config import EngineConfig
from jaxserve.core.commit import commit
from jaxserve.core.drafts import Drafter
from jaxserve.core.pages import PagePool
from jaxserve.core.recurrence import Recurrence
from jaxserve.core.request import Batch, Request
from jaxserve.core.sampling import mask_scratch, prepare_sampling
from jaxserve.core.scheduler import Scheduler
from jaxserve.core.states import StatePool
from jaxserve.core.step import Step
from jaxserve.core.windows import WindowedPagePool
from jaxserve.engine.delivery import Delivery, beam_output
from jaxserve.engine.intake import Intake
from jaxserve.engine.loras import LoRARequests, LoRAStore
from jaxserve.engine.readiness import Readiness
from jaxserve.engine.rules import Params
from jaxserve.engine.sleep import Sleeper
from jaxserve.engine.updates import PeftAdapter, Updates, Weights
from jaxserve.files import local_path
from jaxserve.models.weights import hub, orbax_format
from jaxserve.models.weights.checkpoint import Checkpoint
from jaxserve.models.weights.summary import describe_quantization
from jaxserve.outputs import BeamSearchOutput, RequestOutput
from jaxserve.runtime.geometry import Geometry
from jaxserve.runtime.launcher import Launch
from jaxserve.runtime.memory import MemoryPlan
from jaxserve.runtime.runner import Runner, adapter_layout
from jaxserve.runtime.weight_store import WeightStore
from jaxserve.sampling_params import RequestOutputKind, SamplingParams
from jaxserve.stats import Stats
from jaxserve.text.codec import Codec

log = logging.getLogger("jaxserve")
T = TypeVar("T")


class Engine:
    def __init__(self, config: EngineConfig) -> None:
        started = time.perf_counter()
        self.config = config
        self.checkpoint = Checkpoint.of(config)
        if config.load_format == "orbax" and not orbax_format.is_orbax(self.checkpoint.folder):
            raise ValueError(f"load_format='orbax' needs `jaxserve convert {config.model}` first")
        self.runner = Runner(config, self.checkpoint)
        with ThreadPoolExecutor(1) as pool:
            loading = pool.submit(self._load_codec)
            self.runner.start()
            self.codec = loading.result()

        geometry = self.runner.geometry
        self.max_model_len = geometry.max_model_len
        layout = adapter_layout(self.runner.blueprint, geometry) if config.enable_lora else None
        access = hub.Access(config.download_dir, config.hf_token)
        self.loras = LoRAStore(layout, config.max_cpu_loras or config.max_loras, access)
        self.intake = Intake(geometry, self.codec, config, self.loras)
        self.scheduler = _scheduler(geometry, config.enable_prefix_caching)
        self._mask_scratch = mask_scratch(geometry.max_sequences, geometry.model.vocab_size)
        self.in_flight: tuple[Step, Launch] | None = None
        # What `recover` has yet to do. Python delivers a signal only at a call or a loop, so a
        # handler that begins by setting one of these cannot lose it to a second Ctrl-C.
        self.abandoned: Sequence[Request] = ()  # requests whose caller has stopped waiting
        self._failure: BaseException | None = None  # what cut a change of state short

        # Held weakly, so that dropping an engine frees the device without a garbage collection.
        engine = weakref.proxy(self)

        def between_steps(change: Callable[[], None]) -> None:
            engine.between_steps(change)

        self.store = WeightStore(self.runner.blueprint, self.runner.executor)
        self.readiness = Readiness(self.store)
        self.updates = Updates(
            self.runner, self.scheduler, self.store, self.readiness, between_steps
        )
        self.sleeper = Sleeper(
            self.runner, self.scheduler, self.store, self.readiness, self.updates, between_steps
        )
        self._log_ready(time.perf_counter() - started)

    def _load_codec(self) -> Codec | None:
        if self.config.skip_tokenizer_init:
            return None
        config = self.config
        name, folder = self.checkpoint.find_tokenizer(config.tokenizer, config.tokenizer_revision)
        # On a GPU, lowering the programs holds the GIL, which would stall this thread.
        in_subprocess = self.runner.geometry.on_gpu
        if name:
            return Codec.from_snapshot(name, folder, in_subprocess)
        return Codec.load(folder, in_subprocess=in_subprocess)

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
        if geometry.model.quantization:
            log.info("%s", describe_quantization(self.runner.blueprint, geometry.backend))

    # Requests in

    def default_params(self) -> SamplingParams:
        """The checkpoint's own sampling settings, for callers who give none at all."""
        return SamplingParams(**self.checkpoint.sampling_defaults)

    def prepare(
        self,
        prompts: Sequence[Any],
        params: Sequence[Params],
        output_kind: RequestOutputKind | None = RequestOutputKind.FINAL_ONLY,
        lora_request: LoRARequests = None,
    ) -> list[Request]:
        """Checks requests, and queues nothing. `output_kind=None` keeps that of the params."""
        return self.intake.requests(prompts, params, output_kind, lora_request)

    def add(self, requests: Iterable[Request]) -> None:
        self.recover()
        self.readiness.check_ready()
        self.updates.mark_in_use()
        self.guarded(self._queue, requests)

    def _queue(self, requests: Iterable[Request]) -> None:
        batch = Batch()
        for request in requests:
            request.batch = batch
            request.weight_version = self.updates.version
            for seq in request.sequences:
                seq.versions[0] = self.updates.version
            self.scheduler.add(request)

    def abort(self, request: Request) -> None:
        self.guarded(self.scheduler.end, request, "abort")

    # Steps

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting or self.in_flight)

    def step(self) -> list[Request]:
        """Launches the next step, commits the one that was running, and returns what changed.

        The device always has work queued while the host plans, commits and builds masks.
        """
        return self.guarded(self._step)

    def _step(self) -> list[Request]:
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

    def drain(self) -> list[Request]:
        """Waits for the step in flight, if there is one, and commits it."""
        if self.in_flight is None:
            return []
        step, launch = self.in_flight
        self.in_flight = None
        return commit(self.scheduler, step, launch.wait())

    def between_steps(self, change: Callable[[], None]) -> None:
        """Commits the step in flight, and then makes a change that no step may overlap."""
        self.guarded(self.drain)
        self.guarded(change)

    # Failures and interrupts

    def guarded(self, change: Callable[..., T], *arguments: object) -> T:
        """Runs a change of state. If it raises, every request fails and the engine is rebuilt."""
        self.recover()
        try:
            return change(*arguments)
        except BaseException as error:
            self._failure = error
            self.recover()
            raise

    @property
    def must_recover(self) -> bool:
        return self._failure is not None or bool(self.abandoned)

    def recover(self) -> None:
        """Cleans up after a failure or an interrupt. If this is cut short, the next call does."""
        if self._failure is None and self.abandoned:
            try:
                for request in self.abandoned:
                    self.scheduler.end(request, "abort")
            except BaseException as error:
                self._failure = error
                raise
        if self._failure is not None:
            self.in_flight = None
            reason = f"a step failed: {type(self._failure).__name__}: {self._failure}"
            self.scheduler.reset("error", reason)
            if not self.readiness.dead:
                self._rebuild()
        self.abandoned = ()
        self._failure = None

    def _rebuild(self) -> None:
        """Allocates anew whatever is awake: a failed step may have lost donated buffers."""
        asleep = self.readiness.asleep
        try:
            self.runner.free(keep_weights="weights" not in asleep)
            if "kv_cache" not in asleep:
                self.runner.allocate()
        except Exception:
            self.readiness.dead = True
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

    def stats(self) -> Stats:
        self.recover()
        return self.read_stats()

    def read_stats(self) -> Stats:
        """Only reads counts and lengths, so any thread may call it."""
        scheduler = self.scheduler
        pool = scheduler.pool
        return Stats(
            requests=scheduler.request_count,
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            pages_in_use=pool.total - pool.available,
            pages_total=pool.total,
            compilations=self.runner.executor.compilations,
            **vars(scheduler.counts),
        )

    # Memory and weights

    def reset_prefix_cache(self, reset_running_requests: bool = False) -> None:
        if reset_running_requests:
            self.between_steps(self.scheduler.forget_pages)
        self.guarded(self.scheduler.clear_cache)
        self.reset_encoder_cache()

    def reset_encoder_cache(self) -> None:
        self.guarded(lambda: self.runner.launcher.images.cache.clear())

    def sleep(self, level: int) -> None:
        self.recover()
        self.sleeper.sleep(level)

    def wake_up(self, tags: Sequence[str] | None) -> bool:
        self.recover()
        self.sleeper.wake_up(tags)
        return not self.readiness.asleep

    def load_weights(self, weights: Weights) -> int:
        return self.updates.load_weights(weights)

    def merge_lora(self, adapter: PeftAdapter, config: Any) -> int:
        return self.updates.merge_lora(adapter, config)

    def read_weights(self, as_stored: bool = False) -> dict[str, Any]:
        return self.updates.read_weights(as_stored)

    def settings_files(self) -> dict[str, bytes]:
        return self.checkpoint.settings(self.config.tokenizer, self.config.tokenizer_revision)

    def save_checkpoint(self, path: str | os.PathLike[str]) -> None:
        folder = local_path("path", path)
        files = self.settings_files()
        orbax_format.check_target(folder, files["config.json"])
        orbax_format.save(folder, files, self.read_weights(as_stored=True))

    def close(self) -> None:
        self.readiness.dead = True
        self.in_flight = None
        self.scheduler.reset("abort")
        self.updates.forget()
        self.loras.clear()
        self.runner.free(keep_weights=False)


def _scheduler(geometry: Geometry, prefix_caching: bool) -> Scheduler:
    drafter = None
    if geometry.speculation:
        drafter = Drafter(geometry.speculation.drafts, geometry.max_rows, geometry.step_cost)
    recurrence = None
    if geometry.model.is_recurrent:
        states = StatePool(geometry.max_sequences, geometry.snapshots)
        recurrence = Recurrence(states, geometry.page_size)
    pool: PagePool
    if geometry.frames:
        pool = WindowedPagePool(geometry.pages, geometry.page_size, geometry.frames, geometry.reach)
    else:
        pool = PagePool(geometry.pages, geometry.page_size)
    return Scheduler(
        pool,
        geometry.max_sequences,
        geometry.token_buckets,
        prefix_caching,
        geometry.max_loras,
        drafter,
        recurrence,
    )
