"""A trainer's calls to `jaxserve serve --enable-rl-routes`."""

from __future__ import annotations

import base64
import dataclasses
import io
import itertools
import os
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import requests
from safetensors.torch import save

from jaxserve.errors import EngineError

_PART_BYTES = 2**29  # of one upload, unless a single tensor is larger
_REQUESTS_AT_ONCE = 256
_CONNECT_SECONDS = 30


class Sample(NamedTuple):
    token_ids: list[int]
    logprobs: list[float]
    sampling_mask: list[list[int]] | None = None


class Client:
    def __init__(self, url: str, timeout: float) -> None:
        """Waits up to `timeout` seconds for the server to start."""
        self.url = url.rstrip("/")
        key = os.environ.get("JAXSERVE_API_KEY")
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        deadline = time.monotonic() + timeout
        while True:
            try:
                self.info = self._call("GET", "/server_info")
                return
            except requests.ConnectionError as error:
                if time.monotonic() > deadline:
                    raise ConnectionError(
                        f"no server answered at {self.url} within {timeout:g} s; "
                        "start `jaxserve serve MODEL --enable-rl-routes`"
                    ) from error
                time.sleep(1)

    def load_weights(self, weights: Iterable[tuple[str, Any]]) -> None:
        """Other clients' requests wait meanwhile, so that none runs on a mixture of old and new."""
        headers = {"Content-Type": "application/octet-stream"}
        self._call("POST", "/pause?mode=keep")
        try:
            for part in _parts(weights):
                self._call("POST", "/load_weights", headers, data=save(part))
        finally:
            self._call("POST", "/resume")

    def sample(self, prompts: list[dict[str, Any]], sampling: dict[str, Any]) -> list[Sample]:
        """One for each prompt. A run of equal prompts is one request."""
        if dataclasses.is_dataclass(sampling.get("structured_outputs")):
            sampling = sampling | {"structured_outputs": vars(sampling["structured_outputs"])}

        def ask(run: list[dict[str, Any]]) -> list[Sample]:
            images = run[0].get("multi_modal_data", {}).get("image", [])
            body = sampling | dict(
                prompt=run[0]["prompt_token_ids"],
                images=[_data_url(image) for image in images],
                n=len(run),
            )
            reply = self._call("POST", "/rollouts", json=body)
            return [
                Sample(sample["token_ids"], sample["logprobs"], sample.get("sampling_mask"))
                for sample in reply["samples"]
            ]

        runs = [list(run) for _, run in itertools.groupby(prompts)]
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            return [sample for samples in pool.map(ask, runs) for sample in samples]

    def _call(
        self, method: str, path: str, headers: dict[str, str] | None = None, **body: Any
    ) -> dict[str, Any]:
        headers = self._headers | (headers or {})
        timeout = (_CONNECT_SECONDS, None)
        url = self.url + path
        while True:
            reply = requests.request(method, url, headers=headers, timeout=timeout, **body)
            if reply.status_code != 429:
                break
            time.sleep(1)  # The queue is full, most likely of this batch's other requests.
        if not reply.ok:
            hints = {401: "; set JAXSERVE_API_KEY", 404: "; start it with --enable-rl-routes"}
            raise EngineError(
                f"the server answered {reply.status_code} to {path}: {reply.text:.1000}"
                + hints.get(reply.status_code, "")
            )
        return reply.json()


def _parts(weights: Iterable[tuple[str, Any]]) -> Iterator[dict[str, Any]]:
    """Copies on the host, since a gathered weight lasts only until the next is read."""
    part: dict[str, Any] = {}
    size = 0
    for name, tensor in weights:
        if part and size + tensor.nbytes > _PART_BYTES:
            yield part
            part = {}
            size = 0
        part[name] = tensor.detach().to("cpu", copy=True).contiguous()
        size += tensor.nbytes
    yield part


def _data_url(image: Any) -> str:
    """As PNG, so that the engine sees the very pixels that the trainer does."""
    file = io.BytesIO()
    image.convert("RGB").save(file, "PNG", compress_level=1)
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
