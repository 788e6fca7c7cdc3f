import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import save

from tests.engines import id_prompt
from tests.server.harness import HEADERS, KEY, TIGHT, Server, added_up, read, wait_for
from tests.tiny import reference_logprobs
from tests.trainer.conftest import VALUES, make_adapter, stored

PROMPT = id_prompt(40)["prompt_token_ids"]
REQUEST = dict(model="m", prompt=PROMPT, max_tokens=1, logprobs=0, temperature=0)
LONG = REQUEST | dict(max_tokens=80, ignore_eos=True, stream=True, return_token_ids=True)
BINARY = HEADERS | {"Content-Type": "application/octet-stream"}


@pytest.fixture(scope="module")
def root(tmp_path_factory, old, new):
    root = tmp_path_factory.mktemp("weights")
    shutil.copytree(old, root / "old")
    (root / "link").symlink_to(new)
    return root


@pytest.fixture(scope="module")
def _server(tmp_path_factory, old, root):
    flags = f"{TIGHT} --enable-rl-routes --weights-folder {root} --max-weights-bytes 1000000"
    with Server(tmp_path_factory.mktemp("server"), old, flags) as server:
        yield server


@pytest.fixture
def server(_server):
    yield _server
    post(_server, "/resume")
    post(_server, "/wake_up")
    assert _server.ask("/load_weights", {"path": "old"})[0] == 200
    _server.wait_until_empty()
    assert "Traceback" not in _server.log.read_text()


def post(server, path):
    status, reply = server.ask(path, b"")
    assert status == 200, reply
    return reply


def assert_serves(server, folder):
    [choice] = server.ok("/v1/completions", **REQUEST)["choices"]
    expected = reference_logprobs(folder, PROMPT)[-1].max()
    assert choice["logprobs"]["token_logprobs"] == [pytest.approx(expected, abs=1e-3)]
    return choice["weight_version"]


def test_a_trainer_s_step(server, old, new):
    version = assert_serves(server, old)
    assert post(server, "/sleep?level=2") == server.ok("/is_sleeping") == {"is_sleeping": True}
    for request in (REQUEST, LONG):
        assert server.ask("/v1/completions", request)[0] == 503
    assert server.ask("/load_weights", save(stored(new)), BINARY)[0] == 503
    assert server.ask("/health")[0] == 200
    assert post(server, "/wake_up?tags=weights&tags=kv_cache") == {"is_sleeping": False}
    status, reply = server.ask("/v1/completions", REQUEST)
    assert status == 503 and "missing" in reply["error"]["message"]
    reply = server.ask("/load_weights", save(stored(new)), BINARY)
    assert reply == (200, {"weight_version": version + 1})
    assert assert_serves(server, new) == version + 1
    post(server, "/reset_prefix_cache")
    assert server.ok("/v1/completions", **REQUEST)["usage"]["prompt_tokens_details"] == {
        "cached_tokens": 0
    }


def test_an_adapter_s_folder_is_merged(server, old, root, tmp_path):
    adapted = make_adapter(old)
    adapted.save_pretrained(root / "adapter")
    adapted.merge_and_unload().save_pretrained(tmp_path)
    assert server.ask("/load_weights", {"path": "adapter"})[0] == 200
    assert_serves(server, tmp_path)


def test_a_paused_request_waits_and_gets_the_new_weights(server, new):
    assert post(server, "/pause?mode=keep") == server.ok("/is_paused") == {"is_paused": True}
    waiting = server.send("/v1/completions", REQUEST)
    wait_for(lambda: server.metrics()["requests"] == 1)
    _, loaded = server.ask("/load_weights", save(stored(new)), BINARY)
    assert server.metrics()["requests"] == 1
    assert post(server, "/resume") == {"is_paused": False}
    [choice] = read(waiting)[1]["choices"]
    assert choice["weight_version"] == loaded["weight_version"]
    expected = reference_logprobs(new, PROMPT)[-1].max()
    assert choice["logprobs"]["token_logprobs"] == [pytest.approx(expected, abs=1e-3)]


@pytest.mark.parametrize("path", ["/sleep", "/pause"])
def test_a_stream_under_way_ends_as_aborted(server, path):
    with server.held(LONG) as stream:
        order = server.send(path, b"")
        server.ok("/version")  # The event loop has taken the order by the time it answers this.
    assert read(order)[0] == 200
    [choice] = added_up(read(stream)[1])
    assert choice["finish_reason"] == "abort" and len(choice["token_ids"]) < 80


def test_refusals_change_nothing(server, old, new):
    version, good = assert_serves(server, old), {VALUES: stored(new)[VALUES]}
    header = json.dumps({VALUES: dict(dtype="F8_E4M3", shape=[32, 64], data_offsets=[0, 2048])})
    float8 = len(header).to_bytes(8, "little") + header.encode() + bytes(2048)
    for path, body, headers, status, message in [
        ("/load_weights", save(good | {"zz": np.zeros(1)}), BINARY, 400, "'zz' is not a weight"),
        ("/load_weights", b"\x80\x04K\x01.", BINARY, 400, "the body is damaged"),  # a pickle
        ("/load_weights", float8, BINARY, 400, VALUES),
        ("/load_weights", b"", BINARY | {"Content-Length": "1000001"}, 413, "in parts"),
        ("/load_weights", save(good), {"Authorization": f"Bearer {KEY}"}, 415, "octet-stream"),
        ("/load_weights", {"file": "old"}, HEADERS, 400, "path"),
        *(
            ("/load_weights", {"path": name}, HEADERS, 400, "under --weights-folder")
            for name in (str(new), f"../{new.name}", "link", "absent", "a\0b")
        ),
        ("/sleep?level=3", b"", HEADERS, 400, "level"),
        ("/sleep?mode=wait", b"", HEADERS, 400, "mode: not supported"),
        ("/wake_up?tags=all", b"", HEADERS, 400, "tags"),
        ("/pause?mode=later", b"", HEADERS, 400, "mode"),
        ("/pause", b'{"mode": "keep"}', HEADERS, 400, "query string"),
        ("/sleep", b"", {}, 401, "key"),
        ("/sleep", b"", HEADERS | {"Origin": "null"}, 403, "browsers"),
    ]:
        found, reply = server.ask(path, body, headers)
        assert found == status and message in reply["error"]["message"], (path, reply)
    assert assert_serves(server, old) == version


@pytest.mark.parametrize("rl_routes, status", [(False, 404), (True, 403)])
def test_nothing_is_open_unless_asked_for(old, rl_routes, status):
    from starlette.testclient import TestClient

    from jaxserve import AsyncLLM
    from jaxserve.server.app import build_app
    from jaxserve.server.service import Service
    from jaxserve.server.settings import Settings

    with AsyncLLM(old, devices="cpu", num_gpu_blocks_override=4, max_model_len=64) as llm:
        client = TestClient(build_app(Service(llm, Settings(("m",), rl_routes=rl_routes))))
        assert client.post("/load_weights", json={"path": str(old)}).status_code == status
        assert client.post("/sleep").status_code == (200 if rl_routes else 404)
