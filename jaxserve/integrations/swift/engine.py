"""An `LLM` in the shape of ms-swift's colocated vLLM engine."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Any

from swift.infer_engine import InferEngine
from swift.infer_engine.protocol import (
    ChatCompletionResponse,
    ChatCompletionResponseChoice,
    ChatMessage,
    RequestConfig,
)

from jaxserve.integrations.samples import only_sample, sampled_logprobs
from jaxserve.llm import LLM
from jaxserve.outputs import RequestOutput
from jaxserve.sampling_params import SamplingParams, StructuredOutputsParams

_FILTERS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_MEDIA = {"images": "image", "videos": "video", "audios": "audio"}


class JaxserveEngine(InferEngine):
    def __init__(self, llm: LLM, template: Any) -> None:
        super().__init__(template)
        self.llm = llm
        self.max_model_len = llm.max_model_len
        # The trainer reaches vLLM's memory through these two.
        self.engine = self
        self.inner_model_executor = self

    @property
    def is_sleeping(self) -> bool:
        return self.llm.is_sleeping()

    def sleep(self, level: int) -> None:
        self.llm.sleep(level)

    def wake_up(self, tags: Sequence[str] | None = None) -> None:
        self.llm.wake_up(tags)

    def reset_prefix_cache(self) -> None:
        """The trainer calls this only around an update or a sleep, and both clear the cache."""

    reset_mm_cache = reset_prefix_cache

    def infer(
        self, infer_requests: list[Any], request_config: RequestConfig, use_tqdm: bool = False
    ) -> list[ChatCompletionResponse]:
        self.template.set_mode("vllm")
        encoded, _ = self._batch_encode(infer_requests, strict=True)
        prompts: list[Any] = [_prompt(inputs) for inputs in encoded]
        params = [self._params(request_config, inputs) for inputs in encoded]
        outputs = self.llm.generate(prompts, params, use_tqdm)
        return [self._response(*pair) for pair in zip(outputs, encoded, strict=True)]

    async def infer_async(self, *arguments: Any, **options: Any) -> Any:
        raise NotImplementedError("a colocated engine has only `infer`")

    def _params(self, config: RequestConfig, inputs: dict[str, Any]) -> SamplingParams:
        """`config.seed` is only there to keep a group's ranks alike, which the engine does."""
        config = copy.copy(config)
        self.set_default_max_tokens(config, inputs)
        checkpoint = self.llm.get_default_sampling_params()
        filters = {
            name: getattr(checkpoint if getattr(config, name) is None else config, name)
            for name in _FILTERS
        }
        stop = config.stop + self.template.template_meta.stop_words
        regex = config.structured_outputs_regex
        return SamplingParams(
            **filters,
            max_tokens=config.max_tokens,
            presence_penalty=config.presence_penalty,
            frequency_penalty=config.frequency_penalty,
            stop=self._get_stop_words(stop),
            stop_token_ids=self._get_stop_token_ids(stop),
            structured_outputs=StructuredOutputsParams(regex=regex) if regex else None,
            logprobs=0,
        )

    def _response(self, output: RequestOutput, inputs: dict[str, Any]) -> ChatCompletionResponse:
        sample = only_sample(output)
        tokens = sample.token_ids
        given = inputs["template_inputs"]
        text = self.template.decode_generate_ids(tokens, template_inputs=given)
        calls = self._get_toolcall(text, template_inputs=given)
        entries = zip(tokens, sampled_logprobs(sample), strict=True)
        choice = ChatCompletionResponseChoice(
            index=0,
            message=ChatMessage(role="assistant", content=text, tool_calls=calls),
            finish_reason=sample.finish_reason,
            logprobs=self._get_logprobs([{token: logprob} for token, logprob in entries], tokens),
            token_ids=tokens,
        )
        return ChatCompletionResponse(
            model=self.model_name,
            choices=[choice],
            usage=self._get_usage_info(len(output.prompt_token_ids), len(tokens)),
            prompt_token_ids=output.prompt_token_ids,
            images_size=[image.size for image in given.images],
        )


def _prompt(inputs: dict[str, Any]) -> dict[str, Any]:
    prompt = {"prompt_token_ids": inputs["input_ids"]}
    media = {kind: inputs[key] for key, kind in _MEDIA.items() if inputs.get(key)}
    if media:
        prompt["multi_modal_data"] = media
        prompt["mm_processor_kwargs"] = inputs.get("mm_processor_kwargs", {})
    return prompt
