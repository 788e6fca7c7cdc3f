"""Stands in for TRL's `VLLMGeneration`, whose settings and walk over the weights are kept."""

from __future__ import annotations

import contextlib
from types import SimpleNamespace
from typing import Any

from accelerate.utils import broadcast_object_list
from trl.generation.vllm_generation import VLLMGeneration

from jaxserve.integrations import colocated
from jaxserve.integrations.samples import only_sample, sampled_logprobs
from jaxserve.integrations.trl.client import Client, Sample
from jaxserve.integrations.trl.sampling import USER_FIELDS, trainer_sampling
from jaxserve.sampling_params import SamplingParams, StructuredOutputsParams


def generation(engine_options: dict[str, Any], mode: str, **settings: Any) -> Generation:
    kinds = {"colocate": Colocated, "server": Served}
    if mode not in kinds:
        raise ValueError(f"vllm_mode must be colocate or server, not {mode!r}")
    return kinds[mode](engine_options, mode=mode, **settings)


class Generation(VLLMGeneration):
    def __init__(self, engine_options: dict[str, Any], **settings: Any) -> None:
        self.engine_options = engine_options
        # With masks, TRL and the engine both normalize over the ids that a token was drawn from.
        self._uses_masks = settings.get("return_sampling_mask", False)
        super().__init__(**settings)
        # With False, TRL takes the importance ratio for biased: it warns, and refuses grammars.
        # Without masks, both sides normalize over the whole vocabulary, so there is no bias.
        self.return_sampling_mask = True
        self.accelerator.wait_for_everyone()

    def generate(
        self,
        prompts: list[list[int]],
        images: list[Any] | None,
        num_generations: int,
        profiler: Any = None,
    ) -> tuple[Any, ...]:
        """One completion for each prompt, which TRL has repeated already."""
        inputs: list[Any] = [{"prompt_token_ids": ids} for ids in prompts]
        for prompt, pictures in zip(inputs, images or [], strict=False):
            if pictures:
                prompt["multi_modal_data"] = {"image": pictures}
        with profiler or contextlib.nullcontext():
            samples = self._sample(inputs)
        completions = [sample.token_ids for sample in samples]
        if self.logprobs is None:
            return prompts, completions, None, None, None
        # TRL has room for alternatives at each position.
        logprobs = [[[logprob] for logprob in sample.logprobs] for sample in samples]
        logprob_ids = [[[token] for token in completion] for completion in completions]
        masks = [sample.sampling_mask for sample in samples]
        has_masks = self._uses_masks and None not in masks
        return prompts, completions, logprobs, logprob_ids, masks if has_masks else None

    def _sample(self, prompts: list[Any]) -> list[Sample]:
        raise NotImplementedError

    def _sampling(self) -> dict[str, Any]:
        """Fields of `SamplingParams`, which a request to the server names alike."""
        refused = self.generation_kwargs.keys() - USER_FIELDS
        if refused:
            raise ValueError(
                f"generation_kwargs: rollouts cannot take {', '.join(sorted(refused))}"
            )
        sampling = trainer_sampling(self)
        sampling["logprobs"] = self.logprobs
        sampling |= self.generation_kwargs
        if self.structured_outputs_regex is not None:
            sampling["structured_outputs"] = {"regex": self.structured_outputs_regex}
        return sampling


class Colocated(Generation):
    def _init_vllm(self) -> None:
        sampling = self._sampling()
        if isinstance(sampling.get("structured_outputs"), dict):
            sampling["structured_outputs"] = StructuredOutputsParams(
                **sampling["structured_outputs"]
            )
        self._params = SamplingParams(**sampling)
        options = dict(
            tensor_parallel_size=self.tensor_parallel_size,
            max_num_seqs=self.max_num_seqs,
            gpu_memory_utilization=self.gpu_memory_utilization,
            max_model_len=self.max_model_length,
            enable_sleep_mode=self.enable_sleep_mode,
        )
        if self._uses_masks and self._params.top_k > 0:
            options |= dict(return_sampling_mask=True, logprobs_mode="processed_logprobs")
        options |= self.engine_options
        self.engine = colocated.build(self.model.name_or_path, self.accelerator, **options)
        self._has_weights = False
        self._uses_masks &= self.engine.engine_config.logprobs_mode == "processed_logprobs"
        # All that TRL reads of vLLM's engine is this, in its loop over tool calls.
        limits = SimpleNamespace(max_model_len=self.engine.max_model_len)
        self.llm = SimpleNamespace(llm_engine=SimpleNamespace(model_config=limits))

    def sync_weights(self) -> None:
        colocated.wake(self.engine, "weights")
        self.engine.load_weights(self._iter_named_params())
        self._has_weights = True

    def _sample(self, prompts: list[Any]) -> list[Sample]:
        prompts, own = colocated.pooled(self.engine, prompts, self.accelerator.process_index)
        try:
            if not self._has_weights:
                self.sync_weights()
            colocated.wake(self.engine, "kv_cache")
            outputs = self.engine.generate(prompts, self._params, use_tqdm=False)
        finally:
            if self.enable_sleep_mode:
                self._has_weights = False
                self.engine.sleep(level=2)
        samples = []
        for sample in map(only_sample, outputs[own]):
            mask = None if sample.sampling_mask is None else sample.sampling_mask.token_ids
            samples.append(Sample(sample.token_ids, sampled_logprobs(sample), mask))
        return samples


class Served(Generation):
    """Only the main process talks to the server, which the other hosts may not reach."""

    def _init_vllm(self) -> None:
        if self.engine_options:
            names = ", ".join(self.engine_options)
            raise ValueError(f"in server mode, give {names} to `jaxserve serve`")
        self._body = self._sampling()
        self.vllm_client = self  # TRL asks it for `get_server_info`
        if self.accelerator.is_main_process:
            url = self.server_base_url or f"http://{self.server_host}:{self.server_port}"
            self._client = Client(url, self.server_timeout)
            self._uses_masks &= self._client.info["logprobs_mode"] == "processed_logprobs"
        (self._uses_masks,) = broadcast_object_list([self._uses_masks])

    def get_server_info(self) -> dict[str, Any]:
        """TRL calls this if it will use the logprobs. The answer is the one that it accepts."""
        mode = self._client.info["logprobs_mode"]
        is_masked = self._uses_masks and self._client.info["return_sampling_mask"]
        is_unscaled = mode == "raw_logprobs" and self._body["temperature"] == 1
        if not (mode == "temperature_logprobs" or is_masked or is_unscaled):
            raise ValueError(
                f"the server's {mode} would bias the importance ratio; "
                "start it with --logprobs-mode temperature_logprobs or, if top_k is set, "
                "with --logprobs-mode processed_logprobs --return-sampling-mask"
            )
        return {"model_config": dict(logprobs_mode="processed_logprobs", return_sampling_mask=True)}

    def sync_weights(self) -> None:
        weights = self._iter_named_params()
        if self.accelerator.is_main_process:
            self._client.load_weights(weights)
        for _ in weights:  # Gathering a sharded weight takes every rank.
            pass

    def _sample(self, prompts: list[Any]) -> list[Sample]:
        accelerator = self.accelerator
        rank = accelerator.process_index
        prompts, own = colocated.gathered(prompts, rank, accelerator.num_processes)
        samples = self._client.sample(prompts, self._body) if accelerator.is_main_process else None
        return broadcast_object_list([samples])[0][own]
