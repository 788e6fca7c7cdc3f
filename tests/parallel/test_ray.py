"""Replicas on Ray, against one engine. Ray itself only ever runs in `isolated.py`."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest

from jaxserve import SamplingParams
from tests.parallel import isolated
from tests.parallel.replicas import BODY, CHATS, OPTIONS, PAIRS, PARAMS

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("ray")


@pytest.fixture(scope="module")
def found(tiny_checkpoint, folder):
    if not shutil.which("unshare"):
        pytest.skip("Ray runs only in a network namespace, and there is no `unshare` to make one")
    probe = subprocess.run(isolated.COMMAND, cwd=ROOT, capture_output=True, text=True)
    if probe.returncode:
        pytest.skip(f"Ray runs only in a loopback-only network namespace: {probe.stderr.strip()}")
    command = [*isolated.COMMAND, "tests.parallel.replicas", tiny_checkpoint, folder]
    with subprocess.Popen(command, cwd=ROOT, start_new_session=True) as job:
        try:
            assert job.wait(timeout=900) == 0
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(job.pid, signal.SIGKILL)
    return json.loads((folder / "found.json").read_text())


@pytest.fixture
def alone(borrow, tiny_checkpoint):
    return borrow(tiny_checkpoint, **{k: v for k, v in OPTIONS.items() if k != "devices"})


def by_id(rows):
    return sorted(rows, key=lambda row: row["id"])


@pytest.mark.wide
def test_two_replicas_score_as_one_engine_though_one_is_killed(found, folder, alone):
    rows = by_id(found["scores"])
    assert (folder / "killed").exists() and len({row["pid"] for row in rows}) >= 2
    assert [{name: row[name] for name in PAIRS[0]} for row in rows] == PAIRS
    texts = ([pair[name] for pair in PAIRS] for name in ("context", "continuation"))
    for row, expected in zip(rows, alone.score_continuations(*texts, False), strict=True):
        np.testing.assert_allclose(row["token_logprobs"], expected.logprobs, atol=1e-3)
        assert row["logprob"] == pytest.approx(expected.logprob, abs=1e-3)
        assert row["is_greedy"] == expected.is_greedy


@pytest.mark.wide
def test_a_replica_generates_as_one_engine(found, alone):
    expected = alone.chat([chat["messages"] for chat in CHATS], PARAMS, use_tqdm=False)
    for row, output in zip(by_id(found["chats"]), expected, strict=True):
        assert row["generated_token_ids"] == [sample.token_ids for sample in output.outputs]
        assert row["generated_text"] == [sample.text for sample in output.outputs]
        assert row["finish_reason"] == [sample.finish_reason for sample in output.outputs]
        for ours, sample in zip(row["generated_logprobs"], output.outputs, strict=True):
            np.testing.assert_allclose(ours, sample.logprobs.values, atol=1e-3)


@pytest.mark.wide
def test_a_served_replica_answers_as_one_engine(found, alone):
    server = found["server"]
    assert server["status"] == 0
    statuses, (whole, stream, *_) = zip(*server["replies"], strict=True)
    assert statuses == (200, 200, 400, 401)
    params = SamplingParams(max_tokens=BODY["max_tokens"], temperature=0)
    text = alone.generate(BODY["prompt"], params, use_tqdm=False)[0].outputs[0].text
    assert json.loads(whole)["choices"][0]["text"] == text
    events = [json.loads(line[6:]) for line in stream.split("\n\n") if line.startswith("data: {")]
    assert "".join(event["choices"][0]["text"] for event in events) == text


@pytest.mark.wide
def test_a_private_cluster_listens_on_loopback_only(found):
    loopback = {"0100007F", "0000000000000000FFFF00000100007F", "0" * 24 + "01000000"}
    sockets = found["server"]["listening"]
    assert sockets and [at for at in sockets if at.partition(":")[0] not in loopback] == []


@pytest.mark.parametrize(
    "arguments, message",
    [
        (dict(replicas=0), "replicas must be"),
        (dict(batch_size=0), "batch_size must be"),
        (dict(devices=[0]), "Ray gives each replica its GPUs"),
        (dict(seed=1), "give the requests a seed"),
        (dict(max_modle_len=9), "did you mean max_model_len"),
        (dict(sampling_params=SamplingParams(prompt_logprobs=0)), "use score"),
    ],
)
def test_bad_arguments_are_refused_before_ray_starts(monkeypatch, arguments, message):
    from jaxserve.integrations import ray_cluster, ray_data

    monkeypatch.setattr(ray_cluster, "connect", lambda _: pytest.fail("Ray would have started"))
    with pytest.raises(ValueError, match=message):
        ray_data.generate(CHATS, "model", **arguments)


def test_the_address_that_was_joined_can_be_given_again(monkeypatch):
    from jaxserve.integrations import ray_cluster

    joined = []
    stand_in = SimpleNamespace(
        init=joined.append,
        is_initialized=lambda: bool(joined),
        get_runtime_context=lambda: SimpleNamespace(gcs_address="127.0.0.1:6379"),
    )
    monkeypatch.setattr(ray_cluster, "ray", stand_in)
    monkeypatch.setattr(ray_cluster, "_resolved", {})
    for address in ("localhost:6379", "localhost:6379", "127.0.0.1:6379", "auto", None):
        ray_cluster.connect(address)
    assert joined == ["localhost:6379"]
    with pytest.raises(ValueError, match=r"connected to 127\.0\.0\.1:6379"):
        ray_cluster.connect("localhost:6380")


@pytest.mark.parametrize("second", [signal.SIGTERM, signal.SIGINT], ids=str)
def test_sigterm_while_the_replicas_start_takes_them_down(monkeypatch, second):
    from jaxserve.integrations import ray_serve

    deleted = []

    def delete(name):
        with contextlib.suppress(KeyboardInterrupt):  # It would end pytest's whole run.
            signal.raise_signal(second)
            deleted.append(name)

    stand_in = Mock(delete=delete)
    stand_in.run.side_effect = lambda *_, **__: signal.raise_signal(signal.SIGTERM)
    monkeypatch.setattr(ray_serve, "serve", stand_in)
    monkeypatch.setattr(ray_serve, "place_replicas", lambda *_: (1, {}))
    before = {
        stop: signal.signal(stop, lambda *_: pytest.fail("the server has no handler yet"))
        for stop in (signal.SIGTERM, signal.SIGINT)
    }
    try:
        ray_serve.serve_replicas("127.0.0.1", 8000, Mock(rl_routes=False), "model", {}, 1, None)
    finally:
        for stop, handler in before.items():
            signal.signal(stop, handler)
    assert deleted == [ray_serve.APPLICATION]
