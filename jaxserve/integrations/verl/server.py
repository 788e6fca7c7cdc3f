"""The Ray actor that holds an engine. Its methods are those that veRL calls on vLLM's."""

from __future__ import annotations

import asyncio
from typing import Any

import jax.numpy as jnp
import numpy as np
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.config import HFModelConfig
from verl.workers.rollout.replica import TokenOutput

from jaxserve.async_llm import AsyncLLM
from jaxserve.errors import EngineAsleepError
from jaxserve.integrations.samples import only_sample, sampled_logprobs
from jaxserve.sampling_params import RequestOutputKind, SamplingParams

_MOST_TOKENS_IN_A_STEP = 16384


def server_name(replica_rank: int) -> str:
    return f"jaxserve_server_{replica_rank}"


class Server:
    def __init__(
        self, config: Any, model_config: Any, replica_rank: int, shares_cards: bool, devices: str
    ) -> None:
        self.config = config
        self.sleeps = shares_cards and config.free_cache_engine
        own = dict((config.engine_kwargs or {}).get("jaxserve") or {})
        self.sampling = dict(own.pop("sampling", {}))
        is_raw = config.logprobs_mode == "raw_logprobs"
        options = dict(
            devices=devices,
            dtype=config.dtype,
            tensor_parallel_size=config.tensor_model_parallel_size,
            gpu_memory_utilization=config.gpu_memory_utilization,
            max_model_len=config.max_model_len or config.prompt_length + config.response_length,
            max_num_seqs=config.max_num_seqs,
            max_num_batched_tokens=min(config.max_num_batched_tokens, _MOST_TOKENS_IN_A_STEP),
            enable_prefix_caching=config.enable_prefix_caching,
            enable_sleep_mode=self.sleeps,
            enable_return_routed_experts=config.enable_rollout_routing_replay,
            load_format="dummy" if shares_cards and "dummy" in config.load_format else "auto",
            limit_mm_per_prompt={"image": config.limit_images} if config.limit_images else None,
            seed=config.seed + replica_rank,
            # veRL scores a token over the whole vocabulary, whatever top-k and top-p left of it.
            logprobs_mode="raw_logprobs" if is_raw else "temperature_logprobs",
        )
        if not shares_cards and config.standalone_gpu_memory_utilization:
            options["gpu_memory_utilization"] = config.standalone_gpu_memory_utilization
        model_config = omega_conf_to_dataclass(model_config, dataclass_type=HFModelConfig)
        options["tokenizer"] = model_config.local_tokenizer_path
        self.llm = AsyncLLM(model_config.local_path, **options | own)
        self.global_steps: int | None = None  # the trainer's step that the weights are from
        self._admitting = asyncio.Event()
        self._admitting.set()
        self._rejecting = False

    async def start(self) -> None:
        """Drops random weights, so that a tensor that the trainer never sends is an error."""
        if self.llm.engine_config.load_format == "dummy":
            await self.llm.sleep(level=2)
            await self.llm.wake_up()

    async def generate(
        self,
        prompt_ids: Any,
        sampling_params: dict[str, Any],
        request_id: str,
        image_data: list[Any] | None = None,
        video_data: list[Any] | None = None,
        audio_data: list[Any] | None = None,
        mm_processor_kwargs: dict[str, Any] | None = None,
    ) -> TokenOutput:
        prompt: dict[str, Any] = {"prompt_token_ids": np.ravel(prompt_ids).tolist()}
        given = {"image": image_data, "video": video_data, "audio": audio_data}
        media = {kind: data for kind, data in given.items() if data}
        if media:
            prompt["multi_modal_data"] = media
            prompt["mm_processor_kwargs"] = mm_processor_kwargs or {}
        params = self._params(sampling_params, len(prompt["prompt_token_ids"]))
        if self._rejecting:
            return self._aborted()
        await self._admitting.wait()
        try:
            (output,) = [output async for output in self.llm.generate(prompt, params, request_id)]
        except EngineAsleepError:
            if self._admitting.is_set():
                raise
            return self._aborted()  # It was on its way in when veRL aborted the rest.
        sample = only_sample(output)
        return TokenOutput(
            token_ids=sample.token_ids,
            log_probs=None if params.logprobs is None else sampled_logprobs(sample),
            routed_experts=sample.routed_experts,
            stop_reason="aborted" if sample.finish_reason == "abort" else "completed",
            extra_fields=dict(
                global_steps=self.global_steps, num_cached_tokens=output.num_cached_tokens
            ),
        )

    def _params(self, asked: dict[str, Any], prompt_length: int) -> SamplingParams:
        config = self.config
        room = config.prompt_length + config.response_length - prompt_length
        settings = dict(
            max_tokens=max(1, min(config.response_length, room)),
            repetition_penalty=config.repetition_penalty,
            ignore_eos=config.ignore_eos,
        )
        settings |= asked | self.sampling
        settings["max_tokens"] = settings.pop("max_new_tokens", settings["max_tokens"])
        settings["logprobs"] = 0 if settings.get("logprobs") else None
        return SamplingParams(**settings, output_kind=RequestOutputKind.FINAL_ONLY)

    def _aborted(self) -> TokenOutput:
        extra = {"global_steps": self.global_steps}
        return TokenOutput(token_ids=[], stop_reason="aborted", extra_fields=extra)

    async def load_weights(self, bits: dict[str, np.ndarray], dtype: str) -> None:
        await self.llm.load_weights({name: x.view(jnp.dtype(dtype)) for name, x in bits.items()})

    async def set_global_steps(self, global_steps: int) -> None:
        self.global_steps = global_steps

    async def sleep(self) -> None:
        if self.sleeps:
            await self.llm.sleep(level=2)

    async def wake_up(self, tags: list[str] | None = None) -> None:
        await self.llm.wake_up(tags)

    async def abort_all_requests(self, reject_request: bool = False) -> None:
        """Until `resume_generation`, new requests wait or, with `reject_request`, end at once."""
        self._admitting.clear()
        self._rejecting = reject_request
        await self.llm.pause_generation("abort")

    async def resume_generation(self) -> None:
        await self.llm.resume_generation()
        self._rejecting = False
        self._admitting.set()

    async def clear_kv_cache(self) -> None:
        await self.llm.reset_prefix_cache()

    async def release_kv_cache(self) -> None:
        """Makes room for an update, which replaces every weight."""
        if self.config.free_cache_engine:
            await self.llm.sleep(level=2)
            await self.llm.wake_up(["weights"])

    async def resume_kv_cache(self) -> None:
        await self.llm.wake_up(["kv_cache"])

    async def start_profile(self, **options: Any) -> None:
        """veRL calls these while it profiles the trainer. `rollout.profiler` is refused."""

    stop_profile = start_profile
