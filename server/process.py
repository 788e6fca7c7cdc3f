"""The life of the server's process: bind, load, serve, drain, exit."""

from __future__ import annotations

import asyncio
import functools
import gc
import logging
import os
import signal
import socket
import sys
import time
from typing import Any

import uvicorn

from jaxserve.async_llm import AsyncLLM
from jaxserve.errors import EngineDeadError
from jaxserve.server.activity import ActivityLog
from jaxserve.server.app import build_app
from jaxserve.server.connection import Connection
from jaxserve.server.service import Service
from jaxserve.server.settings import Settings

logger = logging.getLogger(__name__)


class _Server(uvicorn.Server):
    """Leaves when the engine is dead or stuck, so that a supervisor can start a new one."""

    def __init__(self, service: Service) -> None:
        connection: Any = functools.partial(Connection, service.settings)
        config = uvicorn.Config(
            build_app(service),
            http=connection,
            log_level="warning",
            access_log=False,
            ws="none",
            lifespan="off",
            timeout_keep_alive=75,  # longer than clients keep theirs, so none reuses a closing one
            timeout_graceful_shutdown=int(service.settings.drain_timeout) + 5,
        )
        super().__init__(config)
        self.llm = service.llm
        self.settings = service.settings
        self.failure: str | None = None
        self.activity = ActivityLog(self.llm.metrics().stats, time.monotonic())

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        for host, port, *_ in (listener.getsockname() for listener in sockets or ()):
            print(f"Serving {self.settings.model_names[0]} at {http_url(host, port)}", flush=True)

    async def on_tick(self, counter: int) -> bool:
        await self._check_engine()
        now = time.monotonic()
        if self.settings.log_stats and self.activity.is_due(now):
            self.activity.write(self.llm.metrics().stats, now)
        return await super().on_tick(counter) or self.failure is not None

    async def _check_engine(self) -> None:
        try:
            await self.llm.check_health(self.settings.step_timeout)
        except EngineDeadError as error:
            self.failure = str(error)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        await self._check_engine()
        # Requests that outlast the drain get an error, rather than a connection cut in mid-reply.
        asyncio.get_running_loop().call_later(
            self.settings.drain_timeout, self.llm.abandon, "the server is shutting down"
        )
        await super().shutdown(sockets)


def serve(host: str, port: int, settings: Settings, engine_options: dict[str, Any]) -> None:
    """Returns after SIGTERM or SIGINT. Exits with status 1 if the engine fails."""
    # Bound first, so that a port in use is reported before minutes of loading.
    with _bind(host, port) as listener, AsyncLLM(**engine_options) as llm:
        service = Service(llm, settings)
        if service.defaults:
            logger.warning(
                "Requests that set no sampling option get the checkpoint's: %s. "
                "Turn this off with --generation-config none.",
                service.defaults,
            )
        server = _Server(service)
        prepare_interpreter(service)
        for stop in (signal.SIGTERM, signal.SIGINT):
            # Having drained, uvicorn raises the signal again, which would kill the process.
            signal.signal(stop, server.handle_exit)
        server.run([listener])
        if server.failure:
            logger.error("Exiting: %s", server.failure)
            os._exit(1)  # an orderly exit would wait for the device, which may never answer


def _bind(host: str, port: int) -> socket.socket:
    try:
        *kind, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        listener = socket.socket(*kind)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except OSError as error:
        raise ValueError(f"cannot listen at {host}:{port}: {error}") from None
    return listener


def http_url(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def prepare_interpreter(service: Service) -> None:
    """Removes the pauses that Python itself would add to serving."""
    codec = service.llm.codec
    if codec:
        # The first chat would otherwise import transformers, and hold up every stream meanwhile.
        hello = [{"role": "user", "content": "Hello"}]
        template = service.settings.chat_template
        try:
            codec.render_chat(hello, chat_template=template)
        except ValueError:
            if template:  # a model may have none, but one that was given has to work
                raise
    # The engine's thread gives up the GIL many times a step, and by default waits up to 5 ms to
    # get it back each time.
    sys.setswitchinterval(0.0005)
    # Without this, each full collection walks all that start-up made, while the device idles.
    gc.collect()
    gc.freeze()
