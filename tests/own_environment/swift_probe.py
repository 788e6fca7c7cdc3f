"""A user's plug-in for `test_swift.py`: a reward, which also records what the trainer is doing."""

import json
import os
from pathlib import Path

import torch
from swift.rewards import ORM, orms
from swift.rlhf_trainers import GRPOTrainer, rollout_mixin, utils
from swift.template.templates.qwen import Qwen2VLTemplate

from tests.tiny import SPECIAL_TOKENS

_score = GRPOTrainer._postprocess_batch


class LongText(ORM):
    def __call__(self, completions, **_):
        return [sum(map(ord, text)) % 100 / 100 for text in completions]


def record(trainer, samples, batches):
    _score(trainer, samples, batches)
    llm = trainer.engine.llm
    (batch,) = batches
    grpo = batch["grpo_batch"]
    gap = (grpo.old_per_token_logps - grpo.rollout_per_token_logps)[grpo.completion_mask.bool()]
    with torch.no_grad(), trainer.model.disable_adapter():
        base, _ = trainer._get_per_token_logps_and_entropies(
            trainer.model, batch["model_inputs"], grpo
        )
    line = dict(
        gap=gap.abs().max().item(),
        moved=(grpo.old_per_token_logps - base)[grpo.completion_mask.bool()].abs().max().item(),
        tokens=gap.numel(),
        generated=llm.stats().generated_tokens,
        completions=[sample.response_token_ids for sample in samples],
        grids=batch["model_inputs"]["image_grid_thw"].tolist(),
        is_sleeping=llm.is_sleeping(),
        options=vars(llm.engine_config),
    )
    with Path(f"rank-{os.environ.get('RANK', 0)}.jsonl").open("a") as file:
        print(json.dumps(line), file=file)


# With sleep on, ms-swift asks PyTorch for figures that only a GPU has.
rollout_mixin.aggressive_empty_cache = utils.aggressive_empty_cache = lambda: None
# The template has the published model's id written into it.
Qwen2VLTemplate.image_token_id = SPECIAL_TOKENS.index("<|image_pad|>")
orms["probe"] = LongText
GRPOTrainer._postprocess_batch = record
