"""The real `swift rlhf` command trains LoRA GRPO on a tiny Qwen2.5-VL, with images."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.engines import ROOMY
from tests.tiny import make_checkpoint

STEPS = 2
FLAGS = f"""
    --rlhf_type grpo --model_type qwen2_5_vl --template qwen2_5_vl --use_hf true --check_model false
    --dataset data.jsonl --reward_funcs probe --output_dir output --report_to none
    --save_strategy no --use_cpu true --torch_dtype float32 --bf16 false --fp16 false
    --dataloader_num_workers 0 --gradient_checkpointing false
    --tuner_type lora --lora_dropout 0 --freeze_vit false --learning_rate 1e-2 --max_steps {STEPS}
    --per_device_train_batch_size 4 --gradient_accumulation_steps 1 --num_generations 2
    --max_completion_length 6 --temperature 0.7 --top_k 20 --top_p 0.9 --beta 0
    --rollout_importance_sampling_mode token_truncate
    --use_vllm true --vllm_mode colocate --vllm_gpu_memory_utilization 0.3
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("model"), "qwen2_5_vl")


def write_data(folder):
    rng = np.random.default_rng(0)
    with (folder / "data.jsonl").open("w") as file:
        for index in range(8):
            image = folder / f"{index}.png"
            Image.fromarray(rng.integers(0, 256, (150, 300, 3), np.uint8)).save(image)
            messages = [{"role": "user", "content": "<image>What is in this picture?"}]
            print(json.dumps({"messages": messages, "images": [str(image)]}), file=file)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1])


@pytest.mark.parametrize("ranks, sleep_level", [(1, 1), (2, 2)])
def test_swift_trains_on_our_rollouts(ranks, sleep_level, model, tmp_path):
    write_data(tmp_path)
    plugin = subprocess.check_output(
        [sys.executable, "-m", "jaxserve.integrations.swift"], text=True
    )
    command = [Path(sys.executable).with_name("swift"), "rlhf", "--model", model, *FLAGS.split()]
    command += ["--external_plugins", plugin.strip(), Path(__file__).with_name("swift_probe.py")]
    command += ["--sleep_level", str(sleep_level), "--vllm_tensor_parallel_size", str(ranks)]
    command += ["--vllm_engine_kwargs", json.dumps(ROOMY), "--ddp_backend", "gloo"]
    environment = os.environ | dict(
        PYTHONPATH=str(Path(__file__).parents[2]),
        MAX_PIXELS=str(9 * 28 * 28),
        MASTER_ADDR="127.0.0.1",
        MASTER_PORT=free_port(),
        GLOO_SOCKET_IFNAME="lo",
        HF_HUB_OFFLINE="1",
        MODELSCOPE_CACHE=str(tmp_path / "cache"),
    )
    if ranks > 1:
        environment["NPROC_PER_NODE"] = str(ranks)
    subprocess.run(command, cwd=tmp_path, env=environment, check=True, timeout=900)

    by_rank = [
        [json.loads(line) for line in (tmp_path / f"rank-{rank}.jsonl").read_text().splitlines()]
        for rank in range(ranks)
    ]
    for steps in by_rank:
        assert len(steps) == STEPS
        # The adapter moved the logprobs by far more than the gap, so stale weights would show.
        assert steps[0]["moved"] < 1e-4 and steps[-1]["moved"] > 0.05
        # Every token that the group trained on is one that its engine drew.
        assert steps[-1]["generated"] == sum(step["tokens"] for rank in by_rank for step in rank)
        for step in steps:
            assert step["gap"] < 2e-3 and step["is_sleeping"]
            assert step["grids"] == [[1, 4, 8]] * 4, "MAX_PIXELS leaves 2 by 4 tokens"
            assert step["options"]["gpu_memory_utilization"] == 0.3
            assert step["options"]["tensor_parallel_size"] == ranks
    assert len({str(steps[0]["completions"]) for steps in by_rank}) == ranks
