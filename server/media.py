"""The images of a chat request. Nothing is fetched unless its host was allowed at start-up."""

from __future__ import annotations

import asyncio
from typing import Any

import aiohttp
from yarl import URL

from jaxserve.server.settings import MAX_IMAGE_BYTES, MAX_IMAGES, MAX_REQUEST_PIXELS, Settings
from jaxserve.vision.images import data_url_bytes, read_image

_REDIRECTS = 3
_TOO_LARGE = f"image_url: an image may be {MAX_IMAGE_BYTES} bytes long"


async def load_images(
    messages: list[dict[str, Any]], settings: Settings, max_pixels: int | None
) -> None:
    """Replaces each `image_url` part of the messages by one that holds the picture.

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
    if max_pixels is None:
        if parts:
            raise ValueError("image_url: this model takes only text")
        return
    if len(parts) > MAX_IMAGES:
        raise ValueError(f"image_url: a request may hold {MAX_IMAGES} images; got {len(parts)}")
    pixels_left = max(MAX_REQUEST_PIXELS, max_pixels)
    for part in parts:
        data = await read_url(_url(part), settings)
        image = await asyncio.to_thread(read_image, data, min(max_pixels, pixels_left))
        pixels_left -= image.width * image.height
        given = part.pop("image_url")
        if isinstance(given, dict):  # options beside the URL count as those of the part
            part.update({key: value for key, value in given.items() if key != "url"})
        part.update(type="image", image=image)


def _url(part: dict[str, Any]) -> str:
    match part.get("image_url"):
        case str(url) | {"url": str(url)}:
            return url
    raise ValueError('image_url must be {"url": "..."}')


async def read_url(url: str, settings: Settings) -> bytes:
    if url.startswith("data:"):
        data = data_url_bytes(url)
        if len(data) > MAX_IMAGE_BYTES:
            raise ValueError(_TOO_LARGE)
        return data
    try:
        async with asyncio.timeout(settings.media_timeout):
            return await _fetch(url, settings.allowed_media_domains)
    except TimeoutError:
        raise ValueError(f"image_url: no image after {settings.media_timeout:g} s") from None
    except (aiohttp.ClientError, OSError) as error:
        raise ValueError(f"image_url: could not be fetched ({type(error).__name__})") from None


async def _fetch(address: str, allowed: tuple[str, ...]) -> bytes:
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
