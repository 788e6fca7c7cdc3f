"""The in-process API."""

from __future__ import annotations

import logging
import os
from collections.abc import Mapping, Sequence
from typing import Any, Self

from jaxserve.config import EngineConfig
from jaxserve.core.request import Request
from jaxserve.engine.controls import EngineControls, build_engine
from jaxserve.engine.lock import EngineLock
from jaxserve.engine.loras import LoRARequests
from jaxserve.engine.scoring import Tokens, continuation_score, scoring_requests
from jaxserve.engine.stepping import SteppedRequests
from jaxserve.engine.updates import PeftAdapter
from jaxserve.engine_args import EngineArgs
from jaxserve.inputs import PromptType
from jaxserve.llm_engine import LLMEngine
from jaxserve.outputs import BeamSearchOutput, ContinuationScore, RequestOutput
from jaxserve.progress import TokenBar
from jaxserve.sampling_params import BeamSearchParams, SamplingParams, with_call_options
from jaxserve.validation import in_one_order
from jaxserve.vision.batch import BatchImages

log = logging.getLogger("jaxserve")


class LLM(EngineControls):
    """A model, ready to generate. `options` are the fields of `EngineConfig`.

    Calls from several threads are served one after another.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        self._engine = build_engine(EngineConfig.from_options(model, **options))
        self._lock = EngineLock()
        self._stepped = SteppedRequests()
        self.llm_engine = LLMEngine(self._engine, self._lock, self._stepped)

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(**vars(engine_args))

    def generate(
        self,
        prompts: PromptType | Sequence[PromptType],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: bool = True,
        *,
        lora_request: LoRARequests = None,
        **vllm_options: Any,
    ) -> list[RequestOutput]:
        """Completes each prompt, with one params object for all or one each. Order is kept."""
        prompts = _listed("prompts", prompts)
        params: Any = self._engine.default_params() if sampling_params is None else sampling_params
        params = with_call_options(params, vllm_options)
        each = list(params) if isinstance(params, list | tuple) else [params] * len(prompts)
        if any(isinstance(one, BeamSearchParams) for one in each):
            raise ValueError("sampling_params is a BeamSearchParams; call beam_search with it")
        return self._run(self._engine.prepare(prompts, each, lora_request=lora_request), use_tqdm)

    def chat(
        self,
        messages: Sequence[Any],
        sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
        use_tqdm: bool = True,
        *,
        lora_request: LoRARequests = None,
        tools: list[dict[str, Any]] | None = None,
        chat_template: str | os.PathLike[str] | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        mm_processor_kwargs: dict[str, Any] | None = None,
        **vllm_options: Any,
    ) -> list[RequestOutput]:
        """Answers one conversation (a list of messages), or a list of them."""
        params: Any = self._engine.default_params() if sampling_params is None else sampling_params
        params = with_call_options(params, vllm_options)
        each = params if isinstance(params, list | tuple) else [params]
        truncates = any(getattr(one, "truncate_prompt_tokens", None) for one in each)
        first = messages[0] if isinstance(messages, list | tuple) and messages else None
        many = isinstance(first, list | tuple)
        prompts: list[Any] = []
        for conversation in messages if many else [messages]:
            prompt = self._engine.intake.chat_prompt(
                conversation,
                must_fit=not truncates,
                tools=tools,
                chat_template=chat_template,
                chat_template_kwargs=chat_template_kwargs,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                mm_processor_kwargs=mm_processor_kwargs,
            )
            prompts.append(prompt)
        return self.generate(prompts, params, use_tqdm, lora_request=lora_request)

    def beam_search(
        self,
        prompts: PromptType | Sequence[PromptType],
        params: BeamSearchParams,
        use_tqdm: bool = False,
        *,
        lora_request: LoRARequests = None,
    ) -> list[BeamSearchOutput]:
        if not isinstance(params, BeamSearchParams):
            raise ValueError(f"params must be a BeamSearchParams, not {type(params).__name__}")
        prompts = _listed("prompts", prompts)
        each = [params] * len(prompts)
        return self._run(self._engine.prepare(prompts, each, lora_request=lora_request), use_tqdm)

    def score_continuations(
        self,
        contexts: Sequence[Tokens],
        continuations: Sequence[Tokens],
        use_tqdm: bool = True,
        *,
        lora_request: LoRARequests = None,
        temperature: float = 1.0,
    ) -> list[ContinuationScore]:
        """Scores each continuation after its context. Both may be text or token ids.

        A context that occurs several times, or a prefix common to several, is computed once.
        A `temperature` divides the logits, as it does for sampled logprobs that are not raw.
        """
        requests, starts = scoring_requests(
            self._engine, contexts, continuations, temperature, lora_request
        )
        outputs = self._run(requests, use_tqdm)
        return [continuation_score(*pair) for pair in zip(outputs, starts, strict=True)]

    def batch_images(self, prompts: Sequence[PromptType], length: int) -> BatchImages:
        """The `images` of `token_logprobs`, for rows of `length` tokens that follow these prompts.

        There is a prompt for each row, which starts with that prompt's `prompt_token_ids` as its
        output has them.
        """
        geometry = self._engine.runner.geometry
        if geometry.images is None:
            raise ValueError(
                f"batch_images needs a model that takes images, not {geometry.model.architecture}"
            )
        prompts = _listed("prompts", prompts)
        distinct = {id(prompt): prompt for prompt in prompts}
        # A seed of its own leaves the engine's seeds as they were.
        params = [SamplingParams(max_tokens=0, seed=0, temperature=0)] * len(distinct)
        requests = self._engine.intake.requests(list(distinct.values()), params, None)
        read = {key: request.prompt for key, request in zip(distinct, requests, strict=True)}
        rows = [read[id(prompt)] for prompt in prompts]
        axes = geometry.model.position_axes
        return BatchImages.of(rows, length, geometry.images, geometry.image_buckets, axes)

    def _run(self, requests: list[Request], use_tqdm: bool) -> list[Any]:
        """Steps until these requests have ended. Those of `llm_engine` advance beside them."""
        engine = self._engine
        pending = set(requests)
        outputs = {}
        allowed = sum(map(_allowed_tokens, requests))
        with self._lock.held(), TokenBar(len(requests), allowed, use_tqdm) as progress:
            self._stepped.recheck()
            engine.recover()
            counts = engine.scheduler.counts
            progress.start(counts.prompt_tokens_computed, counts.generated_tokens)
            try:
                engine.add(requests)
                # The last step in flight is committed too, unless `llm_engine` will go on.
                while engine.busy and (pending or not self._stepped):
                    # Outputs are built as requests end, while the device is busy with the rest.
                    for request in engine.step():
                        if request.finished and request in pending:
                            pending.remove(request)
                            outputs[request] = self._finished(request)
                            drawn = request.metrics.num_generation_tokens
                            progress.finish_prompt(_allowed_tokens(request) - drawn)
                    if use_tqdm:
                        progress.advance(counts.prompt_tokens_computed, counts.generated_tokens)
            except BaseException:
                engine.abandoned = requests
                engine.recover()
                raise
        return [outputs[request] for request in requests]

    def _finished(self, request: Request) -> RequestOutput | BeamSearchOutput:
        errors = [seq.stop_reason for seq in request.sequences if seq.finish_reason == "error"]
        if errors:
            log.warning("Request %s failed: %s", request.id, errors[0])
        return self._engine.beam_output(request) if request.beams else self._engine.output(request)

    def merge_lora(self, adapter: PeftAdapter, config: Any = None) -> int:
        """Merges a PEFT adapter in place of the last one, and returns the new weight version.

        Takes its folder, or its tensors with their `LoraConfig`. None restores the base model.
        """
        with self._lock.held():
            self._stepped.recheck()
            return self._engine.merge_lora(adapter, config)

    def get_weights(self) -> dict[str, Any]:
        """A copy of every tensor as a NumPy array, by Hugging Face's names."""
        with self._lock.held():
            return self._engine.read_weights()

    def save_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """Writes the present weights, the config and the tokenizer as an orbax checkpoint."""
        with self._lock.held():
            self._engine.save_checkpoint(path)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _allowed_tokens(request: Request) -> int:
    """A prompt that is only scored counts as one, so that it moves the progress bar."""
    return max(len(request.sequences) * request.max_tokens, 1)


def _listed(field: str, prompts: Any) -> list[Any]:
    if isinstance(prompts, str | Mapping):
        return [prompts]
    try:
        listed = in_one_order(prompts)
    except TypeError:
        kind = type(prompts).__name__
        raise ValueError(f"{field} must be a prompt or a list of prompts, not {kind}") from None
    is_one_of_ids = listed and (isinstance(listed[0], int) or getattr(listed[0], "ndim", None) == 0)
    return [prompts] if is_one_of_ids else listed
