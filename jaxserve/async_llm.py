"""The engine for asyncio programs: requests come and go while it runs."""

from __future__ import annotations

import asyncio
import copy
import os
import reprlib
import time
import weakref
from collections.abc import AsyncIterator, Callable, Hashable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from typing import Any, Self, TypeVar

from jaxserve.checks import is_number, refuse
from jaxserve.config import EngineConfig
from jaxserve.engine.engine import Engine
from jaxserve.engine.info import EngineInfo
from jaxserve.engine.loras import LoRARequests
from jaxserve.engine.offload import off_loop
from jaxserve.engine.submission import Submission
from jaxserve.engine.thread import EngineThread
from jaxserve.engine.updates import PeftAdapter, Weights
from jaxserve.engine_args import EngineArgs
from jaxserve.errors import EngineDeadError
from jaxserve.lora.request import LoRARequest
from jaxserve.outputs import BeamSearchOutput, RequestOutput
from jaxserve.sampling_params import (
    BeamSearchParams,
    RequestOutputKind,
    SamplingParams,
    with_call_options,
)
from jaxserve.stats import Metrics, Stats

T = TypeVar("T")


class AsyncLLM(EngineInfo):
    """Takes the options of `LLM`, and runs the engine on a thread of its own.

    A request ends when its caller leaves: by cancelling its task or closing its generator.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        config = EngineConfig.from_options(model, **options)
        if config.spans_processes:
            raise ValueError(
                "distributed_executor_backend works with LLM only, since requests that come at any "
                "time cannot be scheduled alike on all ranks; let one process drive the devices"
            )
        self._engine = Engine(config)
        self._thread = EngineThread(self._engine)
        self._close = weakref.finalize(self, self._thread.close)

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(**vars(engine_args))

    async def generate(
        self,
        prompt: str | Mapping[str, Any],
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
        delta: bool = False,
        **vllm_options: Any,
    ) -> AsyncIterator[RequestOutput]:
        """Yields outputs of the params' `output_kind`, until one is `finished`.

        `request_id` is a label for `abort` and for the outputs. It need not be unique.
        `delta=True` is short for `output_kind=RequestOutputKind.DELTA`.
        """
        params = self._engine.default_params() if sampling_params is None else sampling_params
        if not isinstance(params, SamplingParams):
            raise ValueError(f"sampling_params must be a SamplingParams; got {params!r}")
        params = with_call_options(params, vllm_options)
        if delta and params.output_kind == RequestOutputKind.FINAL_ONLY:
            raise ValueError("delta=True contradicts output_kind=FINAL_ONLY; give one of them")
        kind = RequestOutputKind.DELTA if delta else None
        with await self._submit([prompt], params, kind, request_id, [lora_request]) as outputs:
            async for _, output in outputs:
                yield output

    async def beam_search(
        self,
        prompt: str | Mapping[str, Any],
        params: BeamSearchParams,
        *,
        lora_request: LoRARequest | None = None,
    ) -> BeamSearchOutput:
        if not isinstance(params, BeamSearchParams):
            raise ValueError(f"params must be a BeamSearchParams; got {params!r}")
        with await self.submit([prompt], params, lora_request=[lora_request]) as outputs:
            _, output = await anext(outputs)
            return output

    async def submit(
        self,
        prompts: Sequence[str | Mapping[str, Any]],
        params: SamplingParams | BeamSearchParams,
        request_id: str | None = None,
        *,
        lora_request: LoRARequests = None,
    ) -> Submission:
        """Queues all the prompts or, with an error, none. Equal prompts are computed once.

        The result yields (index of the prompt, its output). Use it in a `with` block: leaving that
        ends the requests that are still running.
        """
        if not isinstance(prompts, list | tuple):
            raise ValueError(f"prompts must be a list of prompts; got {reprlib.repr(prompts)}")
        if not isinstance(params, SamplingParams | BeamSearchParams):
            given = reprlib.repr(params)
            raise ValueError(f"params must be a SamplingParams or a BeamSearchParams; got {given}")
        return await self._submit(prompts, params, None, request_id, lora_request)

    async def chat_prompt(
        self, messages: Sequence[Mapping[str, Any]], **options: Any
    ) -> Mapping[str, Any]:
        """A conversation as a prompt for `generate`. Takes the template options of `LLM.chat`.

        With `must_fit=True`, a text far beyond `max_model_len` is refused before it is tokenized.
        """
        return await off_loop(self._engine.intake.chat_prompt, messages, **options)

    async def tokenize(self, prompt: str | Mapping[str, Any]) -> list[int]:
        """The ids that the model would read, with each image's placeholder expanded."""
        # With a seed of its own, it leaves the engine's sequence of seeds alone.
        params = SamplingParams(seed=0, temperature=0)
        (request,) = await off_loop(self._engine.prepare, [prompt], [params])
        return request.prompt.tokens.tolist()

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Ends every running request with this id, or these, with finish_reason "abort"."""
        several = isinstance(request_id, Iterable) and not isinstance(request_id, str)
        ids: list[Any] = list(request_id) if several else [request_id]
        labels: set[Any] = {label for label in ids if isinstance(label, Hashable)}
        await self._call(lambda _: self._thread.abort(labels))

    async def reset_prefix_cache(self, reset_running_requests: bool = False) -> bool:
        await self._call(lambda engine: engine.reset_prefix_cache(reset_running_requests))
        return True

    async def reset_encoder_cache(self) -> None:
        await self._call(Engine.reset_encoder_cache)

    reset_mm_cache = reset_encoder_cache

    async def sleep(self, level: int = 1) -> None:
        """As `LLM.sleep`. Requests under way end with finish_reason "abort"."""
        await self._call(lambda engine: engine.sleep(level))

    async def wake_up(self, tags: Sequence[str] | None = None) -> bool:
        return await self._call(lambda engine: engine.wake_up(tags))

    async def is_sleeping(self) -> bool:
        return await self._call(lambda engine: bool(engine.readiness.asleep))

    async def load_weights(self, weights: Weights) -> int:
        """As `LLM.load_weights`, between two steps. Requests under way go on with the new ones."""
        return await self._call(lambda engine: engine.load_weights(weights))

    async def merge_lora(self, adapter: PeftAdapter, config: Any = None) -> int:
        return await self._call(lambda engine: engine.merge_lora(adapter, config))

    async def add_lora(self, lora_request: LoRARequest) -> bool:
        """As on `LLMEngine`, like the next two. Steps go on while the files are read."""
        await off_loop(self._engine.loras.add, lora_request)
        return True

    async def remove_lora(self, lora_id: int) -> bool:
        return await off_loop(self._engine.loras.remove, lora_id)

    async def list_loras(self) -> set[int]:
        return await off_loop(self._engine.loras.ids)

    async def pause_generation(self, mode: str = "abort", clear_cache: bool = True) -> None:
        """Stops stepping, and has new requests wait. Those under way go by `mode`.

        "abort" ends them, "wait" lets them finish first, and "keep" has them wait too. With
        `clear_cache=False`, weights loaded during the pause leave them their keys and values.
        """
        if mode not in ("abort", "wait", "keep"):
            raise ValueError(f'mode must be "abort", "wait" or "keep", not {mode!r}')
        if not isinstance(clear_cache, bool):
            raise ValueError(f"clear_cache must be True or False, not {clear_cache!r}")
        done: Future[None] = Future()
        await self._call(lambda _: self._thread.pause(mode, not clear_cache, done))
        await asyncio.wrap_future(done)

    async def resume_generation(self) -> None:
        await self._call(lambda _: self._thread.resume())

    async def is_paused(self) -> bool:
        return await self._call(lambda _: self._thread.paused or bool(self._thread.draining))

    async def stats(self) -> Stats:
        return await self._call(Engine.stats)

    def metrics(self) -> Metrics:
        """What the engine published after its latest step. Unlike `stats`, it never waits."""
        thread = self._thread
        return Metrics(
            copy.copy(thread.stats),
            thread.first_token.copy(),
            thread.between_tokens.copy(),
            {name: histogram.copy() for name, histogram in thread.tally.histograms.items()},
            dict(thread.tally.finish_reasons),
        )

    async def check_health(self, step_timeout: float | None = None) -> None:
        """Raises `EngineDeadError` if the engine is closed or has failed beyond repair.

        With `step_timeout`, an engine whose step or call has taken more seconds is abandoned first.
        """
        if step_timeout is not None:
            if not (is_number(step_timeout) and step_timeout > 0):
                refuse("step_timeout", step_timeout, "a number above 0")
            if self._thread.stuck_for() > step_timeout:
                self.abandon(f"the engine is stuck: a step passed its timeout of {step_timeout} s")
        if self._thread.error:
            raise EngineDeadError(self._thread.error)

    def abandon(self, reason: str) -> None:
        """Like `close`, but it does not wait for the device. Callers' errors give the reason."""
        if not isinstance(reason, str) or not reason:
            raise ValueError(f"reason must be a string that is not empty; got {reason!r}")
        self._thread.abandon(reason)

    def close(self) -> None:
        """Frees the device. Callers that still wait get `EngineDeadError`."""
        self._close()

    def shutdown(self) -> None:
        """vLLM's name for `close`."""
        self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def _call(self, function: Callable[[Engine], T]) -> T:
        """Runs `function` on the engine's thread, between two steps."""
        return await asyncio.wrap_future(self._thread.post(lambda: function(self._engine)))

    async def _submit(
        self,
        prompts: Sequence[Any],
        params: SamplingParams | BeamSearchParams,
        kind: RequestOutputKind | None,
        label: str | None,
        lora_request: LoRARequests,
    ) -> Submission:
        """Returns once the engine has taken the prompts. A `kind` replaces that of the params."""
        arrival = time.monotonic()
        await self.check_health()
        each = [params] * len(prompts)
        requests = await off_loop(self._engine.prepare, prompts, each, kind, lora_request)
        thread = self._thread

        def drop(submission: Submission) -> None:
            thread.post(lambda: thread.drop(submission))

        submission = Submission(requests, label, drop)
        try:
            await self._call(lambda _: thread.add(submission, arrival))
        except BaseException:
            submission.close()  # a cancelled caller's requests may have been added already
            raise
        return submission


AsyncLLMEngine = AsyncLLM  # vLLM's earlier name
