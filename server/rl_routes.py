"""The routes through which a trainer puts the engine to sleep and gives it new weights."""

import asyncio
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Query, Request
from pydantic import BaseModel, ConfigDict, ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from jaxserve.async_llm import AsyncLLM
from jaxserve.models.weights import lora
from jaxserve.models.weights.checkpoint import read_tensors
from jaxserve.server.settings import Settings

_MAX_JSON_BYTES = 2**16


class _Stored(BaseModel):
    model_config = ConfigDict(extra="forbid")
    path: str


def rl_routes(llm: AsyncLLM, settings: Settings) -> APIRouter:
    async def refuse_a_body(request: Request) -> None:
        """Ignoring {"mode": "keep"} would abort the very requests that it was sent to keep."""
        if request.scope["route"].endpoint is not load_weights:
            body = bytearray()
            await _receive(request, body.extend, _MAX_JSON_BYTES, settings)
            if body.strip() not in (b"", b"{}", b"null"):
                raise ValueError("this route takes no body; put its options in the query string")

    router = APIRouter(dependencies=[Depends(_screen), Depends(refuse_a_body)])
    one_upload = asyncio.Lock()

    @router.post("/sleep")
    async def sleep(level: int = 1) -> dict[str, bool]:
        await llm.sleep(level)
        return await is_sleeping()

    @router.post("/wake_up")
    async def wake_up(tags: Annotated[list[str] | None, Query()] = None) -> dict[str, bool]:
        await llm.wake_up(tags)
        return await is_sleeping()

    @router.get("/is_sleeping")
    async def is_sleeping() -> dict[str, bool]:
        return {"is_sleeping": await llm.is_sleeping()}

    @router.post("/pause")
    async def pause(mode: str = "abort", clear_cache: bool = True) -> dict[str, bool]:
        await llm.pause_generation(mode, clear_cache)
        return await is_paused()

    @router.post("/resume")
    async def resume() -> dict[str, bool]:
        await llm.resume_generation()
        return await is_paused()

    @router.get("/is_paused")
    async def is_paused() -> dict[str, bool]:
        return {"is_paused": await llm.is_paused()}

    @router.post("/reset_prefix_cache")
    async def reset_prefix_cache() -> dict[str, bool]:
        await llm.reset_prefix_cache()
        return {}

    @router.post("/load_weights")
    async def load_weights(request: Request) -> dict[str, int]:
        """Takes a safetensors file as the body, or {"path": ...} under --weights-folder."""
        kind = request.headers.get("content-type", "").partition(";")[0].strip()
        if kind == "application/octet-stream":
            async with one_upload:  # bounds the memory that uploads take
                version = await llm.load_weights(await _uploaded(request, settings))
        elif kind == "application/json":
            path = await _named(request, settings)
            is_adapter = (path / lora.CONFIG_FILE).is_file()
            version = await (llm.merge_lora(path) if is_adapter else llm.load_weights(path))
        else:
            message = "send safetensors as application/octet-stream, or a path as application/json"
            raise HTTPException(415, message)
        return {"weight_version": version}

    return router


async def _screen(request: Request) -> None:
    # Any web page can make a browser POST to a server on loopback, and most of these need no body.
    if "origin" in request.headers:
        raise HTTPException(403, "these routes take no requests from browsers")
    known = {parameter.name for parameter in request.scope["route"].dependant.query_params}
    unknown = request.query_params.keys() - known
    if unknown:
        raise ValueError(f"{min(unknown)[:200]}: not supported")


async def _uploaded(request: Request, settings: Settings) -> list[tuple[str, Any]]:
    """As a list, so that one bad tensor changes nothing."""
    with tempfile.NamedTemporaryFile() as file:
        await _receive(request, file.write, settings.max_weights_bytes, settings)
        file.flush()
        try:
            return await asyncio.to_thread(list, read_tensors(Path(file.name)))
        except ValueError as error:
            raise ValueError(str(error).replace(file.name, "the body")) from None


async def _named(request: Request, settings: Settings) -> Path:
    if settings.weights_folder is None:
        raise HTTPException(403, "start the server with --weights-folder to load from a path")
    body = bytearray()
    await _receive(request, body.extend, _MAX_JSON_BYTES, settings)
    try:
        name = _Stored.model_validate_json(body).path
    except ValidationError:
        raise ValueError('the body must be {"path": "a file or folder"}') from None
    try:
        path = (settings.weights_folder / name).resolve(strict=True)
        if path.is_relative_to(settings.weights_folder):
            return path
    except (OSError, ValueError, RuntimeError):
        pass
    # The same answer whether or not it exists, so that nothing is learnt of other folders.
    raise ValueError(f"path: {name[:200]!r} is not a file or folder under --weights-folder")


async def _receive(
    request: Request, write: Callable[[bytes], object], limit: int, settings: Settings
) -> None:
    too_large = HTTPException(413, f"the body may be {limit} bytes long; send any weights in parts")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    pieces = request.stream()
    size = 0
    try:
        while piece := await asyncio.wait_for(anext(pieces, b""), settings.client_timeout):
            size += len(piece)
            if size > limit:
                raise too_large
            write(piece)
    except (TimeoutError, ClientDisconnect):
        message = "the body stopped arriving (--client-timeout)"
        raise HTTPException(408, message, {"Connection": "close"}) from None
