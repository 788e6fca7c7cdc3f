#!/usr/bin/env bash
# Usage: examples/sums/swift.sh [FLAG...]
# GRPO with ms-swift on one GPU. It writes sums.jsonl and output/ in the current folder.
set -euo pipefail
here=$(dirname "$0")

python "$here/task.py" sums.jsonl
swift rlhf --rlhf_type grpo --dataset sums.jsonl --reward_funcs sums \
    --model "${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}" --use_hf true \
    --model_type llama --template chatml \
    --tuner_type lora --lora_dropout 0 --learning_rate 5e-4 --beta 0 --max_steps 25 \
    --per_device_train_batch_size 256 --gradient_accumulation_steps 1 --num_generations 8 \
    --max_completion_length 12 --temperature 1 --log_rollout_offpolicy_metrics true \
    --logging_steps 1 --save_strategy no --report_to none --dataloader_num_workers 0 \
    --use_vllm true --vllm_mode colocate --vllm_gpu_memory_utilization 0.3 \
    --vllm_max_model_len 256 --sleep_level 2 \
    --external_plugins "$(python -m jaxserve.integrations.swift)" "$here/swift_reward.py" "$@"
