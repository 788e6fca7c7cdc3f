"""All that the tests do on Ray, in one cluster. `isolated.py` runs it, with MODEL and FOLDER."""

import json
import os
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

from jaxserve import SamplingParams
from tests.engines import TIGHT
from tests.parallel.isolated import require_isolation

OPTIONS = dict(TIGHT, devices="cpu")
PAIRS = [
    dict(id=index, context=f"{index}, one, two,", continuation=" three" * (1 + index % 3))
    for index in range(48)
]
CHATS = [
    dict(id=index, messages=[dict(role="user", content=f"Hello {index}")]) for index in range(3)
]
PARAMS = SamplingParams(n=2, max_tokens=5, seed=0, logprobs=0)
BODY = dict(model="m", prompt="one, two,", max_tokens=5, temperature=0)


def score_with_a_death(model, folder):
    from jaxserve.integrations import ray_data

    class Mortal(ray_data._Scorer):
        def __call__(self, batch):
            scored = super().__call__(batch)
            if 20 in batch["id"].to_pylist() and not (folder / "killed").exists():
                (folder / "killed").touch()
                os.kill(os.getpid(), 9)
            return scored.append_column("pid", [[os.getpid()] * len(batch)])

    ray_data._Scorer = Mortal
    return ray_data.score(PAIRS, model, replicas=2, batch_size=4, **OPTIONS).take_all()


def post(body, key):
    headers = {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}
    url = "http://127.0.0.1:8000/v1/completions"
    try:
        with urllib.request.urlopen(
            urllib.request.Request(url, json.dumps(body).encode(), headers)
        ) as reply:
            return reply.status, reply.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def listening():
    """The local address of every listening TCP socket, in the kernel's hexadecimal."""
    tables = (Path("/proc/net", name) for name in ("tcp", "tcp6"))
    rows = [row.split() for t in tables if t.exists() for row in t.read_text().splitlines()[1:]]
    return [row[1] for row in rows if row[3] == "0A"]


def serve(model, address):
    flags = f"--replicas 1 --ray-address {address} --served-model-name m --api-key key".split()
    flags += [f"--{name.replace('_', '-')}={value}" for name, value in OPTIONS.items()]
    command = [sys.executable, "-m", "jaxserve", "serve", model, *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            next(line for line in server.stdout if line.startswith("Serving"))
            bodies = BODY, BODY | dict(stream=True), BODY | dict(temperature=-1)
            replies = [*(post(body, "key") for body in bodies), post(BODY, "wrong")]
            sockets = listening()
        finally:
            server.terminate()
            server.communicate()
    return dict(replies=replies, listening=sockets, status=server.returncode)


def main(model, folder):
    require_isolation()
    # Ray counts cores, and would wait for ever for more on a small machine.
    os.environ["RAY_OVERRIDE_RESOURCES"] = '{"CPU": 3}'
    os.environ.pop("RAY_ADDRESS", None)
    import ray
    import ray.dashboard.agent  # Ray gives this 15 s to start, too few if it lacks its bytecode.

    from jaxserve.integrations import ray_data

    found = dict(scores=score_with_a_death(model, Path(folder)))
    found["chats"] = ray_data.generate(CHATS, model, PARAMS, **OPTIONS).take_all()
    found["server"] = serve(model, ray.get_runtime_context().gcs_address)
    Path(folder, "found.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
