"""`jaxserve serve --replicas`: the server's own app in each replica, behind Ray Serve's proxy."""

from __future__ import annotations

import signal
import threading
from typing import Any

import ray
from fastapi import FastAPI
from ray import serve

from jaxserve.async_llm import AsyncLLM
from jaxserve.integrations.ray_cluster import place_replicas
from jaxserve.server.app import build_app
from jaxserve.server.process import http_url, prepare_interpreter
from jaxserve.server.service import Service
from jaxserve.server.settings import Settings

APPLICATION = "jaxserve"
_STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class Replica:
    def __init__(self, model: str, options: dict[str, Any], settings: Settings) -> None:
        _stay_on_loopback()
        self.service = Service(AsyncLLM(model, **options), settings)
        prepare_interpreter(self.service)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return build_app(self.service)

    async def check_health(self) -> None:
        """Ray replaces a replica for which this raises."""
        await self.service.llm.check_health(self.service.settings.step_timeout)


def _stay_on_loopback() -> None:
    """Ray Serve opens a port for each replica on all interfaces, and has no setting against it."""
    from ray.serve._private import replica

    if ray.util.get_node_ip_address() == "127.0.0.1":
        listen = replica.add_port_to_grpc_server
        replica.add_port_to_grpc_server = lambda server, address: listen(
            server, address.replace("[::]", "127.0.0.1")
        )


def _interrupt_once(*_: Any) -> None:
    """A second interrupt could stop the clean-up, and leave the replicas holding their GPUs."""
    for stop in _STOP_SIGNALS:
        signal.signal(stop, signal.SIG_IGN)
    raise KeyboardInterrupt


def serve_replicas(
    host: str,
    port: int,
    settings: Settings,
    model: str,
    options: dict[str, Any],
    replicas: int | None,
    address: str | None,
) -> None:
    """Returns after SIGTERM or SIGINT, having taken the replicas down."""
    if settings.rl_routes:
        raise ValueError("--enable-rl-routes cannot go with replicas: a call would reach only one")
    if not port:
        raise ValueError("--port 0 cannot go with replicas; name a port")
    count, resources = place_replicas(model, options, replicas, address)
    deployment = serve.deployment(
        name="engine",
        num_replicas=count,
        ray_actor_options=resources,
        # The engine does its own batching and queueing. Ray's default would hand it five at a time.
        max_ongoing_requests=settings.max_queued_sequences,
        graceful_shutdown_timeout_s=settings.drain_timeout,
        logging_config={"enable_access_log": False},
    )(serve.ingress()(Replica))
    serve.start(proxy_location="HeadOnly", http_options={"host": host, "port": port})
    try:
        for stop in _STOP_SIGNALS:
            signal.signal(stop, _interrupt_once)
        serve.run(deployment.bind(model, options, settings), name=APPLICATION)
        url = http_url(host, port)
        print(f"Serving {settings.model_names[0]} at {url} (replicas: {count})", flush=True)
        threading.Event().wait()
    except KeyboardInterrupt:
        pass
    finally:
        serve.delete(APPLICATION)
