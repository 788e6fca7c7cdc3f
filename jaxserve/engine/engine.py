"""The step loop. One thread at a time may call an engine; only `prepare` is free of that."""

from __future__ import annotations

import dataclasses
import logging
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from jaxserve.config import EngineConfig
from jaxserve.core.bursts import Bursts
from jaxserve.core.pages import PagePool
from jaxserve.core.request import Request
from jaxserve.core.scheduler import Scheduler
from jaxserve.engine.delivery import beam_output, request_output
from jaxserve.engine.intake import Intake, Params
from jaxserve.engine.lifecycle import Lifecycle
from jaxserve.models.weights.checkpoint import Checkpoint
from jaxserve.models.weights.orbax_format import is_orbax
from jaxserve.outputs import BeamSearchOutput, RequestOutput, Stats
from jaxserve.runtime.memory import MemoryPlan
from jaxserve.runtime.runner import Launch, Runner
from jaxserve.sampling_params import SamplingParams
from jaxserve.text.codec import Codec
from jaxserve.vision.prompts import pictures_in

log = logging.getLogger("jaxserve")


class Engine:
    def __init__(self, config: EngineConfig) -> None:
        started = time.perf_counter()
        self.config, self.checkpoint = config, Checkpoint.open(config.model, config.revision)
        if config.load_format == "orbax" and not is_orbax(self.checkpoint.folder):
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
            geometry.max_tokens,
            config.enable_prefix_caching,
            Bursts(geometry.decode_steps, geometry.max_model_len),
        )
        self.in_flight: Launch | None = None
        self.dead = False
        self.lifecycle = Lifecycle(self)
        log.info(
            "%s is ready on %s%s after %.1f s: %s, %s attention, %d tokens of KV pages",
            config.model,
            f"the GPU ({geometry.device.device_kind})" if geometry.on_gpu else "the CPU",
            f" x {geometry.mesh.size}" if geometry.mesh.size > 1 else "",
            time.perf_counter() - started,
            geometry.dtype,
            geometry.kernel,
            geometry.pages * geometry.page_size,
        )

    def _load_codec(self) -> Codec | None:
        if self.config.skip_tokenizer_init:
            return None
        named = self.config.tokenizer
        source = self.checkpoint.folder if named is None or named == self.config.model else named
        # A GPU's programs are being lowered meanwhile, in Python.
        return Codec.load(source, aside=self.runner.geometry.on_gpu)

    # Requests in

    def default_params(self) -> SamplingParams:
        """The checkpoint's own sampling settings, for callers who give none at all."""
        return SamplingParams(**self.checkpoint.sampling_defaults)

    def prepare(self, prompts: Sequence[Any], params: Sequence[Params]) -> list[Request]:
        return self.intake.requests(prompts, params)

    def chat_prompt(self, messages: Any, **options: Any) -> dict[str, Any]:
        codec = self.intake.codec("chat")
        text = codec.render_chat(messages, **options)
        # The template writes any special tokens itself.
        prompt = {"prompt": text, "prompt_token_ids": codec.encode(text, add_special_tokens=False)}
        pictures = pictures_in(messages)
        return {**prompt, "multi_modal_data": pictures} if pictures else prompt

    def add(self, requests: Iterable[Request]) -> None:
        self.lifecycle.check_ready()
        for request in requests:
            request.weight_version = self.lifecycle.version
            self.scheduler.add(request)

    def abort(self, request: Request) -> None:
        self.scheduler.end(request, "abort")

    # Steps

    @property
    def busy(self) -> bool:
        return bool(self.scheduler.running or self.scheduler.waiting or self.in_flight)

    def step(self) -> list[Request]:
        """Launches the next batch, digests the one that was running, and returns what changed."""
        try:
            plan = self.scheduler.plan()
            previous = self.in_flight
            self.in_flight = self.runner.launch(plan) if plan.chunks else None
            if self.busy and not (previous or self.in_flight or plan.preempted):
                raise RuntimeError("there are requests, but none can advance")
            changed = self._commit(previous)
            # Lockstep sequences sit out a step while they wait for the host. When they are many,
            # it is better that everyone waits.
            if not self.config.async_scheduling or 4 * plan.lockstep >= len(plan.draws) > 0:
                changed = list(dict.fromkeys(changed + self.drain()))
            return changed
        except BaseException as error:
            self._recover(error)
            raise

    def drain(self) -> list[Request]:
        """Digests the step in flight, if there is one."""
        previous, self.in_flight = self.in_flight, None
        return self._commit(previous)

    def _commit(self, launch: Launch | None) -> list[Request]:
        return self.scheduler.commit(launch.plan, launch.wait()) if launch else []

    def _recover(self, error: BaseException) -> None:
        """Fails every request and starts afresh. A step cut short leaves nothing to be trusted."""
        self.in_flight = None
        self.scheduler.reset("error", f"a step failed: {type(error).__name__}: {error}")
        self.dead = True
        try:
            self.runner.free(keep_weights=True)
            self.runner.allocate()
            self.dead = False
        except Exception:
            log.exception("The engine could not be rebuilt.")

    # Results out

    def output(self, request: Request, delta: bool = False) -> RequestOutput:
        return request_output(request, self.codec, self.config.logprobs_mode, delta)

    def beam_output(self, request: Request) -> BeamSearchOutput:
        return beam_output(request, self.codec)

    @property
    def memory_plan(self) -> MemoryPlan:
        return self.runner.planner.plan

    def stats(self) -> Stats:
        scheduler, pool = self.scheduler, self.scheduler.pool
        return Stats(
            requests=len(scheduler.requests()),
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            pages_in_use=pool.total - pool.available,
            pages_total=pool.total,
            compilations=self.runner.programs.compilations,
            **dataclasses.asdict(scheduler.counts),
        )

    def reset_prefix_cache(self) -> None:
        self.scheduler.pool.clear_cache()
        self.runner.tiles.clear()

    def close(self) -> None:
        self.dead, self.in_flight = True, None
        self.scheduler.reset("abort")
        self.lifecycle.forget()
        self.runner.free(keep_weights=False)
