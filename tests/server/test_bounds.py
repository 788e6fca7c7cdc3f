"""The bounds on connections, on JSON, and on all requests together."""

import asyncio
import json
from contextlib import ExitStack

import pytest
from starlette.exceptions import HTTPException

from jaxserve import AsyncLLM
from jaxserve.server import capacity
from jaxserve.server.app import build_app
from jaxserve.server.body import parse
from jaxserve.server.capacity import Capacity, Quota, Ticket
from jaxserve.server.protocol import CompletionBody, DetokenizeBody
from jaxserve.server.service import Service
from jaxserve.server.settings import MAX_HEAD_BYTES, Settings
from jaxserve.text.codec import MAX_IDS
from tests.engines import TIGHT
from tests.server.harness import HEADERS, KEY, exchange


def test_headers_have_a_limit_with_or_without_a_key(tight):
    start = b"GET /health HTTP/1.1\r\nConnection: close\r\nX: "
    fits = start.ljust(MAX_HEAD_BYTES - 4, b"x") + b"\r\n\r\n"
    assert exchange(tight, fits).startswith(b"HTTP/1.1 200")
    for head in (start, b"GET /"):
        status, _, body = exchange(tight, head.ljust(MAX_HEAD_BYTES, b"x")).partition(b"\r\n\r\n")
        assert status.startswith(b"HTTP/1.1 431") and json.loads(body)["error"]["code"] == 431


def test_trailers_have_the_same_limit(tight):
    head = f"POST /tokenize HTTP/1.1\r\nAuthorization: Bearer {KEY}\r\n"
    chunks = "Transfer-Encoding: chunked\r\n\r\n1\r\n{\r\n0\r\nX: "
    assert exchange(tight, (head + chunks).encode() + b"x" * 2 * MAX_HEAD_BYTES) == b""


def test_few_requests_may_be_pipelined(tight):
    one = b"GET /health HTTP/1.1\r\n\r\n"
    last = b"GET /health HTTP/1.1\r\nConnection: close\r\n\r\n"
    assert exchange(tight, one * 9 + last).count(b"200 OK") == 10
    assert exchange(tight, one * 999 + last).count(b"200 OK") < 1000


def test_a_body_must_say_that_it_is_json(tight):
    for kind, status in [("text/plain", 400), ("application/json; charset=utf-8", 200)]:
        headers = HEADERS | {"Content-Type": kind}
        assert tight.ask("/tokenize", {"prompt": "a"}, headers)[0] == status


def test_values_are_counted_before_parsing_but_not_within_strings():
    with pytest.raises(HTTPException, match="100 values"):
        parse(bytearray(b'{"tokens": [' + b"1," * 100), DetokenizeBody, 100)
    text = '\\"[{,' * 2**18
    assert (
        parse(bytearray(json.dumps({"prompt": text}), "ascii"), CompletionBody, 100)[0].prompt
        == text
    )


def test_a_list_that_no_field_could_take_is_refused_before_parsing():
    longest = b'{"tokens": [' + b"1," * (MAX_IDS - 1)
    assert len(parse(bytearray(longest + b"1]}"), DetokenizeBody, 2**22)[0].tokens) == MAX_IDS
    with pytest.raises(HTTPException, match=f"a list .* {MAX_IDS} values"):
        parse(bytearray(longest + b"1,"), DetokenizeBody, 2**22)


def test_a_quota_serves_in_order_and_forgets_those_who_leave():
    async def main():
        quota = Quota(10)
        served = []

        async def ask(amount):
            await quota.wait_for(amount)
            served.append(amount)

        with ExitStack() as holder:
            quota.take(6, holder)
            tasks = [asyncio.create_task(ask(amount)) for amount in (7, 20, 1)]
            await asyncio.sleep(0)
            assert (served, quota.waiting) == ([], 3)
            tasks[0].cancel()
        await asyncio.wait(tasks)
        assert (served, quota.waiting, quota.used) == ([20, 1], 0, 0)

    asyncio.run(main())


def test_only_so_many_uploads_may_wait(monkeypatch):
    async def main():
        shared = Capacity(Settings(("m",)))
        await Ticket(shared).wait_to_upload(shared.uploads.size)
        second = asyncio.create_task(Ticket(shared).wait_to_upload(1))
        await asyncio.sleep(0)
        with pytest.raises(HTTPException, match="429"):
            await Ticket(shared).wait_to_upload(1)
        assert not second.done()

    monkeypatch.setattr(capacity, "MAX_WAITING_UPLOADS", 1)
    asyncio.run(main())


@pytest.fixture(scope="module")
def llm(tiny_checkpoint):
    with AsyncLLM(tiny_checkpoint, devices="cpu", **TIGHT) as llm:
        yield llm


async def call(app, path, body, send):
    headers = [(b"content-type", b"application/json")]
    scope = dict(type="http", method="POST", path=path, headers=headers, query_string=b"")
    inbox = asyncio.Queue()
    inbox.put_nowait({"type": "http.request", "body": json.dumps(body).encode()})
    await app(scope, inbox.get, send)


async def post(app, path, **body):
    """The status and the text of the reply, from the app in this process."""
    outbox = asyncio.Queue()
    await call(app, path, body, outbox.put)
    return outbox.get_nowait()["status"], outbox.get_nowait()["body"].decode()


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_keeps_its_place_until_its_last_bytes_and_no_longer(llm, stream):
    app = build_app(Service(llm, Settings(("m",), max_queued_sequences=1)))
    body = dict(prompt="a", max_tokens=1)
    statuses = []
    following = []

    async def client(message):
        if message["type"] == "http.response.start":
            statuses.append((await post(app, "/v1/completions", **body))[0])
        elif not message.get("more_body"):
            following.append(asyncio.create_task(post(app, "/v1/completions", **body)))

    async def main():
        await call(app, "/v1/completions", body | {"stream": stream}, client)
        statuses.append((await following[0])[0])

    asyncio.run(main())
    assert statuses == [429, 200]


def test_as_memory_fills_large_requests_wait_and_then_small_ones_are_refused(llm):
    app = build_app(Service(llm, Settings(("m",), max_queued_bytes=300_000)))

    def send(size):
        body = dict(prompt="a", max_tokens=1, user="u" * size)
        return asyncio.create_task(post(app, "/v1/completions", **body))

    async def in_engine(count):
        async with asyncio.timeout(120):
            while (await llm.stats()).requests != count:
                await asyncio.sleep(0.001)

    async def main():
        await llm.pause_generation("keep")
        tasks = [send(210_000)]
        await in_engine(1)
        tasks.append(send(100_000))
        for count in (2, 3):
            tasks.append(send(50_000))
            await in_engine(count)
        status, text = await send(0)
        assert status == 429 and "--max-queued-bytes" in text
        assert (await llm.stats()).requests == 3 and not tasks[1].done()
        await llm.resume_generation()
        assert [status for status, _ in await asyncio.gather(*tasks)] == [200] * 4
        assert (await send(290_000))[0] == 200

    asyncio.run(main())


def test_ids_to_and_from_text_have_a_limit(llm, monkeypatch):
    monkeypatch.setattr("jaxserve.text.codec.MAX_IDS", 20_000)
    app = build_app(Service(llm, Settings(("m",))))

    async def main():
        status, text = await post(app, "/detokenize", tokens=[99] * 20_000)
        assert (status, json.loads(text)["prompt"]) == (200, llm.codec.decode([99]) * 20_000)
        status, text = await post(app, "/detokenize", tokens=[99] * 20_001)
        assert status == 400 and "tokens may hold at most 20000" in text
        status, text = await post(app, "/tokenize", prompt="a " * 100_000)
        assert status == 400 and "more tokens than 20000" in text

    asyncio.run(main())
