"""GRPO with TRL on one GPU: trl_grpo.py [MODEL]. It writes output/ in the current folder."""

import sys

from datasets import Dataset
from task import MODEL, compute_score, sums
from trl import GRPOConfig, GRPOTrainer

from jaxserve.integrations.trl import use_jaxserve


def reward(completions, total, **_):
    texts = [message["content"] for (message,) in completions]
    return [compute_score(*pair) for pair in zip(texts, total, strict=True)]


use_jaxserve()
config = GRPOConfig(
    "output",
    learning_rate=2e-5,
    lr_scheduler_type="constant",
    max_steps=25,
    per_device_train_batch_size=256,
    num_generations=8,
    max_completion_length=12,
    logging_steps=1,
    save_strategy="no",
    report_to="none",
    use_vllm=True,
    vllm_gpu_memory_utilization=0.3,
    vllm_max_model_length=256,
    vllm_enable_sleep_mode=True,
)
model = sys.argv[1] if sys.argv[1:] else MODEL
data = Dataset.from_list([dict(prompt=chat, total=total) for chat, total in sums()])
GRPOTrainer(model, reward_funcs=reward, args=config, train_dataset=data).train()
