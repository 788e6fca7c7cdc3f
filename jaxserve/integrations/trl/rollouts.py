"""Rollouts for TRL's `GRPOTrainer`: `GRPOTrainer(..., rollout_func=Rollouts(llm))`."""

from __future__ import annotations

import warnings
from typing import Any

from jaxserve.integrations import colocated
from jaxserve.integrations.samples import only_sample, sampled_logprobs
from jaxserve.integrations.torch_weights import merged_weights
from jaxserve.integrations.trl.sampling import USER_FIELDS, trainer_sampling
from jaxserve.llm import LLM
from jaxserve.sampling_params import SamplingParams
from jaxserve.vision.parts import pictures_in

_INSTEAD = "call jaxserve.integrations.trl.use_jaxserve() and set use_vllm=True instead"


class Rollouts:
    """Copies the trainer's weights into `llm`, and samples with the trainer's settings.

    With `sleep`, the engine holds memory only while it samples. `sampling` are fields of
    `SamplingParams`, to add to those settings or to replace them.
    """

    def __init__(self, llm: LLM, *, sleep: bool = True, **sampling: Any) -> None:
        refused = sampling.keys() - USER_FIELDS
        if refused:
            raise ValueError(f"{min(refused)} is not a sampling option that rollouts can take")
        self.llm = llm
        self.sleep = sleep
        self.sampling = sampling
        if sleep:
            llm.sleep(level=2)

    def __call__(self, prompts: list[Any], trainer: Any) -> dict[str, list[Any]]:
        """TRL has repeated each prompt already, so each gets one completion."""
        params = self._params(trainer)
        inputs: list[Any] = [_engine_prompt(prompt, trainer) for prompt in prompts]
        if trainer.args.vllm_importance_sampling_correction:
            warnings.warn(
                "With Rollouts, TRL does not apply vllm_importance_sampling_correction, so the "
                f"gap between the engine's logprobs and its own goes uncorrected; {_INSTEAD}, "
                "or set the option to False",
                stacklevel=1,
            )
        inputs, own = colocated.pooled(self.llm, inputs, trainer.accelerator.process_index)
        try:
            colocated.wake(self.llm, "weights")
            self.llm.load_weights(merged_weights(trainer.accelerator.unwrap_model(trainer.model)))
            colocated.wake(self.llm, "kv_cache")
            outputs = self.llm.generate(inputs, params, use_tqdm=False)[own]
        finally:
            if self.sleep:
                self.llm.sleep(level=2)
        samples = [only_sample(output) for output in outputs]
        return {
            "prompt_ids": [output.prompt_token_ids for output in outputs],
            "completion_ids": [sample.token_ids for sample in samples],
            "logprobs": [sampled_logprobs(sample) for sample in samples],
        }

    def _params(self, trainer: Any) -> SamplingParams:
        args = trainer.args
        if args.use_vllm or trainer.tools:
            raise ValueError(f"Rollouts cannot take use_vllm, tools or environments; {_INSTEAD}")
        if args.generation_kwargs:
            raise ValueError("generation_kwargs are for transformers; give Rollouts the options")
        settings = trainer_sampling(args)
        settings["stop_token_ids"] = list(trainer.eos_token_ids)
        params = SamplingParams(**settings | self.sampling, logprobs=0)
        if params.temperature != 1 and self.llm.engine_config.logprobs_mode == "raw_logprobs":
            raise ValueError(
                f"TRL compares logprobs at temperature={params.temperature}; "
                'build the LLM with logprobs_mode="temperature_logprobs"'
            )
        return params


def _engine_prompt(prompt: Any, trainer: Any) -> dict[str, Any]:
    """Made with the trainer's tokenizer and template, which may not be the checkpoint's."""
    processor = trainer.processing_class
    tokenizer = getattr(processor, "tokenizer", processor)
    if isinstance(prompt, str):
        return {"prompt_token_ids": tokenizer(prompt)["input_ids"]}
    text = processor.apply_chat_template(
        prompt,
        chat_template=trainer.chat_template,
        add_generation_prompt=True,
        tokenize=False,
        **trainer.chat_template_kwargs,
    )
    ids = {"prompt_token_ids": tokenizer(text, add_special_tokens=False)["input_ids"]}
    pictures = pictures_in(prompt, with_options=False)  # the trainer's processor ignores them
    return ids | {"multi_modal_data": pictures} if pictures else ids
