"""What stands between a socket and the routes: the key, the limits, and the watch for a hang-up.

This is plain ASGI, because Starlette's BaseHTTPMiddleware hides a hang-up from what it wraps.
"""

from __future__ import annotations

import asyncio
import hmac
from collections.abc import Collection

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from jaxserve.server.capacity import Capacity, Ticket
from jaxserve.server.errors import error_response
from jaxserve.server.settings import LARGE_BODY_BYTES, Settings


class Guard:
    """Asks for the key everywhere but at /health, and supervises the routes at `json_paths`.

    Such a route finds its body in `scope["ticket"]`, and is cancelled when its client hangs up.
    However it ends, what the ticket holds is given back.
    """

    def __init__(self, app: ASGIApp, settings: Settings, json_paths: Collection[str]) -> None:
        self.app = app
        self.settings = settings
        self.json_paths = json_paths
        self.capacity = Capacity(settings)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] == "/health":
            return await self.app(scope, receive, send)
        ticket = Ticket(self.capacity)
        supervised = scope["path"] in self.json_paths
        with ticket.exits:
            try:
                self._check_key(Headers(scope=scope))
                if supervised:
                    await self._read_body(ticket, Headers(scope=scope), receive)
            except HTTPException as error:
                return await error_response(error, scope["path"])(scope, receive, send)
            except ClientDisconnect:
                return None
            if not supervised:
                return await self.app(scope, receive, send)
            scope["ticket"] = ticket
            await self._supervise(scope, receive, _closing_at_end(send, ticket))

    def _check_key(self, headers: Headers) -> None:
        if self.settings.api_key is None:
            return
        scheme, _, key = headers.get("authorization", "").partition(" ")
        matches = hmac.compare_digest(key.encode("latin-1"), self.settings.api_key.encode())
        if not matches or scheme.lower() != "bearer":
            message = "send the server's API key as 'Authorization: Bearer KEY'"
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})

    async def _read_body(self, ticket: Ticket, headers: Headers, receive: Receive) -> None:
        limit = self.settings.max_body_bytes
        length = int(headers.get("content-length", 0))
        too_large = f"the body may be {limit} bytes long (--max-body-bytes)"
        if length > limit:
            raise HTTPException(413, too_large)
        more = await self._read(ticket.body, receive, min(limit, LARGE_BODY_BYTES))
        if LARGE_BODY_BYTES < len(ticket.body) <= limit:
            await ticket.wait_to_upload(length or limit)  # the rest stays with the client meanwhile
            if more:
                await self._read(ticket.body, receive, limit)
        if len(ticket.body) > limit:
            raise HTTPException(413, too_large)

    async def _read(self, body: bytearray, receive: Receive, enough: int) -> bool:
        """Reads until the body ends or is longer than `enough`. Returns whether there is more."""
        more = True
        try:
            async with asyncio.timeout(self.settings.client_timeout):
                while more and len(body) <= enough:
                    message = await receive()
                    if message["type"] == "http.disconnect":
                        raise ClientDisconnect
                    body += message.get("body", b"")
                    more = message.get("more_body", False)
        except TimeoutError:
            text = "the body did not arrive in time (--client-timeout)"
            raise HTTPException(408, text, {"Connection": "close"}) from None
        return more

    async def _supervise(self, scope: Scope, receive: Receive, send: Send) -> None:
        # With the body read, the only message left is the disconnect, which the route never sees.
        route = asyncio.ensure_future(self.app(scope, asyncio.Queue().get, send))
        hang_up = asyncio.ensure_future(receive())
        try:
            await asyncio.wait((route, hang_up), return_when=asyncio.FIRST_COMPLETED)
        finally:
            hang_up.cancel()
            route.cancel()
            await asyncio.wait((route,))
        if not route.cancelled():
            route.result()


def _closing_at_end(send: Send, ticket: Ticket) -> Send:
    """Frees the ticket with the reply's last bytes, since the client may ask again at once."""

    async def send_and_close(message: Message) -> None:
        await send(message)
        if message["type"] == "http.response.body" and not message.get("more_body"):
            ticket.exits.close()

    return send_and_close
