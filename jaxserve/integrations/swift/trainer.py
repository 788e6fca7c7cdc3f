"""ms-swift's GRPO trainer. Its own code still decides when to wake, update, pool and sleep."""

from __future__ import annotations

import copy
from typing import Any

from swift.rlhf_trainers import GRPOTrainer, rollout_mixin

from jaxserve.integrations import colocated
from jaxserve.integrations.swift.engine import JaxserveEngine
from jaxserve.integrations.torch_weights import merged_weights


class JaxserveGRPOTrainer(GRPOTrainer):
    def _prepare_vllm(self) -> None:
        if not self.args.use_vllm or self.vllm_mode != "colocate":
            raise ValueError("jaxserve's plug-in needs --use_vllm true --vllm_mode colocate")
        # ms-swift asks these before it builds an engine, and before it trusts its logprobs.
        rollout_mixin.is_vllm_available = lambda: True
        rollout_mixin.check_vllm_version_ge = lambda version: True
        super()._prepare_vllm()

    def _prepare_vllm_engine(self) -> JaxserveEngine:
        args = self.args
        size = self.vllm_tensor_parallel_size
        batch = args.per_device_train_batch_size * args.steps_per_generation * size
        options = dict(
            dtype=self.model.model_info.torch_dtype,
            tensor_parallel_size=size,
            gpu_memory_utilization=self.vllm_gpu_memory_utilization,
            max_num_seqs=args.vllm_max_num_seqs or batch,
            max_model_len=args.vllm_max_model_len,
            enable_prefix_caching=args.vllm_enable_prefix_caching,
            enable_sleep_mode=args.sleep_level > 0,
            limit_mm_per_prompt=args.vllm_limit_mm_per_prompt or None,
            mm_processor_kwargs=_largest_picture(self.model.config),
        )
        options |= args.vllm_engine_kwargs or {}
        llm = colocated.build(self.model.model_dir, self.accelerator, **options)
        if not args.sleep_level:
            llm.wake_up()
        template = copy.copy(self.template)
        template.padding_free = False
        template.sequence_parallel_size = 1
        return JaxserveEngine(llm, template)

    def _move_model_to_vllm(self, skip_async_check: bool = False) -> None:
        self.engine.llm.load_weights(merged_weights(self.accelerator.unwrap_model(self.model)))


def _largest_picture(config: Any) -> dict[str, int] | None:
    """For the memory plan. ms-swift resizes Qwen's pictures itself, as MAX_PIXELS tells it."""
    qwens = "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"
    if config.model_type not in qwens:
        return None
    from qwen_vl_utils import vision_process

    tower = config.vision_config
    tokens = max(vision_process.IMAGE_MAX_TOKEN_NUM, vision_process.VIDEO_MAX_TOKEN_NUM)
    return {"max_pixels": tokens * (tower.patch_size * tower.spatial_merge_size) ** 2}
