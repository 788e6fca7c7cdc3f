"""One process for each device, as real processes on loopback."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from jaxserve import LLM, AsyncLLM
from jaxserve.models.weights.checkpoint import Checkpoint
from tests.parallel import rank
from tests.tiny import make_checkpoint

ROOT = Path(__file__).parents[2]
LAUNCHED = dict(distributed_executor_backend="external_launcher", devices="cpu")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return str(probe.getsockname()[1])


@pytest.fixture(scope="module")
def new(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("new"), seed=1)


@pytest.mark.wide
def test_two_groups_of_two_match_one_process(tiny_checkpoint, new, tmp_path):
    torchrun = "-m torch.distributed.run --nproc-per-node 4 --local-addr 127.0.0.1"
    master = f"--master-addr 127.0.0.1 --master-port {free_port()}"
    script = "-m", "tests.parallel.rank", "train", tiny_checkpoint, new, tmp_path
    subprocess.run(
        [sys.executable, *torchrun.split(), *master.split(), *script],
        env=os.environ | dict(TEST_PORT=free_port(), TEST_TIMEOUT="300"),
        cwd=ROOT,
        check=True,
        timeout=900,
    )
    found = [json.loads((tmp_path / f"{number}.json").read_text()) for number in range(4)]
    assert found[0] == found[1] and found[2] == found[3]
    assert found[0]["unseeded"]["tokens"] != found[2]["unseeded"]["tokens"]
    assert found[0]["preemptions"] > 0
    assert "rank 1 has other prompts, parameters" in found[0]["error"]
    assert "rank 3 has slept, reset its cache" in found[2]["error"]
    assert "add_request does not work with distributed_executor_backend" in found[0]["refusal"]
    saved = dict(Checkpoint.open(tmp_path / "saved").tensors())
    np.testing.assert_equal(saved, load_file(new / "model.safetensors"))

    with LLM(tiny_checkpoint, **rank.OPTIONS) as alone:
        for group in range(2):
            alone.load_weights(tiny_checkpoint)
            expected = rank.train(alone, group, new)
            for ours, theirs in zip(found[2 * group]["seeded"], expected, strict=True):
                assert ours["tokens"] == theirs["tokens"]
                np.testing.assert_allclose(ours["logprobs"], theirs["logprobs"], atol=1e-3)


@pytest.fixture
def start(tiny_checkpoint, tmp_path):
    """Starts ranks by hand, since torchrun would itself stop them all when one fails."""
    port, started = free_port(), []

    def start(number, world, timeout):
        variables = dict(RANK=number, LOCAL_RANK=number, WORLD_SIZE=world, LOCAL_WORLD_SIZE=world)
        variables |= dict(TEST_PORT=port, TEST_TIMEOUT=timeout)
        command = [
            sys.executable,
            "-m",
            "tests.parallel.rank",
            "die",
            tiny_checkpoint,
            "",
            tmp_path,
        ]
        environment = os.environ | {name: str(value) for name, value in variables.items()}
        started.append(
            subprocess.Popen(command, env=environment, cwd=ROOT, stderr=subprocess.PIPE, text=True)
        )
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def test_a_rank_killed_in_mid_rollout_is_an_error_for_the_other(start):
    survivor, victim = start(0, 2, timeout=120), start(1, 2, timeout=120)
    victim.communicate(timeout=300)
    assert victim.returncode == -9
    _, errors = survivor.communicate(timeout=120)
    assert survivor.returncode == 1 and "waiting for the group to finish a step" in errors


def test_a_missing_rank_is_an_error(start):
    alone = start(0, 2, timeout=1)
    _, errors = alone.communicate(timeout=300)
    assert alone.returncode == 1
    assert "distributed_timeout_seconds=1 of waiting for all 2 ranks to connect" in errors


def test_a_launch_that_cannot_work_is_refused(tiny_checkpoint, monkeypatch):
    def refused(message, engine=LLM, **options):
        with pytest.raises(ValueError, match=message):
            engine(tiny_checkpoint, **LAUNCHED | dict(tensor_parallel_size=2) | options)

    refused("must be one of external_launcher", distributed_executor_backend="ray")
    refused("works with LLM only", AsyncLLM)
    refused("this rank's GPU", devices=[0, 1])
    monkeypatch.delenv("RANK", raising=False)
    refused("needs the variable RANK")
    for name, value in dict(RANK=0, LOCAL_RANK=0, WORLD_SIZE=3).items():
        monkeypatch.setenv(name, str(value))
    refused("must divide the number of ranks, 3")
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        refused("set distributed_port", distributed_port=taken.getsockname()[1])


def test_groups_of_one_need_no_rendezvous(tiny_checkpoint, monkeypatch):
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    with LLM(tiny_checkpoint, **rank.OPTIONS | LAUNCHED) as llm:
        assert len(rank.rollouts(llm, 0, seed=0)["tokens"]) == 8
