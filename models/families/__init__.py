"""From a checkpoint's config.json to its `ModelConfig`, with one file for each family.

The JSON is read here rather than by transformers, whose model classes take seconds to import.
"""

import dataclasses
import re
from collections.abc import Callable
from typing import NamedTuple

from jaxserve.models.families import (
    gemma,
    llama,
    mistral,
    qwen,
    qwen3_5,
    qwen3_moe,
    qwen3_vl,
    qwen_vl,
    smolvlm,
)
from jaxserve.models.families.common import Json
from jaxserve.models.families.fields import CONFIG
from jaxserve.models.spec import ModelConfig
from jaxserve.settings_files import checked


class Family(NamedTuple):
    model_type: str
    read: Callable[[Json], ModelConfig]


FAMILIES = {
    "LlamaForCausalLM": Family("llama", llama.read),
    "MistralForCausalLM": Family("mistral", mistral.read),
    "Qwen2ForCausalLM": Family("qwen2", qwen.read_qwen2),
    "Qwen3ForCausalLM": Family("qwen3", qwen.read_qwen3),
    "Qwen3MoeForCausalLM": Family("qwen3_moe", qwen3_moe.read),
    "Gemma3ForCausalLM": Family("gemma3_text", gemma.read),
    "Gemma3ForConditionalGeneration": Family("gemma3", gemma.read_without_tower),
    "Qwen2VLForConditionalGeneration": Family("qwen2_vl", qwen_vl.read_qwen2_vl),
    "Qwen2_5_VLForConditionalGeneration": Family("qwen2_5_vl", qwen_vl.read_qwen2_5_vl),
    "Qwen3VLForConditionalGeneration": Family("qwen3_vl", qwen3_vl.read),
    "Qwen3VLMoeForConditionalGeneration": Family("qwen3_vl_moe", qwen3_moe.read_vl),
    "Qwen3_5ForCausalLM": Family("qwen3_5_text", qwen3_5.read),
    "Qwen3_5ForConditionalGeneration": Family("qwen3_5", qwen3_5.read_vl),
    "Qwen3_5MoeForCausalLM": Family("qwen3_5_moe_text", qwen3_5.read_moe),
    "Qwen3_5MoeForConditionalGeneration": Family("qwen3_5_moe", qwen3_5.read_moe_vl),
    "Idefics3ForConditionalGeneration": Family("idefics3", smolvlm.read),
}
_GENERATING = re.compile("CausalLM|ConditionalGeneration|OptimizedModule")


def read_config(config: Json, generation: Json | None = None) -> ModelConfig:
    """Resolves the contents of config.json, with the end tokens of generation_config.json."""
    config = checked(config, CONFIG)
    architecture = _architecture(config)
    model = FAMILIES[architecture].read({**config, "architectures": [architecture]})
    eos_token_ids = _eos_token_ids(generation or {}, config, config.get("text_config") or {})
    return dataclasses.replace(model, eos_token_ids=eos_token_ids)


def _architecture(config: Json) -> str:
    model_type = config.get("model_type")
    named = config.get("architectures") or []
    for name in named:
        if name in FAMILIES:
            return name
    # Trainers save their wrapper's class, such as FSDPLlamaForCausalLM, and transformers goes by
    # `model_type`. A class with another head, or with code of its own, computes something else.
    is_wrapper = any(map(_GENERATING.search, named)) and not config.get("auto_map")
    if is_wrapper or not named:
        for name, family in FAMILIES.items():
            if family.model_type == model_type:
                return name
    raise ValueError(
        f"architectures={named} (model_type={model_type!r}) is not supported; "
        f"use one of {', '.join(FAMILIES)}"
    )


def _eos_token_ids(*sources: Json) -> tuple[int, ...]:
    ids: list[int] = []
    for source in sources:
        named = source.get("eos_token_id")
        if isinstance(named, int):
            ids.append(named)
        elif named:
            ids.extend(named)
    return tuple(dict.fromkeys(ids))
