"""The throughput workload, streamed from a server, with the latencies that its clients see."""

from __future__ import annotations

import asyncio
import json
import time
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import numpy as np

from jaxserve.bench.figures import describe_throughput, describe_waits, of_fastest
from jaxserve.bench.workloads import Outcome, mixed_lengths


@dataclass
class _Seen:
    """What the clients of one pass saw. Times are in seconds."""

    tokens: int = 0
    first_token: list[float] = field(default_factory=list)
    between_chunks: list[float] = field(default_factory=list)
    between_tokens: list[float] = field(default_factory=list)


def measure(
    url: str,
    *,
    requests: int,
    concurrency: int | None,
    passes: int,
    shrink: int,
    api_key: str | None,
) -> dict[str, Any]:
    """The figures of the fastest pass. Without `concurrency`, all requests go at once."""
    base = url.rstrip("/").removesuffix("/v1")

    async def run() -> dict[str, Any]:
        async with aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            headers={"Authorization": f"Bearer {api_key}"} if api_key else None,
            timeout=aiohttp.ClientTimeout(sock_connect=30, sock_read=600),
        ) as session:
            async with session.get(f"{base}/v1/models") as response:
                await _check(response)
                model = (await response.json())["data"][0]
            clients = concurrency or requests
            warm_up = _bodies(model, requests, 8 * shrink)
            await _pass(session, base, warm_up, clients)
            outcomes = []
            seconds = []
            for _ in range(passes):
                bodies = _bodies(model, requests, shrink)
                start = time.perf_counter()
                outcomes.append(await _pass(session, base, bodies, clients))
                seconds.append(time.perf_counter() - start)
        return {"model": model["id"], "name": "throughput_http", **of_fastest(outcomes, seconds)}

    try:
        return asyncio.run(run())
    except aiohttp.ClientError as error:
        raise ValueError(f"--url {url}: {type(error).__name__}: {error}") from None


def describe(figures: dict[str, Any]) -> str:
    summary = f"{'throughput':<22} {describe_throughput(figures)}"
    return "\n".join([summary, *describe_waits(figures)])


def _bodies(model: dict[str, Any], count: int, divisor: int) -> list[bytes]:
    # Unseeded: the server outlives this run, and must not find the prompts in its prefix cache.
    rng = np.random.default_rng()
    # Special tokens lie at either end, and a vision model refuses a stray placeholder.
    low = 20
    high = int(0.9 * model.get("vocab_size", 30000))
    common = dict(model=model["id"], temperature=0.6, ignore_eos=True, stream=True)
    common["stream_options"] = {"include_usage": True, "continuous_usage_stats": True}
    return [
        json.dumps(
            {
                **common,
                "prompt": rng.integers(low, high, size=max(1, inputs // divisor)).tolist(),
                "max_tokens": max(1, outputs // divisor),
            }
        ).encode()
        for inputs, outputs in mixed_lengths(count)
    ]


async def _pass(
    session: aiohttp.ClientSession, base: str, bodies: list[bytes], concurrency: int
) -> Outcome:
    seen = _Seen()
    queue = iter(bodies)

    async def client() -> None:
        for body in queue:
            await _stream(session, f"{base}/v1/completions", body, seen)

    await asyncio.gather(*(client() for _ in range(concurrency)))
    waits = {
        "first_token": seen.first_token,
        "between_tokens": seen.between_tokens,
        "between_chunks": seen.between_chunks,
    }
    return Outcome(seen.tokens, waits)


async def _stream(session: aiohttp.ClientSession, url: str, body: bytes, seen: _Seen) -> None:
    last = time.perf_counter()
    tokens = 0
    async with session.post(url, data=body, headers={"Content-Type": "application/json"}) as reply:
        await _check(reply)
        async for line in reply.content:
            if not line.startswith(b"data: {"):
                continue
            now = time.perf_counter()
            chunk = json.loads(line[6:])
            if "error" in chunk:
                raise ValueError(f"the server failed a request: {chunk['error']}")
            new = chunk["usage"]["completion_tokens"] - tokens
            if new <= 0:
                continue
            if tokens:
                seen.between_chunks.append(now - last)
                seen.between_tokens += [(now - last) / new] * new
            else:
                seen.first_token.append(now - last)
            last = now
            tokens += new
    seen.tokens += tokens


async def _check(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        raise ValueError(f"{response.url} answered {response.status}: {await response.text()}")
