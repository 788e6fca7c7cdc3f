"""The bounds on one connection, which uvicorn lacks: its headers, and a client that stalls."""

from __future__ import annotations

import asyncio
import time
from http import HTTPStatus
from typing import Any

from starlette.exceptions import HTTPException
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from jaxserve.server.errors import error_response
from jaxserve.server.settings import MAX_HEAD_BYTES, MAX_PIPELINED, Settings

_PATIENCE_AT_EXIT = 2.0  # seconds that a stalled client may hold up a shutdown


class Connection(HttpToolsProtocol):
    def __init__(self, settings: Settings, **options: Any) -> None:
        super().__init__(**options)
        self._patience = settings.client_timeout
        self._is_exiting = False
        self._head_bytes = 0  # since the last byte of a body, so trailers count too
        self._last_received = time.monotonic()
        self._request_began: float | None = self._last_received  # None between two requests
        self._last_sent = self._last_received
        self._unsent = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._timer = self.loop.call_later(self._patience / 4, self._check)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def shutdown(self) -> None:
        super().shutdown()
        self._is_exiting = True
        self._patience = min(self._patience, _PATIENCE_AT_EXIT)
        self._timer.cancel()
        self._check()

    def data_received(self, data: bytes) -> None:
        self._last_received = time.monotonic()
        while data and not self.transport.is_closing():
            if self._request_began is None:
                self._request_began = self._last_received
            room = MAX_HEAD_BYTES - self._head_bytes
            piece = data[:room]
            data = data[room:]
            self._head_bytes += len(piece)
            super().data_received(piece)
            if self._head_bytes >= MAX_HEAD_BYTES:
                self._refuse(431, f"the URL and headers may be {MAX_HEAD_BYTES} bytes long")
            elif len(self.pipeline) > MAX_PIPELINED:
                self.transport.abort()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._request_began = self._last_received

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        self._request_began = None
        super().on_message_complete()

    def resume_writing(self) -> None:
        self._last_sent = time.monotonic()
        super().resume_writing()

    @property
    def _is_answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _check(self) -> None:
        """Ends the connection if its client has stopped reading a reply, or sending a request."""
        self._timer = self.loop.call_later(self._patience / 4, self._check)
        now = time.monotonic()
        unsent = self.transport.get_write_buffer_size()
        if unsent < self._unsent or not self._unsent:
            self._last_sent = now
        self._unsent = unsent
        if now - self._last_sent > self._patience:
            self.transport.abort()  # `close` would wait for the client to read
        elif self._request_began is None:
            return
        elif not self._is_answering:  # A route that reads a body has its own timeout.
            if now - self._request_began > self._patience:
                self._refuse(408, "the request did not arrive in time (--client-timeout)")
        elif self._is_exiting and now - self._last_received > self._patience:
            self.transport.abort()

    def _refuse(self, status: int, message: str) -> None:
        if self.transport.is_closing():
            return
        if not self._is_answering:
            response = error_response(HTTPException(status, message, {"Connection": "close"}))
            lines = [f"HTTP/1.1 {status} {HTTPStatus(status).phrase}".encode()]
            lines += [b": ".join(header) for header in response.raw_headers]
            self.transport.write(b"\r\n".join([*lines, b"", response.body]))
        self.transport.close()
