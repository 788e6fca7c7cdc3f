"""Sends a reply: as server-sent events, or as one JSON body, which if long goes in blocks."""

from __future__ import annotations

import itertools
import logging
from collections.abc import AsyncIterator, Iterator
from typing import Any

from starlette.responses import Response, StreamingResponse

from jaxserve.async_llm import off_loop
from jaxserve.server import errors
from jaxserve.server.replies import Reply, to_json

Outputs = AsyncIterator[tuple[int, Any]]  # each with the index of its prompt
_BLOCK = 2**18  # characters

logger = logging.getLogger(__name__)


async def answer(outputs: Outputs, reply: Reply) -> Response:
    if reply.body.stream:
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        events = _events(outputs, reply)
        return StreamingResponse(events, headers=headers, media_type="text/event-stream")
    pieces = reply.whole({index: output async for index, output in outputs})
    first = await off_loop(_next_block, pieces)
    if len(first) < _BLOCK:
        return Response(first, media_type="application/json")
    blocks = _blocks(itertools.chain([first], pieces))
    return StreamingResponse(blocks, media_type="application/json")


async def _events(outputs: Outputs, reply: Reply) -> AsyncIterator[str]:
    try:
        async for index, output in outputs:
            chunks = reply.chunks(index, output)
            if reply.is_small(output):
                yield "".join(chunks)
            else:
                async for block in _blocks(chunks):
                    yield block
        yield reply.last_chunks()
    except Exception as error:
        if not isinstance(error, errors.EXPECTED):
            logger.exception("A stream failed")
        yield f"data: {to_json(errors.describe(error)[1])}\n\ndata: [DONE]\n\n"


async def _blocks(pieces: Iterator[str]) -> AsyncIterator[str]:
    """Long text, made off the event loop and no faster than the client reads it."""
    while block := await off_loop(_next_block, pieces):
        yield block


def _next_block(pieces: Iterator[str]) -> str:
    block = ""
    while len(block) < _BLOCK and (piece := next(pieces, None)):
        block += piece
    return block
