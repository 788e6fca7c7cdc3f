"""The images of a chat request. Nothing is fetched unless its host was allowed at start-up."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any

import aiohttp
from yarl import URL

from jaxserve.async_llm import off_loop
from jaxserve.server.capacity import Ticket
from jaxserve.server.settings import MAX_IMAGE_BYTES, MAX_IMAGES, MAX_REQUEST_PIXELS, Settings
from jaxserve.vision.images import count_pixels, data_url_bytes

_REDIRECTS = 3
_USUAL_BYTES = 4 * 2**20  # set aside for an image before it is fetched
_TOO_LARGE = f"image_url: an image may be {MAX_IMAGE_BYTES} bytes long"


async def load_images(
    messages: list[dict[str, Any]], settings: Settings, max_pixels: int | None, ticket: Ticket
) -> None:
    """Replaces each `image_url` part of the messages by one that holds the picture's file.

    It returns when the request may decode them, which the engine does as it resizes them.
    `max_pixels` is the limit for one image, or None for a model that takes only text.
    """
    parts = [
        part
        for message in messages
        if isinstance(message.get("content"), list)
        for part in message["content"]
        if part.get("type") != "text"
    ]
    # The Python API's other parts may name local files, which a client must not reach.
    if any(part.get("type") != "image_url" for part in parts):
        raise ValueError('messages: the type of a content part must be "text" or "image_url"')
    if not parts:
        return
    if max_pixels is None:
        raise ValueError("image_url: this model takes only text")
    if len(parts) > MAX_IMAGES:
        raise ValueError(f"image_url: a request may hold {MAX_IMAGES} images; got {len(parts)}")
    remote = sum(not _url(part).startswith("data:") for part in parts)
    if remote:
        await ticket.wait_to_upload(remote * _USUAL_BYTES)
    limit = max(MAX_REQUEST_PIXELS, max_pixels)
    pixels = 0
    for part in parts:
        url = _url(part)
        if url.startswith("data:"):
            data = await ticket.run(_decode_url, url)
            ticket.parsed_bytes -= len(url)
        else:
            data = await fetch_url(url, settings, ticket.count_download)
        pixels += await off_loop(count_pixels, data, max_pixels)
        if pixels > limit:
            raise ValueError(f"image_url: the images of a request may have {limit} pixels in all")
        given = part.pop("image_url")
        if isinstance(given, dict):  # options beside the URL count as those of the part
            part.update({key: value for key, value in given.items() if key != "url"})
        part.update(type="image", image=data)
    await ticket.wait_to_decode(pixels)


def _url(part: dict[str, Any]) -> str:
    match part.get("image_url"):
        case str(url) | {"url": str(url)}:
            return url
    raise ValueError('image_url must be {"url": "..."}')


def _decode_url(url: str) -> bytes:
    data = data_url_bytes(url)
    if len(data) > MAX_IMAGE_BYTES:
        raise ValueError(_TOO_LARGE)
    return data


async def fetch_url(url: str, settings: Settings, count: Callable[[int], None]) -> bytes:
    """`count` is told the size of each block, and may refuse it."""
    try:
        async with asyncio.timeout(settings.media_timeout):
            return await _fetch(url, settings.allowed_media_domains, count)
    except TimeoutError:
        raise ValueError(f"image_url: no image after {settings.media_timeout:g} s") from None
    except (aiohttp.ClientError, OSError) as error:
        raise ValueError(f"image_url: could not be fetched ({type(error).__name__})") from None


async def _fetch(address: str, allowed: tuple[str, ...], count: Callable[[int], None]) -> bytes:
    url = _allowed(URL(), address, allowed)
    plain = {"Accept-Encoding": "identity"}
    async with aiohttp.ClientSession(headers=plain, auto_decompress=False) as session:
        for _ in range(_REDIRECTS + 1):
            async with session.get(url, allow_redirects=False) as response:
                if response.status in (301, 302, 303, 307, 308):
                    url = _allowed(url, response.headers.get("Location", ""), allowed)
                    continue
                if response.status != 200:
                    raise ValueError(f"image_url: its host answered {response.status}")
                data = bytearray()
                async for block in response.content.iter_any():
                    count(len(block))
                    data += block
                    if len(data) > MAX_IMAGE_BYTES:
                        raise ValueError(_TOO_LARGE)
                return bytes(data)
    raise ValueError(f"image_url: more than {_REDIRECTS} redirects")


def _allowed(base: URL, address: str, allowed: tuple[str, ...]) -> URL:
    """The parsed URL is both checked and fetched, so the two cannot read it differently."""
    try:
        url = base.join(URL(address))
        names = {url.host, f"{url.host}:{url.port}"}
    except (ValueError, IndexError):
        raise ValueError("image_url: not a valid URL") from None
    if url.scheme not in ("http", "https") or names.isdisjoint(name.lower() for name in allowed):
        raise ValueError(
            "image_url: send a data URL, or an http(s) URL of a host in --allowed-media-domains"
        )
    return url
