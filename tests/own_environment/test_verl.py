"""veRL's own command trains on our rollouts, on a CPU platform that this test gives it."""

import asyncio
import contextlib
import json
import os
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest

from tests.engines import ROOMY
from tests.parallel import isolated
from tests.tiny import make_checkpoint, reference_logprobs, reference_model

ROOT = Path(__file__).parents[2]
QUESTIONS = ["Hello world!", "The capital of France is", "one, two, three", "What is this?"]
STEPS = 2
SETTINGS = f"""
    algorithm.adv_estimator=grpo
    data.train_batch_size=4 data.max_prompt_length=64 data.max_response_length=6
    data.dataloader_num_workers=0
    reward.custom_reward_function.path={Path(__file__).with_name("verl_on_cpu.py")}
    reward.custom_reward_function.name=reward reward.num_workers=1
    trainer.n_gpus_per_node=1 trainer.total_training_steps={STEPS} trainer.logger=[file]
    trainer.val_before_train=False trainer.device=cpu
    transfer_queue.backend.SimpleStorage.num_data_storage_units=1
    ray_kwargs.ray_init.num_cpus=16 +ray_kwargs.ray_init.num_gpus=1
    +ray_kwargs.ray_init.include_dashboard=False +ray_kwargs.ray_init.address=local
    +ray_kwargs.ray_init._node_ip_address=127.0.0.1
"""
WORKERS = """
    model.use_remove_padding=False model.enable_gradient_checkpointing=False
    +model.override_config.attn_implementation=eager
    actor.strategy=fsdp2 actor.use_torch_compile=False actor.fsdp_config.use_torch_compile=False
    +actor.fsdp_config.mixed_precision.param_dtype=fp32
    actor.optim.lr=1e-2 actor.ppo_mini_batch_size=4 actor.ppo_micro_batch_size_per_gpu=8
    rollout.name=jaxserve rollout.n=2 rollout.tensor_model_parallel_size=1 rollout.dtype=float32
    rollout.temperature=0.7 rollout.top_k=20 rollout.top_p=0.9 rollout.calculate_log_probs=True
    rollout.log_prob_micro_batch_size_per_gpu=8 rollout.agent.num_workers=1
    rollout.max_num_seqs=64 rollout.max_num_batched_tokens=64
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("model"), "qwen2")


def test_verl_trains_on_our_rollouts(model, tmp_path):
    import pandas

    if subprocess.run(isolated.COMMAND, cwd=ROOT).returncode:
        pytest.skip("Ray runs only in a network namespace that has nothing but loopback")
    rows = [
        dict(
            prompt=[{"role": "user", "content": question}],
            data_source="questions",
            reward_model={"ground_truth": ""},
        )
        for question in QUESTIONS * STEPS
    ]
    data = tmp_path / "data.parquet"
    pandas.DataFrame(rows).to_parquet(data)
    command = [*isolated.COMMAND, "verl.trainer.main_ppo", *SETTINGS.split()]
    for setting in [*WORKERS.split(), f"model.path={model}"]:
        sign = "+" * setting.startswith("+")
        command.append(f"{sign}actor_rollout_ref.{setting.lstrip('+')}")
    command += [f"data.train_files={data}", f"data.val_files={data}"]
    environment = os.environ | dict(
        PYTHONPATH=str(ROOT),
        VERL_USE_EXTERNAL_MODULES="tests.own_environment.verl_on_cpu",
        VERL_PLATFORM="cpu",
        VERL_ENGINE_DEVICE="cuda",
        VERL_FILE_LOGGER_PATH=str(tmp_path / "steps.jsonl"),
        RAY_USAGE_STATS_ENABLED="0",
        WANDB_MODE="disabled",
        HF_HUB_OFFLINE="1",
        GLOO_SOCKET_IFNAME="lo",
        TORCHDYNAMO_DISABLE="1",
    )
    with subprocess.Popen(command, cwd=tmp_path, env=environment, start_new_session=True) as job:
        try:
            assert job.wait(timeout=900) == 0
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)
    lines = (tmp_path / "steps.jsonl").read_text().splitlines()
    steps = [json.loads(line)["data"] for line in lines]
    assert len(steps) == STEPS
    for step in steps:
        # The engine starts without weights, and drops them in every sleep.
        assert step["training/rollout_probs_diff_valid"] == 1
        assert step["training/rollout_probs_diff_max"] < 1e-3
        assert step["actor/grad_norm"] > 0.1


def configs(model, **settings):
    from verl.workers.config import HFModelConfig, RolloutConfig

    settings = dict(dtype="float32", tensor_model_parallel_size=1, response_length=4) | settings
    return RolloutConfig(name="jaxserve", **settings), HFModelConfig(path=str(model))


def test_the_server_takes_bad_words_and_holds_requests_during_an_update(model):
    from jaxserve.integrations.verl.server import Server

    prompt = np.array([[40, 41, 42]])
    best = int(reference_logprobs(model, prompt[0])[-1].argmax())
    server = Server(*configs(model, engine_kwargs={"jaxserve": ROOMY}), 0, True, "cpu")
    bits = {name: x.numpy().view("u4") for name, x in reference_model(model).state_dict().items()}
    greedy = dict(temperature=0, logprobs=True)

    async def run():
        await server.start()
        await server.abort_all_requests(reject_request=True)
        assert (await server.generate(prompt, greedy, "late")).stop_reason == "aborted"

        await server.abort_all_requests()
        waiting = asyncio.create_task(server.generate(prompt, greedy, "early"))
        await server.release_kv_cache()
        await server.load_weights(bits, "float32")
        await server.set_global_steps(7)
        await server.resume_kv_cache()
        assert not waiting.done()
        await server.resume_generation()
        output = await waiting
        assert output.token_ids[0] == best and len(output.log_probs) == 4
        assert output.extra_fields["global_steps"] == 7

        word = server.llm.codec.decode([best])
        assert server.llm.codec.encode(word) == [best]
        asked = await server.generate(prompt, greedy | {"bad_words": [word]}, "asked")
        server.sampling = {"bad_words": [word]}
        configured = await server.generate(prompt, greedy, "configured")
        assert best not in asked.token_ids and asked.token_ids == configured.token_ids

    with server.llm:
        asyncio.run(run())


def test_the_routing_reaches_verl_s_batch(tmp_path):
    import torch
    from verl.experimental.agent_loop.agent_loop import AgentLoopMetrics, AgentLoopOutput

    from jaxserve.integrations.verl.server import Server

    model = make_checkpoint(tmp_path, "qwen3_moe", mlp_only_layers=[])
    options = dict(enable_rollout_routing_replay=True, engine_kwargs={"jaxserve": ROOMY})
    server = Server(*configs(model, load_format="auto", **options), 0, True, "cpu")
    prompt = list(range(40, 60))

    async def run():
        whole = await server.generate(prompt, {}, "whole")
        generated = (await server.llm.stats()).generated_tokens
        endless = dict(max_tokens=1000, ignore_eos=True)
        running = asyncio.create_task(server.generate(prompt, endless, "cut short"))
        while (await server.llm.stats()).generated_tokens == generated:
            await asyncio.sleep(0)
        await server.abort_all_requests()  # as before an update, with partial rollouts
        return whole, await running

    with server.llm:
        outputs = asyncio.run(run())
    assert [output.stop_reason for output in outputs] == ["completed", "aborted"]
    for output in outputs:
        batch = AgentLoopOutput(
            prompt_ids=prompt,
            response_ids=output.token_ids,
            response_mask=[1] * len(output.token_ids),
            routed_experts=output.routed_experts,
            metrics=AgentLoopMetrics(),
        ).as_dict()
        ids = torch.tensor([prompt + output.token_ids])
        logits = reference_model(model)(ids, output_router_logits=True).router_logits
        expected = torch.stack(logits, dim=1).topk(2).indices
        np.testing.assert_array_equal(batch["routed_experts"][:-1], expected[:-1])


def test_what_cannot_be_honoured_is_refused(model):
    from verl.workers.rollout.base import get_rollout_class
    from verl.workers.rollout.replica import get_rollout_replica_class

    replica = get_rollout_replica_class("jaxserve")
    unsupported = configs(model, data_parallel_size=2, quantization="fp8")
    with pytest.raises(ValueError, match=r"data_parallel_size, rollout\.quantization"):
        asyncio.run(replica(0, *unsupported).launch_servers())
    config, model_config = configs(model)
    model_config.lora["rank"] = 4
    with pytest.raises(ValueError, match=r"lora\.merge=True"):
        get_rollout_class("jaxserve")(config, model_config, None)
