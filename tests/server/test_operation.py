import http.client
import json
import signal
import socket

import pytest
from prometheus_client.parser import text_string_to_metric_families
from tokenizers import Tokenizer, processors

from jaxserve import Stats
from jaxserve.cli import main
from jaxserve.server.activity import ActivityLog
from tests.server.harness import (
    HEADERS,
    KEY,
    ROOMY,
    TIGHT,
    Server,
    added_up,
    exchange,
    read,
    wait_for,
)
from tests.tiny import edit_json, make_checkpoint

LONG = dict(prompt="Hello", max_tokens=100, ignore_eos=True, temperature=0)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("kind", [{"n": 4}, {"n": 2, "use_beam_search": True, "max_tokens": 60}])
def test_a_hang_up_ends_the_work_within_two_steps(tight, stream, kind):
    with tight.held(LONG | kind | {"stream": stream}) as connection:
        before = tight.metrics()
        assert before["requests"] == 1
        connection.close()
        for _ in range(10):  # turns of the server's event loop
            tight.ok("/health")
    tight.wait_until_empty()
    assert tight.metrics()["steps_total"] - before["steps_total"] <= 2


def test_equal_request_ids_are_separate_requests(tight):
    alone, headers = tight.ok("/v1/completions", **LONG), HEADERS | {"X-Request-Id": "same"}
    leaves, stays = (tight.send("/v1/completions", LONG | {"stream": True}, headers) for _ in "ab")
    leaves.getresponse().close()
    leaves.close()
    assert added_up(read(stays)[1]) == alone["choices"]


def test_a_refusal_is_logged_without_the_requests_text(tight):
    assert tight.ask("/v1/completions", dict(prompt="a", stop=["private" * 200]))[0] == 400
    assert tight.ask("/v1/models", headers={})[0] == 401
    *_, bad_stop, no_key = tight.log.read_text().splitlines()
    assert "'/v1/completions' with 400: 'stop must be" in bad_stop and "private" not in bad_stop
    assert "'/v1/models' with 401" in no_key


def test_the_periodic_line_has_the_rates_of_an_interval_with_work(caplog):
    idle = Stats(0, 0, 0, 0, 8, 0, 0, 100, 100, 100, steps=5)
    busy = Stats(3, 2, 1, 4, 8, 1, 0, 400, 200, 600, steps=9)
    activity = ActivityLog(idle, now=0)
    assert not activity.is_due(9) and activity.is_due(10)
    with caplog.at_level("INFO", "jaxserve"):
        activity.write(idle, now=10)
        activity.write(busy, now=20)
    assert caplog.messages == [
        "Prompts: 40.0 tokens/s, 25% from the cache. Generation: 50.0 tokens/s. "
        "Running: 2, waiting: 1, preempted: 1. KV pages: 50% in use."
    ]


def test_a_long_prompt_can_be_truncated(tight):
    body = dict(prompt="word " * 200, truncate_prompt_tokens=9, max_tokens=2, ignore_eos=True)
    reply = tight.ok("/v1/completions", **body)
    assert reply["usage"]["prompt_tokens"] == 9
    assert reply["choices"][0]["weight_versions"] == [dict(version=0, start=0, end=2)]
    assert tight.ask("/v1/completions", body | {"echo": True})[0] == 400


def test_metrics_count_tokens_and_waits(tight):
    before = tight.metrics()
    tight.ok("/v1/completions", prompt=[9, 8, 7], max_tokens=5, ignore_eos=True)
    grown = {name: value - before[name] for name, value in tight.metrics().items()}
    assert (grown["prompt_tokens_computed_total"], grown["generation_tokens_total"]) == (3, 5)
    assert grown["time_to_first_token_seconds_count"] == 1
    assert grown["inter_token_latency_seconds_count"] == 4
    assert grown["inter_token_latency_seconds_sum"] > 0
    assert grown['request_success_total{finished_reason="length"}'] == 1
    assert (grown["prompt_tokens_total"], grown["request_generation_tokens_sum"]) == (3, 5)
    assert grown['request_generation_tokens_bucket{le="5.0"}'] == 1
    assert grown['request_generation_tokens_bucket{le="2.0"}'] == 0
    parts = [grown[f"request_{part}_time_seconds_sum"] for part in ("queue", "prefill", "decode")]
    assert min(parts) > 0 and sum(parts) < grown["e2e_request_latency_seconds_sum"]
    kinds = {family.type for family in text_string_to_metric_families(tight.ok("/metrics"))}
    assert kinds == {"gauge", "counter", "histogram"}


@pytest.mark.parametrize("stream", [False, True])
def test_a_failed_step_fails_its_waiters_and_the_engine_carries_on(tight, stream):
    healthy = tight.ok("/v1/completions", **LONG)["choices"]
    with tight.held(LONG | {"stream": stream}) as waiter:
        tight.order("fail")
    status, reply = read(waiter)
    error = (reply[-1] if stream else reply)["error"]
    assert (status, error["code"]) == (200 if stream else 500, 500)
    assert "fell off" in error["message"]
    assert tight.ok("/health") and tight.ok("/v1/completions", **LONG)["choices"] == healthy


def test_an_engine_beyond_repair_fails_its_waiters_and_exits(tmp_path, tiny_checkpoint):
    with Server(tmp_path, tiny_checkpoint, TIGHT) as server:
        with server.held(LONG) as waiter:
            server.order("fail for good")
        assert read(waiter)[0] == 503
        assert server.process.wait(60) == 1


def test_a_stuck_step_fails_its_waiters_and_exits(tmp_path, tiny_checkpoint):
    with Server(tmp_path, tiny_checkpoint, TIGHT, "--step-timeout", "1") as server:
        server.order("hold")
        status, reply = server.ask("/v1/completions", LONG)
        assert status == 503 and "stuck" in reply["error"]["message"]
        assert server.process.wait(60) == 1


def refuses_connections(server):
    try:
        socket.create_connection(("127.0.0.1", server.port)).close()
    except ConnectionError:
        return True


def test_sigterm_finishes_what_is_running_and_takes_no_more(tmp_path, tiny_checkpoint):
    with Server(tmp_path, tiny_checkpoint, TIGHT) as server:
        unfinished = server.send("/tokenize", b"{", HEADERS | {"Content-Length": "9"})
        with server.held(LONG) as running:
            server.process.send_signal(signal.SIGTERM)
            wait_for(lambda: refuses_connections(server))
        assert read(running)[1]["usage"]["completion_tokens"] == 100
        with pytest.raises(ConnectionError):
            read(unfinished)
        assert server.process.wait(60) == 0
        assert "graceful shutdown exceeded" not in server.log.read_text()


def test_a_drain_that_lasts_too_long_ends_in_errors(tmp_path, tiny_checkpoint):
    with Server(tmp_path, tiny_checkpoint, TIGHT, "--drain-timeout", "0.2") as server:
        with server.held(LONG) as running:
            server.process.send_signal(signal.SIGTERM)
            assert read(running)[0] == 503
        assert server.process.wait(60) == 0


@pytest.fixture(scope="module")
def unusual(tmp_path_factory):
    """A checkpoint that adds BOS and recommends top_k=1, on a server with little patience."""
    folder = make_checkpoint(tmp_path_factory.mktemp("unusual"))
    edit_json(folder / "generation_config.json", do_sample=True, top_k=1)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    bos = ("<|im_start|>", 1)
    tokenizer.post_processor = processors.TemplateProcessing(f"{bos[0]} $A", special_tokens=[bos])
    tokenizer.save(str(folder / "tokenizer.json"))
    (template := folder / "other.jinja").write_text(
        "<|im_start|>{{ messages[0].content }}{{ end }}"
    )
    flags = f"{ROOMY} --client-timeout 1 --max-queued-sequences 16 --enable-log-requests"
    with Server(folder, folder, flags, "--chat-template", template) as server:
        yield server


def test_bos_is_added_once(unusual):
    def prompt_ids(path, **body):
        reply = unusual.ok(path, max_tokens=1, return_token_ids=True, **body)
        return (reply | reply["choices"][0])["prompt_token_ids"]

    bare = prompt_ids("/v1/completions", prompt="Hello!", add_special_tokens=False)
    assert prompt_ids("/v1/completions", prompt=bare) == bare
    assert prompt_ids("/v1/completions", prompt="Hello!") == [1, *bare]
    chat = dict(messages=[{"role": "user", "content": "Hello"}], chat_template_kwargs={"end": "!"})
    assert prompt_ids("/v1/chat/completions", **chat) == [1, *bare]
    assert "Hello!" in unusual.log.read_text()


def test_an_added_bos_takes_no_room_in_the_echoed_text(unusual):
    body = dict(prompt="Hello world!", echo=True, logprobs=0, allowed_token_ids=[63], max_tokens=2)
    (choice,) = unusual.ok("/v1/completions", **body)["choices"]
    tokens, offsets = (choice["logprobs"][name] for name in ("tokens", "text_offset"))
    pieces = [choice["text"][a:b] for a, b in zip(offsets, [*offsets[1:], None], strict=True)]
    assert (tokens[0], pieces) == ("<|im_start|>", ["", *tokens[1:]])


def test_the_checkpoints_sampling_applies_only_if_the_request_has_none(unusual, tmp_path):
    def distinct(server=unusual, **options):
        reply = server.ok("/v1/completions", prompt="Hello", n=4, seed=0, **options)
        return len({choice["text"] for choice in reply["choices"]})

    assert (distinct(), distinct(temperature=1)) == (1, 4)
    assert "'top_k': 1" in unusual.log.read_text()
    with Server(tmp_path, unusual.log.parent, ROOMY, "--generation-config", "none") as plain:
        assert distinct(plain) == 4


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_stops_reading_is_dropped(unusual, stream):
    # The reply takes tens of megabytes, more than the sockets' buffers hold.
    body = dict(prompt=[9] * 1000, n=16, prompt_logprobs=20, max_tokens=1, stream=stream)
    before = unusual.metrics()["generation_tokens_total"]
    slow = unusual.send("/v1/completions", body)
    wait_for(lambda: unusual.metrics()["generation_tokens_total"] > before)
    wait_for(lambda: unusual.ask("/v1/completions", {"prompt": "a", "max_tokens": 1})[0] == 200)
    with pytest.raises((http.client.IncompleteRead, ConnectionError)):
        read(slow)


@pytest.mark.parametrize("stream", [False, True])
def test_a_long_reply_arrives_whole(unusual, stream):
    body = dict(prompt=[9] * 100, n=8, prompt_logprobs=20, max_tokens=1, stream=stream)
    reply = unusual.ok("/v1/completions", **body)
    choices = added_up(reply) if stream else reply["choices"]
    assert len(json.dumps(choices)) > 2**20
    assert [len(choice["prompt_logprobs"]) for choice in choices] == [100] * 8


def test_a_body_that_never_arrives_times_out(unusual):
    assert unusual.ask("/tokenize", b"{", HEADERS | {"Content-Length": "9"})[0] == 408


@pytest.mark.parametrize("sent", [b"", b"\r\n", b"GET /health HTTP/1.1\r\nX: unfinis"])
def test_headers_that_never_end_time_out(unusual, sent):
    assert exchange(unusual, sent).startswith(b"HTTP/1.1 408")


def test_a_refused_request_cannot_keep_its_connection_by_never_ending(unusual):
    reply = exchange(unusual, b"POST /tokenize HTTP/1.1\r\nContent-Length: 9\r\n\r\n{")
    assert reply.startswith(b"HTTP/1.1 401")


def test_a_port_in_use_is_reported_before_the_model_loads(tight):
    with pytest.raises(SystemExit, match="cannot listen"):
        main(["serve", "no-such-model", "--port", str(tight.port)])


def test_bench_loads_a_server(tight, tmp_path, capsys):
    before = tight.metrics()["generation_tokens_total"]
    flags = f"--url {tight.url} --api-key {KEY} --requests 8 --shrink 20 --passes 1 --out"
    main(["bench", *flags.split(), str(tmp_path / "out")])
    figures = json.loads((tmp_path / "out").read_text())
    generated = tight.metrics()["generation_tokens_total"] - before
    assert 0.8 * generated < figures["tokens"] < generated  # the rest was the warm-up
    for name in ("first_token_ms", "between_tokens_ms"):
        assert 0 <= figures[name]["p50"] <= figures[name]["p99"] > 0
    assert "first token" in capsys.readouterr().out
