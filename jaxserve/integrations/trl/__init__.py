"""TRL's trainers on jaxserve: call `use_jaxserve()`, then train with `use_vllm=True`."""

from __future__ import annotations

import functools
from typing import Any

from jaxserve.integrations.torch_weights import merged_weights
from jaxserve.integrations.trl.rollouts import Rollouts

__all__ = ["Rollouts", "merged_weights", "use_jaxserve"]


def use_jaxserve(**engine_options: Any) -> None:
    """Makes `use_vllm=True` mean jaxserve, in GRPO, RLOO and distillation trainers built later.

    `engine_options` go to a colocated `LLM`, and replace those that the trainer's config implies.
    """
    from trl.trainer import distillation_trainer, grpo_trainer, rloo_trainer

    from jaxserve.integrations.trl.generation import generation

    for module in (distillation_trainer, grpo_trainer, rloo_trainer):
        module.VLLMGeneration = functools.partial(generation, engine_options)
    for module in (distillation_trainer, grpo_trainer):
        module.is_vllm_available = lambda min_version=None: True
