"""The routes."""

from fastapi import APIRouter, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest

from jaxserve import __version__
from jaxserve.server import errors
from jaxserve.server.body import BodyRoute
from jaxserve.server.guard import Guard
from jaxserve.server.metrics import EngineMetrics
from jaxserve.server.protocol import (
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    ErrorReply,
    TokenizeBody,
)
from jaxserve.server.replies import Json, to_json
from jaxserve.server.rl_routes import rl_routes
from jaxserve.server.rollout_routes import add_rollout_routes
from jaxserve.server.service import Service


def build_app(service: Service) -> FastAPI:
    # The interactive documentation is left out, since it loads scripts from another host.
    app = FastAPI(
        title="jaxserve",
        version=__version__,
        docs_url=None,
        redoc_url=None,
        responses={"4XX": {"model": ErrorReply}, "5XX": {"model": ErrorReply}},
    )
    for kind in (*errors.EXPECTED, Exception):
        app.add_exception_handler(kind, _refuse)
    registry = CollectorRegistry()
    registry.register(EngineMetrics(service.llm))

    posts = APIRouter(route_class=BodyRoute)

    @posts.post("/v1/completions")
    async def completions(body: CompletionBody, request: Request) -> Response:
        return await service.complete(body, request.scope["ticket"])

    @posts.post("/v1/chat/completions")
    async def chat_completions(body: ChatBody, request: Request) -> Response:
        return await service.chat(body, request.scope["ticket"])

    @posts.post("/tokenize")
    async def tokenize(body: TokenizeBody, request: Request) -> Response:
        return await service.tokenize(body, request.scope["ticket"])

    @posts.post("/detokenize")
    async def detokenize(body: DetokenizeBody, request: Request) -> Response:
        return await service.detokenize(body, request.scope["ticket"])

    if service.settings.rl_routes:
        add_rollout_routes(app, posts, service)
    app.include_router(posts)
    json_paths = [route.path for route in posts.routes if isinstance(route, BodyRoute)]
    app.add_middleware(Guard, settings=service.settings, json_paths=json_paths)

    @app.get("/v1/models")
    async def models() -> Response:
        return _json({"object": "list", "data": service.models()})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return _json(service.model(name))

    @app.get("/health")
    async def health() -> Response:
        await service.llm.check_health()
        return _json({"status": "ok"})

    @app.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/version")
    async def server_version() -> Response:
        return _json({"version": __version__})

    if service.settings.rl_routes:
        app.include_router(rl_routes(service.llm, service.settings))
    return app


async def _refuse(request: Request, error: Exception) -> Response:
    return errors.error_response(error, request.scope["path"])


def _json(content: Json) -> Response:
    return Response(to_json(content), media_type="application/json")
