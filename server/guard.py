"""What stands between a socket and the routes: the key, the limits, and the watch for a hang-up.

This is plain ASGI, because Starlette's BaseHTTPMiddleware hides a hang-up from what it wraps.
"""

from __future__ import annotations

import asyncio
import hmac
import time
from collections.abc import Collection
from contextlib import ExitStack

import numpy as np
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from jaxserve.server.errors import error_response
from jaxserve.server.settings import MAX_JSON_DEPTH, Settings

_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")


class Guard:
    """Asks for the key everywhere but at /health, and supervises the routes at `json_paths`.

    Such a route is cancelled when its client hangs up or stops reading. However it ends, the
    `ExitStack` in `scope["exits"]` is closed: that is where it puts whatever it holds.
    """

    def __init__(self, app: ASGIApp, settings: Settings, json_paths: Collection[str]) -> None:
        self.app = app
        self.settings = settings
        self.json_paths = json_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] == "/health":
            return await self.app(scope, receive, send)
        try:
            self._check_key(Headers(scope=scope))
            supervised = scope["path"] in self.json_paths
            body = await self._read_body(Headers(scope=scope), receive) if supervised else None
        except HTTPException as error:
            return await error_response(error)(scope, receive, send)
        except ClientDisconnect:
            return None
        if body is None:
            return await self.app(scope, receive, send)
        with ExitStack() as scope["exits"]:
            await self._supervise(scope, body, receive, send)

    def _check_key(self, headers: Headers) -> None:
        if self.settings.api_key is None:
            return
        scheme, _, key = headers.get("authorization", "").partition(" ")
        matches = hmac.compare_digest(key.encode("latin-1"), self.settings.api_key.encode())
        if not matches or scheme.lower() != "bearer":
            message = "send the server's API key as 'Authorization: Bearer KEY'"
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})

    async def _read_body(self, headers: Headers, receive: Receive) -> bytes:
        limit = self.settings.max_body_bytes
        body = bytearray()
        more = True
        too_large = HTTPException(413, f"the body may be {limit} bytes long (--max-body-bytes)")
        if int(headers.get("content-length", 0)) > limit:
            raise too_large
        try:
            async with asyncio.timeout(self.settings.client_timeout):
                while more:
                    message = await receive()
                    if message["type"] == "http.disconnect":
                        raise ClientDisconnect
                    body += message.get("body", b"")
                    more = message.get("more_body", False)
                    if len(body) > limit:
                        raise too_large
        except TimeoutError:
            message_text = "the body did not arrive in time (--client-timeout)"
            raise HTTPException(408, message_text, {"Connection": "close"}) from None
        whole = bytes(body)
        if _too_deep(whole):
            raise HTTPException(400, f"the body's JSON may nest {MAX_JSON_DEPTH} levels deep")
        return whole

    async def _supervise(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        unread: asyncio.Queue[Message] = asyncio.Queue()
        unread.put_nowait({"type": "http.request", "body": body})
        sending_since: float | None = None

        async def timed_send(message: Message) -> None:
            nonlocal sending_since
            sending_since = time.monotonic()
            await send(message)  # waits while the socket's buffer is full
            sending_since = None

        route = asyncio.ensure_future(self.app(scope, unread.get, timed_send))
        # With the body read, the only message left is the disconnect.
        hang_up = asyncio.ensure_future(receive())
        patience = self.settings.client_timeout
        try:
            while not (route.done() or hang_up.done()):
                await asyncio.wait(
                    (route, hang_up), timeout=patience / 2, return_when=asyncio.FIRST_COMPLETED
                )
                if sending_since is not None and time.monotonic() - sending_since > patience:
                    break
        finally:
            hang_up.cancel()
            route.cancel()
            await asyncio.wait((route,))
        if not route.cancelled():
            route.result()


def _too_deep(body: bytes) -> bool:
    """Judged before parsing, so that nothing recursive ever meets such a body."""
    if body.count(b"[") + body.count(b"{") <= MAX_JSON_DEPTH:
        return False
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"")
    outside_strings = b"".join(unescaped.split(b'"')[::2])
    steps = np.frombuffer(outside_strings.translate(_STEPS, _NOT_BRACKETS), np.int8)
    return bool(steps.cumsum(dtype=np.int32).max(initial=0) > MAX_JSON_DEPTH)
