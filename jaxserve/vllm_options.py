"""The options that vLLM has and jaxserve has not. Nothing past this module sees them.

Each is dropped because it asks for nothing, put in our own words, or refused with its counterpart.
"""

from __future__ import annotations

import difflib
import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

MAX_BATCHED_TOKENS = 16384


class Foreign(NamedTuple):
    """One of vLLM's options. None is accepted for all of them."""

    kind: type  # of its flag's value
    neutral: tuple[Any, ...] | None = None  # the values that ask for nothing; None is any value
    advice: str = ""  # what a refusal of any other value suggests


_SERVER_FLAG = "it is a flag of `jaxserve serve`"

ENGINE: dict[str, Foreign] = {
    # These tune parts of vLLM that have no equal here, and leave the outputs as they are.
    "enforce_eager": Foreign(bool),
    "swap_space": Foreign(float),
    "disable_log_stats": Foreign(bool),
    "disable_log_requests": Foreign(bool),
    "trust_remote_code": Foreign(bool),
    "enable_chunked_prefill": Foreign(bool),
    "disable_custom_all_reduce": Foreign(bool),
    "disable_mm_preprocessor_cache": Foreign(bool),
    "mm_processor_cache_gb": Foreign(float),
    "max_seq_len_to_capture": Foreign(int),
    "compilation_config": Foreign(dict),
    "use_tqdm_on_load": Foreign(bool),
    "model_impl": Foreign(str, ("auto", "vllm", "transformers"), "the models are jaxserve's own"),
    "fully_sharded_loras": Foreign(bool),
    "lora_dtype": Foreign(str, ("auto",), "adapters have the model's dtype"),
    "enable_tower_connector_lora": Foreign(bool, (False,), "use merge_lora"),
    "calculate_kv_scales": Foreign(bool, (False,), "FP8 pages have no scales"),
    "pipeline_parallel_size": Foreign(int, (1,), "use tensor_parallel_size"),
    "data_parallel_size": Foreign(int, (1,), "build an engine for each GPU, or serve --replicas"),
    "enable_expert_parallel": Foreign(bool, (False,), "use tensor_parallel_size"),
    "cpu_offload_gb": Foreign(float, (0,), "use tensor_parallel_size, or sleep between uses"),
    "tokenizer_mode": Foreign(str, ("auto", "hf"), "name another tokenizer with tokenizer"),
    "task": Foreign(str, ("auto", "generate"), "jaxserve only generates and scores"),
    "runner": Foreign(str, ("auto", "generate"), "jaxserve only generates and scores"),
    "scheduling_policy": Foreign(str, ("fcfs",), "requests are served in order of arrival"),
    "enable_prompt_embeds": Foreign(bool, (False,), "give text, token ids or images"),
    "worker_extension_cls": Foreign(str, ("",), "the engine is in this process; use load_weights"),
    "weight_transfer_config": Foreign(dict, (), "use load_weights, or POST /load_weights"),
    "attention_backend": Foreign(str, (), "use attention_kernel"),
    "logits_processors": Foreign(dict, ([],), "use SamplingParams.logits_processors"),
    "generation_config": Foreign(str, ("auto",), "give each request its SamplingParams"),
    "override_generation_config": Foreign(dict, ({},), "give each request its SamplingParams"),
    "allowed_local_media_path": Foreign(str, ("",), "open the images, and pass them in"),
    "allowed_media_domains": Foreign(str, (), _SERVER_FLAG),
    "served_model_name": Foreign(str, (), _SERVER_FLAG),
    "enable_log_requests": Foreign(bool, (False,), _SERVER_FLAG),
    "chat_template": Foreign(str, (), "give it to chat"),
    "device_ids": Foreign(dict, (), "use devices"),
    "device": Foreign(str, ("auto",), 'give "cpu", "cuda" or "cuda:N"'),
}

SAMPLING: dict[str, Foreign] = {
    "best_of": Foreign(int, (1,), "ask for n samples, and choose by cumulative_logprob"),
    "use_beam_search": Foreign(bool, (False,), "call beam_search"),
    "guided_decoding": Foreign(dict, (), "use structured_outputs"),
    "extra_args": Foreign(dict, ({},), "bind them into your logits_processors"),
    "logprob_token_ids": Foreign(dict, (), "use logprobs, or score_continuations"),
    "skip_reading_prefix_cache": Foreign(bool, (False,), "give the prompt a cache_salt"),
    "flat_logprobs": Foreign(bool, (False,), "read Logprobs.values"),
    "skip_clone": Foreign(bool),
}

# Of `generate`, `chat` and `add_request`.
CALL: dict[str, Foreign] = {
    "priority": Foreign(int, (0,), "requests are served in order of arrival"),
    "arrival_time": Foreign(float, (), "a request arrives when it is added"),
    "trace_headers": Foreign(dict, ({},), "there is no tracing"),
    "data_parallel_rank": Foreign(int, (0,), "build an engine for each GPU"),
    "chat_template_content_format": Foreign(str, ("auto",), "it is found from the template"),
    "mm_processor_kwargs": Foreign(dict, ({},), "put them in the prompt's dict"),
    "prompt_token_ids": Foreign(dict, (), "give the ids as the prompts"),
}

# vLLM's values for options that we have too, where they mean our default.
_DEFAULTS: dict[str, tuple[Any, ...]] = {
    "load_format": ("safetensors", "hf"),
    "distributed_executor_backend": ("mp", "uni"),
    "max_model_len": (-1,),
    "reasoning_parser": ("",),
    "hf_token": (True,),
}


def sort_out(
    options: Mapping[str, Any], own: Collection[str], foreign: Mapping[str, Foreign]
) -> tuple[dict[str, Any], list[str]]:
    """The options that are our `own`, and a refusal for each other one that asks for something."""
    kept = {}
    refusals = []
    for name, value in options.items():
        if name in own:
            kept[name] = value
        elif name not in foreign:
            close = difflib.get_close_matches(name, own, n=1, cutoff=0.75)
            hint = f"; did you mean {close[0]}?" if close else ""
            refusals.append(f"{name} is not an option of jaxserve{hint}")
        elif not _asks_for_nothing(value, foreign[name]):
            refusals.append(f"{name}={value!r:.60} is not supported; {foreign[name].advice}")
    return kept, refusals


def engine_options(
    options: Mapping[str, Any], own: Collection[str]
) -> tuple[dict[str, Any], list[str]]:
    """As `sort_out`, with vLLM's values in our words. What means the default is left out."""
    given = {name: value for name, value in options.items() if not _means_default(name, value)}
    devices = _devices(given.get("device"))
    if devices is not None:
        del given["device"]
    kept, refusals = sort_out(given, own, ENGINE)
    if devices is not None:
        if kept.get("devices") is not None:
            refusals.append("give device or devices, not both")
        kept["devices"] = devices
    return kept, refusals


def call_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of `SamplingParams` that the further arguments of a call set."""
    given = dict(options)
    priorities = given.get("priority")
    if isinstance(priorities, list) and not any(priorities):
        del given["priority"]
    tokenization = given.pop("tokenization_kwargs", None) or {}
    if not isinstance(tokenization, Mapping):
        raise ValueError(f"tokenization_kwargs must be a dict; got {tokenization!r:.60}")
    _, refusals = sort_out(given, (), CALL)
    fields, others = sort_out(tokenization, ["truncate_prompt_tokens"], {})
    refusals += [f"tokenization_kwargs: {refusal}" for refusal in others]
    if refusals:
        raise ValueError("\n".join(refusals))
    return {name: value for name, value in fields.items() if value is not None}


def _asks_for_nothing(value: Any, option: Foreign) -> bool:
    return value is None or option.neutral is None or _is_among(value, option.neutral)


def _is_among(value: Any, values: tuple[Any, ...]) -> bool:
    # An array has no truth value to compare by.
    return not getattr(value, "ndim", 0) and value in values


def _means_default(name: str, value: Any) -> bool:
    if name == "max_num_batched_tokens":
        # It is an upper bound, and no step of ours is larger than this anyway.
        return isinstance(value, int) and value > MAX_BATCHED_TOKENS
    return _is_among(value, _DEFAULTS.get(name, ()))


def _devices(device: Any) -> str | list[int] | None:
    """`devices` for PyTorch's name of a device, if it is one."""
    name = str(device)
    numbered = re.fullmatch(r"cuda:([0-9]+)", name)
    if numbered:
        return [int(numbered[1])]
    return {"cpu": "cpu", "cuda": "gpu"}.get(name)
