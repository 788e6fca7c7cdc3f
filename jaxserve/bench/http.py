"""The throughput workload, streamed from a server, with the latencies that its clients see."""

from __future__ import annotations

import asyncio
import json
import time
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import numpy as np

from jaxserve.bench import waits
from jaxserve.bench.workloads import mixed_lengths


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
    requests: int = 256,
    concurrency: int | None = None,
    passes: int = 2,
    shrink: int = 1,
    api_key: str | None = None,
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
            results = []
            for divisor in (8 * shrink, *[shrink] * passes):
                bodies = _bodies(model, requests, divisor)
                results.append(await _pass(session, base, bodies, concurrency or requests))
        return _figures(model["id"], results[1:])

    try:
        return asyncio.run(run())
    except aiohttp.ClientError as error:
        raise ValueError(f"--url {url}: {type(error).__name__}: {error}") from None


def describe(figures: dict[str, Any]) -> str:
    lines = [
        f"{'throughput':<22} {figures['best_per_s']:>9,} tokens/s  "
        f"({figures['tokens']:,} in {min(figures['seconds']):.2f} s)"
    ]
    return "\n".join(lines + waits.describe(figures))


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
) -> tuple[float, _Seen]:
    seen = _Seen()
    queue = iter(bodies)
    start = time.perf_counter()

    async def client() -> None:
        for body in queue:
            await _stream(session, f"{base}/v1/completions", body, seen)

    await asyncio.gather(*(client() for _ in range(concurrency)))
    return time.perf_counter() - start, seen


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


def _figures(model: str, results: list[tuple[float, _Seen]]) -> dict[str, Any]:
    seconds, seen = max(results, key=lambda result: result[1].tokens / result[0])
    figures: dict[str, Any] = {
        "model": model,
        "name": "throughput_http",
        "tokens": seen.tokens,
        "seconds": [round(elapsed, 4) for elapsed, _ in results],
        "best_per_s": round(seen.tokens / seconds),
    }
    names = ("first_token", "between_tokens", "between_chunks")
    return figures | waits.percentiles({name: getattr(seen, name) for name in names})
