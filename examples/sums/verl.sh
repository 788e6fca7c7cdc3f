#!/usr/bin/env bash
# Usage: examples/sums/verl.sh [SETTING...]
# GRPO with veRL on one GPU, without FlashAttention. It writes sums.jsonl and outputs/ in the
# current folder. veRL's trainer also needs: pip install TransferQueue cachetools
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)

python "$here/task.py" sums.jsonl --verl
python -m verl.trainer.main_ppo algorithm.adv_estimator=grpo \
    data.train_files="$PWD/sums.jsonl" data.val_files="$PWD/sums.jsonl" data.train_batch_size=32 \
    data.max_prompt_length=64 data.max_response_length=12 data.dataloader_num_workers=0 \
    reward.custom_reward_function.path="$here/task.py" \
    actor_rollout_ref.model.path="${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}" \
    actor_rollout_ref.model.use_remove_padding=False \
    actor_rollout_ref.model.use_fused_kernels=True \
    +actor_rollout_ref.model.override_config.attn_implementation=sdpa \
    actor_rollout_ref.actor.strategy=fsdp2 actor_rollout_ref.actor.optim.lr=2e-5 \
    actor_rollout_ref.actor.fsdp_config.use_torch_compile=False \
    actor_rollout_ref.actor.ppo_mini_batch_size=32 \
    actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=256 \
    actor_rollout_ref.rollout.name=jaxserve actor_rollout_ref.rollout.n=8 \
    actor_rollout_ref.rollout.tensor_model_parallel_size=1 \
    actor_rollout_ref.rollout.gpu_memory_utilization=0.3 \
    actor_rollout_ref.rollout.max_num_seqs=256 \
    actor_rollout_ref.rollout.max_num_batched_tokens=2048 \
    actor_rollout_ref.rollout.calculate_log_probs=True \
    actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=256 \
    actor_rollout_ref.rollout.agent.num_workers=2 reward.num_workers=1 \
    transfer_queue.backend.SimpleStorage.num_data_storage_units=1 \
    trainer.n_gpus_per_node=1 trainer.total_training_steps=25 trainer.val_before_train=False \
    'trainer.logger=[console]' "$@"
