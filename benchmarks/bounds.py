"""Sends a real server the inputs that could stall or swell it, and records how it fares.

python benchmarks/bounds.py [WORD ...]      # only the cases whose names have one of these words

The server runs a tiny vision model from the tests, on the CPU and on loopback. It is killed if its
resident memory passes 2 GB, as in a container. While each input is handled, one client asks for
/health and another for short completions. It needs Linux, and the `test` extra.
"""

from __future__ import annotations

import base64
import contextlib
import http.client
import io
import json
import os
import re
import select
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image

ROOT = Path(__file__).parents[1]
CAP = 2 * 10**9
CLIENT_TIMEOUT = 5
FLAGS = (
    "--devices cpu --port 0 --max-model-len 2048 --num-gpu-blocks-override 1024 --max-num-seqs 64 "
    f"--max-num-batched-tokens 64 --client-timeout {CLIENT_TIMEOUT}"
)
CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
HELLO = {"role": "user", "content": "Hello"}
Job = Callable[[], object]  # sends an input that is already built, and returns what came of it


class Server:
    def __init__(self, folder: Path) -> None:
        sys.path.insert(0, str(ROOT))
        from tests.tiny import CHAT_TEMPLATE, make_checkpoint

        template = CHAT_TEMPLATE.replace("<|im_end|>", "{{ eos_token }}")
        model = make_checkpoint(folder, "qwen2_vl")
        command = [sys.executable, "-m", "jaxserve", "serve", str(model), *FLAGS.split()]
        self.process = subprocess.Popen(
            [*command, "--chat-template", template], stdout=subprocess.PIPE, text=True, cwd=ROOT
        )
        self.port = 0
        self.peak = 0
        threading.Thread(target=self._enforce_cap, daemon=True).start()

    def wait_until_ready(self) -> None:
        assert self.process.stdout
        self.port = int(self.process.stdout.readline().rpartition(":")[2])

    def _enforce_cap(self) -> None:
        with contextlib.suppress(OSError):
            while self.peak <= CAP:
                self.peak = max(self.resident(), self.peak)
                time.sleep(0.01)
            self.process.kill()

    def resident(self) -> int:
        pages = Path(f"/proc/{self.process.pid}/statm").read_text().split()[1]
        return int(pages) * os.sysconf("SC_PAGE_SIZE")

    def cpu_seconds(self) -> float:
        return _cpu_seconds(Path(f"/proc/{self.process.pid}/stat").read_text())

    def xla_seconds(self) -> float:
        """The part of `cpu_seconds` in XLA's thread pool, which does the model's arithmetic."""
        seconds = 0.0
        for path in Path(f"/proc/{self.process.pid}/task").glob("*/stat"):
            with contextlib.suppress(OSError):  # the thread has ended
                stat = path.read_text()
                if "(tf_XLAEigen" in stat:
                    seconds += _cpu_seconds(stat)
        return seconds

    def send(self, path: str, data: bytes | None = None) -> http.client.HTTPConnection:
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=600)
        method = "GET" if data is None else "POST"
        connection.request(method, path, data, {"Content-Type": "application/json"})
        return connection

    def ask(self, path: str, data: bytes | None = None) -> int:
        with contextlib.closing(self.send(path, data)) as connection:
            response = connection.getresponse()
            while response.read(2**20):
                pass
            return response.status

    def wait_until_idle(self) -> None:
        while True:
            with contextlib.closing(self.send("/metrics")) as connection:
                if b"jaxserve:requests 0.0" in connection.getresponse().read():
                    return
            time.sleep(0.02)

    # Each of these builds an input, and returns the job that sends it.

    def post(self, path: str, /, **body: Any) -> Job:
        return partial(self.ask, path, _encode(body))

    def post_many(self, path: str, bodies: list[dict[str, Any]]) -> Job:
        encoded = list(map(_encode, bodies))

        def job() -> str:
            with ThreadPoolExecutor(len(encoded)) as pool:
                return ", ".join(map(str, set(pool.map(partial(self.ask, path), encoded))))

        return job

    def post_and_leave(self, path: str, /, **body: Any) -> Job:
        data = _encode(body)

        def job() -> str:
            with contextlib.closing(self.send(path, data)) as connection:
                if select.select([connection.sock], [], [], 0.5)[0]:
                    return str(connection.getresponse().status)
            self.wait_until_idle()
            return "ended"

        return job

    def raw(self, data: bytes) -> Job:
        def job() -> str:
            with socket.create_connection(("127.0.0.1", self.port), 600) as connection:
                try:
                    connection.sendall(data)
                    return connection.recv(12)[9:].decode() or "closed"
                except ConnectionError:
                    return "closed"

        return job

    def never_read(self) -> http.client.HTTPConnection:
        body = dict(prompt=[9] * 1000, n=32, prompt_logprobs=20, max_tokens=1)
        return self.send(COMPLETE, _encode(body))

    def wait_to_be_dropped(self) -> str:
        with contextlib.closing(self.never_read()) as connection:
            ends = rf":{self.port:04X} \w+:{connection.sock.getsockname()[1]:04X} 01"
            while re.search(ends, Path("/proc/net/tcp").read_text()):  # 01 is "established"
                time.sleep(0.1)
        return "dropped"


def _cpu_seconds(stat: str) -> float:
    fields = stat.rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def _encode(body: dict[str, Any]) -> bytes:
    return json.dumps(body, separators=(",", ":")).encode()


def photo_chat(sizes: list[tuple[int, int]], shade: int) -> dict[str, Any]:
    parts = []
    for index, size in enumerate(sizes):
        file = io.BytesIO()
        Image.new("RGB", size, (shade % 32 * 8, shade // 32 * 8, index * 8)).save(file, "JPEG")
        url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
        parts.append({"type": "image_url", "image_url": {"url": url}})
    return dict(messages=[{"role": "user", "content": parts}], max_tokens=16, ignore_eos=True)


def inputs(server: Server) -> dict[str, Callable[[], Job]]:
    complete = partial(server.post, COMPLETE, prompt="a")
    chat = partial(server.post, CHAT)
    long = dict(max_tokens=16, ignore_eos=True)
    short_eos = {"eos_token": "e " * 500}
    bomb = "((a{1000}){1000}){1000}"

    def photos(chats: int, sizes: list[tuple[int, int]]) -> Job:
        return server.post_many(CHAT, [photo_chat(sizes, shade) for shade in range(chats)])

    def keys(count: int, value: object) -> dict[str, object]:
        return dict.fromkeys(map(str, range(count)), value)

    return {
        "2.4 million unknown keys": lambda: complete(**keys(2_400_000, 0)),
        "2 million wrong logit_bias values": lambda: complete(logit_bias=keys(2_000_000, "x")),
        "100,000 wrong logit_bias values": lambda: complete(logit_bias=keys(100_000, "x")),
        "A million messages": lambda: chat(messages=[{"role": "user", "content": ""}] * 10**6),
        "16,384 messages": lambda: chat(messages=[HELLO] * 16384),
        "16 million ids to /detokenize": lambda: server.post(
            "/detokenize", tokens=[9] * 16 * 10**6
        ),
        "A million ids to /detokenize": lambda: server.post("/detokenize", tokens=[300] * 10**6),
        "A prompt of 4 million ids": lambda: complete(prompt=[300] * 4 * 10**6),
        "4 prompts of a million ids": lambda: complete(prompt=[[300] * 10**6] * 4),
        "2,048 prompts of 2,000 ids, the last one wrong": lambda: complete(
            prompt=[[300] * 2000] * 2047 + [[-1] * 2000]
        ),
        "A prompt of 6 MB": lambda: complete(prompt="a " * 3 * 10**6),
        "A prompt of 1 MB": lambda: complete(prompt="a " * 500_000),
        "An eos_token of 60 kB, 1,000 turns": lambda: chat(
            messages=[HELLO] * 1000, chat_template_kwargs={"eos_token": "e" * 60_000}
        ),
        "The same of 1 kB, to /tokenize, 10 at once": lambda: server.post_many(
            "/tokenize", [dict(messages=[HELLO] * 1000, chat_template_kwargs=short_eos)] * 10
        ),
        "20 bodies of 30 MB at once": lambda: server.post_many(
            COMPLETE, [dict(prompt="a", max_tokens=1, user="u" * 30 * 10**6)] * 20
        ),
        "40 chats with a 12-megapixel photo": lambda: photos(40, [(4000, 3000)]),
        "4 chats with two 64-megapixel photos": lambda: photos(4, [(8000, 8000)] * 2),
        "The nested regex, n=128": lambda: complete(n=128, structured_outputs={"regex": bomb}),
        "A regex that turns slow in mid-reply, n=128": lambda: complete(
            n=128, structured_outputs={"regex": "[0-9]{3}(a{1000}){80}"}
        ),
        "A header of 89 MB": lambda: server.raw(b"GET / HTTP/1.1\r\nX: " + b"x" * 89 * 10**6),
        "A header that never ends": lambda: server.raw(b"GET / HTTP/1.1\r\nX: x"),
        "A cache_salt of 1.5 MB, 2,048 prompts": lambda: complete(
            prompt=["a"] * 2048, cache_salt="s" * 1_500_000
        ),
        "2,048 long prompts, then a hang-up": lambda: server.post_and_leave(
            COMPLETE, prompt=[f"{index}" + " a" * 1000 for index in range(2048)]
        ),
        "A client that never reads": lambda: server.wait_to_be_dropped,
        "n=4,096": lambda: complete(n=4096, **long),
        "2,048 prompts": lambda: complete(prompt=list(map(str, range(2048))), **long),
    }


def scales(server: Server) -> dict[str, Callable[[int], Job]]:
    """Each takes a factor by which to multiply the usual amount of work."""
    complete = partial(server.post, COMPLETE, prompt="a", ignore_eos=True)
    stream = partial(complete, n=8, stream=True, logprobs=0)
    stops = [f"{index}".rjust(1024, "e") for index in range(256)]

    def queue(factor: int) -> Job:
        prompts = [[[9 + call, 9 + row] for row in range(50)] for call in range(16 * factor)]
        bodies = [dict(prompt=each, max_tokens=4, ignore_eos=True) for each in prompts]
        return server.post_many(COMPLETE, bodies)

    return {
        "Queue of 800 prompts": queue,
        "8 samples of 200 tokens": lambda factor: complete(n=8, max_tokens=200 * factor),
        "The same streamed, with logprobs": lambda factor: stream(max_tokens=200 * factor),
        "The same with 256 long stop strings": lambda factor: stream(
            max_tokens=200 * factor, stop=stops
        ),
        "8 chats with a 12-megapixel photo": lambda factor: server.post_many(
            CHAT, [photo_chat([(4000, 3000)], 100 + factor + shade) for shade in range(8 * factor)]
        ),
    }


@dataclass
class Waits:
    longest: float = 0.0


@contextlib.contextmanager
def asking(job: Job) -> Iterator[Waits]:
    """Another client, which repeats a request ten times a second. Each must succeed."""
    waits = Waits()
    done = threading.Event()

    def repeat() -> None:
        while True:
            started = time.perf_counter()
            status = job()
            if status != 200:
                raise RuntimeError(f"another client got {status}")
            waits.longest = max(waits.longest, time.perf_counter() - started)
            if done.wait(0.1):
                return

    with ThreadPoolExecutor(1) as pool:
        client = pool.submit(repeat)
        try:
            yield waits
        finally:
            done.set()
        client.result()


def measure(server: Server, job: Job) -> str:
    """Cells of a table: the outcome, seconds, the server's CPU seconds, and its peak in MB."""
    server.peak = server.resident()
    cpu = server.cpu_seconds()
    started = time.perf_counter()
    outcome = job()
    seconds = time.perf_counter() - started
    return f"{outcome} | {seconds:.2f} | {server.cpu_seconds() - cpu:.2f} | {server.peak / 1e6:.0f}"


def run(server: Server, words: list[str]) -> None:
    def is_chosen(name: str) -> bool:
        return not words or any(word in name for word in words)

    small = server.post(COMPLETE, prompt="Hello", max_tokens=4)
    # On a CPU, programs are compiled at first use, which is no part of what is measured.
    small()
    server.post(COMPLETE, prompt="a", n=8, max_tokens=2000, ignore_eos=True, logprobs=0)()
    for n in (2, 16, 32, 128):
        server.post(COMPLETE, prompt="Hello", n=n, max_tokens=40, ignore_eos=True)()
    server.post(COMPLETE, prompt="Hello", structured_outputs={"regex": "a"})()
    server.post(CHAT, **photo_chat([(400, 300)], 0))()
    print(f"Idle, the server takes {server.resident() / 1e6:.0f} MB.\n")
    print("| Input | Result | Wall s | CPU s | Peak MB | /health s | Other client s |")
    for name, build in inputs(server).items():
        if is_chosen(name):
            job = build()
            with asking(partial(server.ask, "/health")) as health, asking(small) as other:
                cells = measure(server, job)
            print(f"| {name} | {cells} | {health.longest:.2f} | {other.longest:.2f} |", flush=True)

    print("\n| Work | Times | Result | Wall s | CPU s | Peak MB | CPU s in XLA |")
    for name, scaled in scales(server).items():
        for factor in (1, 10) if is_chosen(name) else ():
            job = scaled(factor)
            before = server.xla_seconds()
            cells = measure(server, job)
            in_xla = server.xla_seconds() - before
            print(f"| {name} | {factor} | {cells} | {in_xla:.2f} |", flush=True)

    with contextlib.closing(server.never_read()):
        time.sleep(1)
        started = time.perf_counter()
        server.process.terminate()
        status = server.process.wait()
    seconds = time.perf_counter() - started
    print(f"\nSIGTERM beside a client that never reads: status {status} after {seconds:.1f} s.")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        server = Server(Path(folder))
        try:
            server.wait_until_ready()
            run(server, sys.argv[1:])
        finally:
            server.process.kill()
            if server.peak > CAP:
                print("The server passed the cap on memory, and was killed.")


if __name__ == "__main__":
    main()
