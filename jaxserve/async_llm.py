"""The engine for asyncio programs: requests come and go while it runs."""

from __future__ import annotations

import asyncio
import contextlib
import os
import time
import weakref
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeVar

from jaxserve.config import EngineConfig
from jaxserve.engine.engine import Engine
from jaxserve.engine.thread import EngineThread, Submission
from jaxserve.engine.updates import Adapter, Weights
from jaxserve.errors import EngineDeadError
from jaxserve.outputs import BeamSearchOutput, RequestOutput, Stats
from jaxserve.sampling_params import BeamSearchParams, RequestOutputKind, SamplingParams

T = TypeVar("T")


class AsyncLLM:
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

    async def generate(
        self,
        prompt: str | Mapping[str, Any],
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        delta: bool = False,
    ) -> AsyncIterator[RequestOutput]:
        """Yields outputs of the params' `output_kind`, until one is `finished`.

        `request_id` is a label for `abort` and for the outputs. It need not be unique.
        `delta=True` is short for `output_kind=RequestOutputKind.DELTA`.
        """
        params = self._engine.default_params() if sampling_params is None else sampling_params
        if not isinstance(params, SamplingParams):
            raise ValueError(f"sampling_params must be a SamplingParams; got {params!r}")
        if delta and params.output_kind == RequestOutputKind.FINAL_ONLY:
            raise ValueError("delta=True contradicts output_kind=FINAL_ONLY; give one of them")
        kind = RequestOutputKind.DELTA if delta else None
        with contextlib.ExitStack() as exits:
            async for _, output in await self._submit([prompt], params, kind, exits, request_id):
                yield output

    async def beam_search(
        self, prompt: str | Mapping[str, Any], params: BeamSearchParams
    ) -> BeamSearchOutput:
        if not isinstance(params, BeamSearchParams):
            raise ValueError(f"params must be a BeamSearchParams; got {params!r}")
        with contextlib.ExitStack() as exits:
            _, output = await anext(await self._submit([prompt], params, None, exits))
            return output

    async def chat_prompt(
        self, messages: Sequence[Mapping[str, Any]], **options: Any
    ) -> Mapping[str, Any]:
        """A conversation as a prompt for `generate`. Takes the template options of `LLM.chat`."""
        return await asyncio.to_thread(self._engine.chat_prompt, messages, **options)

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """Ends every running request with this id, or these, with finish_reason "abort"."""
        several = isinstance(request_id, Iterable) and not isinstance(request_id, str)
        ids: list[Any] = list(request_id) if several else [request_id]
        await self._call(lambda _: self._thread.abort(ids))

    async def reset_prefix_cache(self) -> None:
        await self._call(Engine.reset_prefix_cache)

    async def sleep(self, level: int = 1) -> None:
        """As `LLM.sleep`. Requests under way end with finish_reason "abort"."""
        await self._call(lambda engine: engine.sleep(level))

    async def wake_up(self, tags: Sequence[str] | None = None) -> None:
        await self._call(lambda engine: engine.wake_up(tags))

    async def is_sleeping(self) -> bool:
        return await self._call(lambda engine: bool(engine.readiness.asleep))

    async def load_weights(self, weights: Weights) -> int:
        """As `LLM.load_weights`, between two steps. Requests under way go on with the new ones."""
        return await self._call(lambda engine: engine.load_weights(weights))

    async def merge_lora(self, adapter: Adapter, config: Any = None) -> int:
        return await self._call(lambda engine: engine.merge_lora(adapter, config))

    async def pause_generation(self, mode: str = "abort") -> None:
        """Stops stepping. Requests under way are aborted or, with "keep", wait as new ones do."""
        if mode not in ("abort", "keep"):
            raise ValueError(f'mode must be "abort" or "keep", not {mode!r}')

        def pause(engine: Engine) -> None:
            if mode == "abort" and not self._thread.paused:
                for request in engine.scheduler.requests():
                    engine.abort(request)
            self._thread.paused = True

        await self._call(pause)

    async def resume_generation(self) -> None:
        await self._call(lambda _: setattr(self._thread, "paused", False))

    async def is_paused(self) -> bool:
        return await self._call(lambda _: self._thread.paused)

    async def stats(self) -> Stats:
        return await self._call(Engine.stats)

    async def check_health(self) -> None:
        """Raises `EngineDeadError` if the engine is closed or has failed beyond repair."""
        if self._thread.error:
            raise EngineDeadError(self._thread.error)

    def close(self) -> None:
        """Frees the device. Callers that still wait get `EngineDeadError`."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def _call(self, function: Callable[[Engine], T]) -> T:
        """Runs `function` on the engine's thread, between two steps."""
        return await asyncio.wrap_future(self._thread.post(lambda: function(self._engine)))

    async def _submit(
        self,
        prompts: list[Any],
        params: SamplingParams | BeamSearchParams,
        kind: RequestOutputKind | None,
        exits: contextlib.ExitStack,
        label: str | None = None,
    ) -> Submission:
        """Returns once the engine has taken the prompts, which it drops when `exits` closes."""
        arrival = time.monotonic()
        await self.check_health()
        each = [params] * len(prompts)
        requests = await asyncio.to_thread(self._engine.prepare, prompts, each, kind)
        submission = exits.enter_context(self._owning(Submission(requests, label)))
        await self._call(lambda _: self._thread.add(submission, arrival))
        return submission

    @contextlib.contextmanager
    def _owning(self, submission: Submission) -> Iterator[Submission]:
        try:
            yield submission
        finally:
            self._thread.post(lambda: self._thread.drop(submission))
