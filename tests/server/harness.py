"""A real server process on loopback, and ways to talk to it."""

import contextlib
import http.client
import json
import os
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import openai

from tests import engines

KEY = "open-sesame"
HEADERS = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"}


def as_flags(options):
    return " ".join(f"--{name.replace('_', '-')} {value}" for name, value in options.items())


TIGHT, ROOMY = as_flags(engines.TIGHT), as_flags(engines.ROOMY)


def wait_for(condition, patience=120):
    deadline = time.monotonic() + patience
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return result


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


class Server:
    def __init__(self, folder, model, flags, *more_flags):
        self.orders, self.log = Path(folder) / "orders", Path(folder) / "log"
        self.orders.write_text("")
        command = [sys.executable, "-m", "tests.server.faulty", self.orders, "serve", model]
        command += ["--devices", "cpu", "--port", "0"]
        command += ["--served-model-name", "m", "alias", *flags.split(), *more_flags]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                command,
                stdout=log,
                stderr=log,
                cwd=Path(__file__).parents[2],
                env=os.environ | {"JAXSERVE_API_KEY": KEY},
            )

    def __enter__(self):
        def announced():
            assert self.process.poll() is None, self.log.read_text()
            return re.search(r"Serving m at (http://127.0.0.1:(\d+))\n", self.log.read_text())

        try:
            found = wait_for(announced)
        except BaseException:
            self.__exit__()
            raise
        self.url, self.port = found[1], int(found[2])
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=KEY, max_retries=0)
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def send(self, path, body=None, headers=HEADERS):
        """The connection of a request whose reply has not been read."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, headers)
        return connection

    def ask(self, path, body=None, headers=HEADERS):
        return read(self.send(path, body, headers))

    def ok(self, path, **body):
        status, reply = self.ask(path, body or None)
        assert status == 200, reply
        return reply

    def metrics(self):
        lines = re.findall(r"^jaxserve:(\S+) (\S+)$", self.ok("/metrics"), re.MULTILINE)
        return {name: float(value) for name, value in lines}

    def wait_until_empty(self):
        wait_for(lambda: (now := self.metrics())["requests"] == now["kv_pages_in_use"] == 0)

    def order(self, order):
        draft = self.orders.with_suffix(".draft")
        draft.write_text(order)
        draft.replace(self.orders)

    @contextlib.contextmanager
    def held(self, body):
        """Sends a completion, and stops the engine in its first step until the block ends."""
        self.wait_until_empty()
        self.orders.with_suffix(".held").unlink(missing_ok=True)
        self.order("hold")
        try:
            connection = self.send("/v1/completions", body)
            wait_for(self.orders.with_suffix(".held").exists)
            yield connection
        finally:
            if self.orders.read_text() == "hold":
                self.order("")


def read(connection):
    """The status and the body: parsed JSON, a list of a stream's chunks, or text."""
    with contextlib.closing(connection):
        response = connection.getresponse()
        text, kind = response.read().decode(), response.getheader("Content-Type")
    if kind.startswith("text/event-stream"):
        *events, done = (event.removeprefix("data: ") for event in text.split("\n\n")[:-1])
        assert done == "[DONE]"
        return response.status, [strict_json(event) for event in events]
    return response.status, strict_json(text) if kind == "application/json" else text


def exchange(server, data):
    """Sends raw bytes, and returns all that comes until the server ends the connection."""
    reply = b""
    connection = socket.create_connection(("127.0.0.1", server.port), 120)
    with connection, contextlib.suppress(ConnectionError):
        connection.sendall(data)
        while block := connection.recv(2**16):
            reply += block
    return reply


def added_up(chunks):
    """The choices of a stream, joined into those of a whole reply."""

    def add(total, piece):
        for key, value in piece.items():
            if key == "finish_reason":
                assert total.get(key) is None, "a choice went on after its end"
            if total.get(key) is None:
                total[key] = value
            elif isinstance(value, dict):
                add(total[key], value)
            elif value is not None and key != "index":
                total[key] += value

    choices = {}
    for chunk in chunks:
        for choice in chunk["choices"]:
            add(choices.setdefault(choice["index"], {}), choice)
    for choice in choices.values():
        if "delta" in choice:
            choice["message"] = choice.pop("delta")
    return [choices[index] for index in sorted(choices)]
