"""Image URLs. Every host here is a mock that the test starts on loopback."""

import asyncio
import base64
import contextlib
import http.server
import io
import threading

import pytest
from PIL import Image
from starlette.exceptions import HTTPException

from jaxserve.server import media
from jaxserve.server.capacity import Capacity, Ticket
from jaxserve.server.settings import Settings
from tests.server.harness import ROOMY, Server
from tests.tiny import SPECIAL_TOKENS, make_checkpoint


def png(size=(56, 56), colour="red"):
    Image.new("RGB", size, colour).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


class Host(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.hits.append(self.path)
        path, _, target = self.path.partition("?")
        self.send_response({"/to": 302, "/loop": 302, "/missing": 404}.get(path, 200))
        self.send_header("Location", target or "/loop")
        self.end_headers()
        with contextlib.suppress(OSError):
            if path == "/red":
                self.wfile.write(png())
            while path == "/endless":
                self.wfile.write(bytes(2**16))
            if path == "/silent":
                self.rfile.read(1)

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def mock_host():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Host) as host:
        host.hits, host.name = [], f"127.0.0.1:{host.server_port}"
        threading.Thread(target=host.serve_forever, args=(0.02,), daemon=True).start()
        yield host
        host.shutdown()


@pytest.fixture(scope="module")
def hosts():
    with mock_host() as allowed, mock_host() as other:
        yield allowed, other
        assert other.hits == []


def fetch(url, *allowed, **limits):
    settings = Settings(("m",), allowed_media_domains=allowed, **limits)
    return asyncio.run(media.fetch_url(url, settings, lambda size: None))


def load(parts, max_pixels, **limits):
    settings = Settings(("m",), **limits)
    ticket = Ticket(Capacity(settings))
    asyncio.run(media.load_images([{"content": parts}], settings, max_pixels, ticket))
    return ticket


def ask(server, *urls):
    parts = [{"type": "image_url", "image_url": {"url": url}} for url in urls]
    messages = [{"role": "user", "content": [*parts, {"type": "text", "text": "What is this?"}]}]
    body = dict(messages=messages, max_tokens=2, temperature=0, logprobs=True)
    return server.ask("/v1/chat/completions", body)


def test_nothing_is_fetched_by_default(hosts):
    with pytest.raises(ValueError, match="allowed-media-domains"):
        fetch(f"http://{hosts[1].name}/red")


def test_only_allowed_hosts_are_reached(hosts, tmp_path):
    allowed, other = (host.name for host in hosts)
    assert fetch(f"http://{allowed}/red", allowed) == png()
    assert fetch(f"http://{allowed}/to?/red", "127.0.0.1") == png()
    (tmp_path / "red.png").write_bytes(png())
    for url in (
        f"http://{other}/red",
        f"http://{allowed}@{other}/red",
        f"http://{allowed}/to?http://{other}/red",
        f"http://{allowed}/to?//{other}/red",
        f"file://{allowed}{tmp_path}/red.png",
        f"{tmp_path}/red.png",
    ):
        with pytest.raises(ValueError, match="allowed-media-domains"):
            fetch(url, allowed)


@pytest.mark.parametrize(
    "path, seconds, reason",
    [
        ("endless", 60, "bytes"),
        ("silent", 0.1, "after"),
        ("loop", 60, "redirects"),
        ("missing", 60, "404"),
    ],
)
def test_a_fetch_that_goes_wrong_is_cut_off(hosts, path, seconds, reason):
    with pytest.raises(ValueError, match=reason):
        fetch(f"http://{hosts[0].name}/{path}", hosts[0].name, media_timeout=seconds)


def test_a_text_model_refuses_images_and_fetches_nothing(tight, hosts):
    status, reply = ask(tight, data_url(png()))
    assert status == 400 and "only text" in reply["error"]["message"]
    other = hosts[1].name
    parts = [{"type": "image_url", "image_url": f"http://{other}/red"}]
    with pytest.raises(ValueError, match="only text"):
        load(parts, None, allowed_media_domains=(other,))


def test_the_images_of_a_request_share_one_limit(monkeypatch):
    monkeypatch.setattr(media, "MAX_REQUEST_PIXELS", 7000)
    parts = [{"type": "image_url", "image_url": data_url(png())} for _ in range(3)]
    with pytest.raises(ValueError, match="pixels"):
        load(parts, 56 * 56)
    assert [part["type"] for part in parts] == ["image", "image", "image_url"]


def test_images_stay_undecoded_until_their_pixels_are_set_aside():
    parts = [{"type": "image_url", "image_url": data_url(png())} for _ in range(2)]
    ticket = load(parts, 56 * 56)
    assert [part["image"] for part in parts] == [png()] * 2
    assert ticket.capacity.pixels.used == 2 * 56 * 56
    ticket.prepared(0)
    assert ticket.capacity.pixels.used == ticket.capacity.threads.used == 0


def test_downloads_count_against_the_memory_of_all_requests(hosts):
    parts = [{"type": "image_url", "image_url": f"http://{hosts[0].name}/endless"}]
    with pytest.raises(HTTPException, match="max-queued-bytes"):
        load(parts, 56 * 56, allowed_media_domains=(hosts[0].name,), max_queued_bytes=2**20)


def test_a_vision_model_sees_the_picture(tmp_path, hosts):
    allowed, other = (host.name for host in hosts)
    flags = f"{ROOMY} --max-image-pixels 1000000 --allowed-media-domains {allowed}"
    with Server(tmp_path, make_checkpoint(tmp_path / "model", "qwen2_vl"), flags) as server:

        def logprob(url):
            status, reply = ask(server, url)
            assert status == 200, reply
            return reply["choices"][0]["logprobs"]["content"][0]["logprob"]

        red = pytest.approx(logprob(data_url(png())), abs=1e-4)
        assert logprob(f"http://{allowed}/red") == red != logprob(data_url(png(colour="blue")))
        assert logprob(data_url(png((1, 1)))) < 0 and logprob(data_url(png((26, 28)))) < 0
        part = {"type": "image_url", "image_url": data_url(png((112, 112)))}
        for sizes, tokens in [({}, 16), ({"max_pixels": 56 * 56}, 4)]:
            body = dict(messages=[{"role": "user", "content": [part]}], mm_processor_kwargs=sizes)
            ids = server.ok("/tokenize", **body)["tokens"]
            assert ids.count(SPECIAL_TOKENS.index("<|image_pad|>")) == tokens
            reply = server.ok("/v1/chat/completions", max_tokens=1, return_token_ids=True, **body)
            assert reply["prompt_token_ids"] == ids
        for urls, reason in [
            ([data_url(png((4000, 4000)))], "pixels"),
            ([data_url(png()[:60])], "image"),
            ([f"http://{other}/red"], "allowed-media-domains"),
        ]:
            status, reply = ask(server, *urls)
            assert status == 400 and reason in reply["error"]["message"]
        server.wait_until_empty()
