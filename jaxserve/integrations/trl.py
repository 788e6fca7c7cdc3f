"""Rollouts for TRL's `GRPOTrainer`: `GRPOTrainer(..., rollout_func=Rollouts(llm))`."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from accelerate.utils import gather_object
from accelerate.utils.memory import clear_device_cache

from jaxserve.llm import LLM
from jaxserve.sampling_params import SamplingParams
from jaxserve.vision.parts import pictures_in

__all__ = ["Rollouts", "merged_weights"]

_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")


class Rollouts:
    """Copies the trainer's weights into `llm`, and samples with the trainer's settings.

    With `sleep`, the engine holds memory only while it samples. `sampling` are fields of
    `SamplingParams`, to add to those settings or to replace them.
    """

    def __init__(self, llm: LLM, *, sleep: bool = True, **sampling: Any) -> None:
        allowed = {field.name for field in dataclasses.fields(SamplingParams)}
        # One seed for all would make a group's samples equal.
        refused = sampling.keys() - (allowed - {"n", "logprobs", "seed"})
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
        inputs, own = self._pooled(inputs, trainer.accelerator.process_index)
        try:
            self._wake("weights")
            self.llm.load_weights(merged_weights(trainer.accelerator.unwrap_model(trainer.model)))
            self._wake("kv_cache")
            outputs = self.llm.generate(inputs, params, use_tqdm=False)[own]
        finally:
            if self.sleep:
                self.llm.sleep(level=2)
        samples: list[Any] = [output.outputs[0] for output in outputs]
        failed = [sample for sample in samples if sample.finish_reason == "error"]
        if failed:
            raise RuntimeError(f"a rollout failed: {failed[0].stop_reason}")
        return {
            "prompt_ids": [output.prompt_token_ids for output in outputs],
            "completion_ids": [sample.token_ids for sample in samples],
            "logprobs": [
                [entry[token].logprob for token, entry in zip(s.token_ids, s.logprobs, strict=True)]
                for s in samples
            ],
        }

    def _pooled(self, inputs: list[Any], rank: int) -> tuple[list[Any], slice]:
        """The prompts of all the ranks that share this engine, and which of them are this one's."""
        config = self.llm.engine_config
        if not config.spans_processes:
            return inputs, slice(None)
        size = config.tensor_parallel_size
        by_rank = gather_object([inputs])[rank - rank % size :][:size]
        start = sum(map(len, by_rank[: rank % size]))
        return [prompt for part in by_rank for prompt in part], slice(start, start + len(inputs))

    def _wake(self, tag: str) -> None:
        if self.llm.is_sleeping():
            clear_device_cache()
            self.llm.wake_up([tag])

    def _params(self, trainer: Any) -> SamplingParams:
        args = trainer.args
        if args.use_vllm or trainer.tools:
            raise ValueError("use_vllm, tools and environments cannot be used with these rollouts")
        if args.generation_kwargs:
            raise ValueError("generation_kwargs are for transformers; give Rollouts the options")
        settings = dict(
            max_tokens=args.max_completion_length,
            temperature=args.temperature,
            top_p=args.top_p,
            top_k=args.top_k or 0,
            min_p=args.min_p or 0.0,
            repetition_penalty=args.repetition_penalty,
            stop_token_ids=list(trainer.eos_token_ids),
        )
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


def merged_weights(model: Any) -> Iterator[tuple[str, Any]]:
    """A PyTorch model's tensors for `load_weights`, one at a time, with any LoRA added in.

    The model is left as it is. If it is sharded, every rank must read this to the end.
    """
    if hasattr(model, "get_base_model"):
        if model.active_peft_config.peft_type != "LORA":
            raise ValueError(f"peft_type must be LORA, not {model.active_peft_config.peft_type}")
        model = model.get_base_model()
        table = model.get_input_embeddings()
        head = model.get_output_embeddings()
        adapted = hasattr(table, "lora_A") or hasattr(head, "lora_A")
        if model.config.tie_word_embeddings and (adapted or table.weight is not head.weight):
            raise ValueError("the adapter sets lm_head apart from the embedding that it is tied to")
    return _walk(model, "")


def _walk(module: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    if hasattr(module, "_fsdp_wrapped_module"):
        raise ValueError("FSDP 1 is not supported; set fsdp_version to 2")
    if hasattr(module, "lora_A"):
        yield from _merged(module, prefix)
    elif hasattr(module, "original_module"):  # PEFT's wrapper round a module trained in full
        copies = getattr(module, "modules_to_save", None)
        if copies is None:
            raise ValueError(f"{prefix[:-1]} has a kind of adapter that cannot be merged")
        active = (copies[name] for name in module.active_adapters if name in copies)
        yield from _walk(next(active, module.original_module), prefix)
    else:
        for name, parameter in module.named_parameters(recurse=False):
            with _gathered([parameter]):
                yield prefix + name, _whole(parameter)
        for name, child in module.named_children():
            yield from _walk(child, prefix if name in _WRAPPERS else f"{prefix}{name}.")


def _merged(layer: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    """Out of place: PEFT's own merge and unmerge would round the frozen weights at every step."""
    base = layer.get_base_layer()
    is_plain = not (layer.lora_variant or layer.lora_embedding_A or any(layer.lora_bias.values()))
    if not is_plain or type(base).__name__.removeprefix("FSDP") != "Linear":
        raise ValueError(f"{prefix[:-1]} must be plain LoRA on a linear layer, not quantized")
    with _gathered(list(layer.parameters())):
        weight = _whole(base.weight).float()
        for name in layer.active_adapters:
            if name in layer.lora_A and not (layer.disable_adapters or layer.merged):
                a, b = (_whole(side[name].weight).float() for side in (layer.lora_A, layer.lora_B))
                weight = weight.addmm(b, a, alpha=layer.scaling[name])
        yield f"{prefix}weight", weight
        if base.bias is not None:
            yield f"{prefix}bias", _whole(base.bias)


def _gathered(parameters: list[Any]) -> contextlib.AbstractContextManager[Any]:
    """DeepSpeed's ZeRO-3 leaves a parameter empty outside such a block."""
    if not any(hasattr(parameter, "ds_id") for parameter in parameters):
        return contextlib.nullcontext()
    import deepspeed

    return deepspeed.zero.GatheredParameters(parameters)


def _whole(parameter: Any) -> Any:
    tensor = parameter.detach()
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor
