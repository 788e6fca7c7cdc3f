"""Stepping an engine by hand, with the names that vLLM uses."""

from __future__ import annotations

import reprlib
from collections.abc import Iterable
from typing import Any, Self

from jaxserve.config import EngineConfig
from jaxserve.engine.controls import EngineControls, build_engine
from jaxserve.engine.engine import Engine
from jaxserve.engine.lock import EngineLock
from jaxserve.engine.stepping import SteppedRequests
from jaxserve.engine_args import EngineArgs
from jaxserve.inputs import PromptType
from jaxserve.lora.request import LoRARequest
from jaxserve.outputs import RequestOutput
from jaxserve.sampling_params import SamplingParams, with_call_options


class LLMEngine(EngineControls):
    """Takes requests between any two steps. Get one from `LLM.llm_engine` or `from_engine_args`.

    A request is unfinished until `step` has returned its last output, or it is aborted.
    """

    def __init__(self, engine: Engine, lock: EngineLock, requests: SteppedRequests) -> None:
        self._engine = engine
        self._lock = lock
        self._stepped = requests

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        engine = build_engine(EngineConfig.from_options(**vars(engine_args)))
        return cls(engine, EngineLock(), SteppedRequests())

    @property
    def model_executor(self) -> _PathToWeights:
        """For trainers that call `.driver_worker.model_runner.model.load_weights` on it."""
        return _PathToWeights(self)

    def add_request(
        self,
        request_id: str,
        prompt: PromptType,
        params: SamplingParams,
        *,
        lora_request: LoRARequest | None = None,
        **vllm_options: Any,
    ) -> str:
        """Queues a prompt, and returns its id. `params.output_kind` says what `step` gives."""
        if self._engine.config.spans_processes:
            raise ValueError(
                "add_request does not work with distributed_executor_backend, since requests that "
                "come at any time cannot be scheduled alike on all ranks; call generate"
            )
        if not isinstance(request_id, str):
            raise ValueError(f"request_id must be a string; got {reprlib.repr(request_id)}")
        if not isinstance(params, SamplingParams):
            raise ValueError(f"params must be a SamplingParams; got {reprlib.repr(params)}")
        params = with_call_options(params, vllm_options)
        (request,) = self._engine.prepare([prompt], [params], None, [lora_request])
        with self._lock.held():
            if request_id in self._stepped:
                raise ValueError(
                    f"request_id={request_id!r} belongs to an unfinished request; "
                    "choose another, or abort that one first"
                )
            self._engine.add([request])
            self._stepped.add(self._engine.delivery(request, request_id))
        return request_id

    def step(self) -> list[RequestOutput]:
        """Runs one step, and returns the outputs that are due. There may be none.

        If it raises, every request has ended with finish_reason "error". The next call says so.
        """
        with self._lock.held():
            if not self._stepped:
                self._engine.readiness.check_alive()
            try:
                changed = []
                if self._engine.busy:
                    changed = self._engine.step()
                else:
                    self._stepped.recheck()  # Any that are left ended outside a step.
                return self._engine.guarded(self._stepped.outputs, changed)
            except BaseException:
                self._stepped.recheck()
                raise

    def abort_request(self, request_ids: str | Iterable[str]) -> None:
        """Drops these requests, which give no more outputs. Unknown ids are ignored."""
        several = isinstance(request_ids, Iterable) and not isinstance(request_ids, str)
        ids = list(request_ids) if several else [request_ids]
        names = [request_id for request_id in ids if isinstance(request_id, str)]
        if len(names) < len(ids):
            given = reprlib.repr(ids if several else request_ids)
            raise ValueError(f"request_ids must be a string or a list of strings; got {given}")
        with self._lock.held():
            for request_id in names:
                if request_id in self._stepped:
                    self._engine.abort(self._stepped.remove(request_id))

    def add_lora(self, lora_request: LoRARequest) -> bool:
        """Reads and checks an adapter now, rather than at its first request. Returns True."""
        self._engine.loras.add(lora_request)
        return True

    def remove_lora(self, lora_id: int) -> bool:
        """Forgets an adapter, and says whether it was kept. Its requests run to their end."""
        return self._engine.loras.remove(lora_id)

    def list_loras(self) -> set[int]:
        """The ids of the adapters that the host keeps."""
        return self._engine.loras.ids()

    def has_unfinished_requests(self) -> bool:
        return len(self._stepped) > 0

    def get_num_unfinished_requests(self) -> int:
        return len(self._stepped)


class _PathToWeights:
    """Stands for each of the objects that vLLM has between its engine and its model."""

    def __init__(self, engine: LLMEngine) -> None:
        self.load_weights = engine.load_weights

    @property
    def model(self) -> Self:
        return self

    driver_worker = model_runner = model
