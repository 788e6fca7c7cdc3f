"""The engine in a process that belongs to someone else."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from jaxserve import LLM
from jaxserve.runtime import runner
from jaxserve.runtime.devices import cuda
from jaxserve.runtime.devices import mesh as devices
from tests.engines import id_prompt
from tests.tiny import reference_logprobs

ROOT = Path(__file__).parents[2]
LAUNCHED = """
import os, signal, sys
import jaxserve
assert "jax" not in sys.modules and "torch" not in sys.modules
from tests.engines import ROOMY, id_prompt

def answer():
    params = jaxserve.SamplingParams(temperature=0, max_tokens=1, logprobs=0)
    return llm.generate(id_prompt(40), params, use_tqdm=False)[0].outputs[0].cumulative_logprob

def in_a_child(action):
    if (child := os.fork()) == 0:
        signal.alarm(60)
        try:
            action()
        except jaxserve.EngineError as error:
            os._exit(3 if "spawn" in str(error) else 4)
        os._exit(0)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

LLM, environment = jaxserve.LLM, dict(os.environ)
llm = LLM(sys.argv[1], skip_tokenizer_init=True, **ROOMY)
assert dict(os.environ) == environment and "torch" not in sys.modules
answer()
actions = answer, llm.sleep, lambda: LLM(sys.argv[1]), lambda: None
assert [in_a_child(action) for action in actions] == [3, 3, 3, 0]
print(answer())
"""


def expected(folder):
    return float(reference_logprobs(folder, id_prompt(40)["prompt_token_ids"])[-1].max())


def python(*arguments, **environment):
    environment = os.environ | {"JAX_PLATFORMS": "cpu"} | environment
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(
        command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_launcher_s_variables_mean_nothing_and_a_forked_child_is_refused(old):
    with socket.create_server(("127.0.0.1", 0)) as master:
        launcher = dict(RANK="3", LOCAL_RANK="3", WORLD_SIZE="8", MASTER_ADDR="127.0.0.1")
        launcher |= dict(MASTER_PORT=str(master.getsockname()[1]))
        printed = python("-c", LAUNCHED, old, TORCHELASTIC_USE_AGENT_STORE="True", **launcher)
        master.setblocking(False)
        with pytest.raises(BlockingIOError):
            master.accept()
    assert float(printed) == pytest.approx(expected(old), abs=1e-3)


def test_torchrun_ranks_build_engines_and_keep_their_all_reduce(old, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launch = (
        f"--nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port} --local-addr 127.0.0.1"
    )
    arguments = *launch.split(), "-m", "tests.trainer.rank", old, tmp_path
    python("-m", "torch.distributed.run", *arguments, GLOO_SOCKET_IFNAME="lo")
    one = expected(old)
    for rank in range(2):
        found = json.loads((tmp_path / f"{rank}.json").read_text())
        assert found == dict(sums=pytest.approx([one, 2 * one, 2, 2 * one], abs=2e-3), children=0)


def test_a_missing_gpu_is_an_error(old):
    with pytest.raises(ValueError, match=r"devices=\(99,\)"):
        LLM(old, devices=[99])


@pytest.mark.parametrize("asked, visible", [([2], "2"), ("gpu", "all")])
def test_jax_is_shown_only_the_cards_asked_for(monkeypatch, asked, visible):
    class Gpu:
        local_hardware_id = 2

    def local_devices(backend):
        seen.update(os.environ, **jax.config.values)
        return [Gpu]

    seen, before = {}, dict(jax.config.values)
    monkeypatch.delenv("XLA_PYTHON_CLIENT_ALLOCATOR", raising=False)
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "the caller's")
    monkeypatch.setattr(jax, "local_devices", local_devices)
    assert devices.local_devices(asked) == [Gpu]
    assert seen["jax_cuda_visible_devices"] == visible
    assert seen["XLA_PYTHON_CLIENT_ALLOCATOR"] == "cuda_async"
    assert seen["XLA_PYTHON_CLIENT_PREALLOCATE"] == "the caller's"
    assert jax.config.values == before and "XLA_PYTHON_CLIENT_ALLOCATOR" not in os.environ


def test_an_allocator_that_defeats_sleep_is_reported(llm, old, monkeypatch):
    class PoollessCard(cuda.Card):
        def __init__(self, device):
            self._pool = None

    monkeypatch.delenv("XLA_PYTHON_CLIENT_ALLOCATOR", raising=False)
    with monkeypatch.context() as patch, pytest.warns(RuntimeWarning, match="cuda_async"):
        patch.setattr(llm._engine.runner, "card", PoollessCard(None))
        llm.sleep()
    with monkeypatch.context() as patch, pytest.raises(ValueError, match=r"sleep_mode.*cuda_async"):
        patch.setattr(cuda, "Card", PoollessCard)
        patch.setattr(runner.Geometry, "on_gpu", True)
        LLM(old, devices="cpu", enable_sleep_mode=True)
