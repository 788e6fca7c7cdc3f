"""From the bytes of a body to its checked fields. FastAPI would do this on the event loop."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Coroutine
from typing import Any, NamedTuple, get_type_hints

import numpy as np
from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import ValidationError
from starlette.exceptions import HTTPException

from jaxserve.server.capacity import Ticket
from jaxserve.server.protocol import Body
from jaxserve.server.settings import LARGE_BODY_BYTES, MAX_JSON_DEPTH, MAX_JSON_ITEMS
from jaxserve.text.codec import MAX_IDS

_JSON_TYPE = re.compile(r"application/([^;]*\+)?json\s*(;|$)", re.IGNORECASE)
_NOT_AN_OBJECT = "the body must be a JSON object in UTF-8, sent as application/json"
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'[]{},"'))
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_VALUE_BYTES = 48  # of a parsed number, and its places in lists
_ITEM_BYTES = 128


class BodyRoute(APIRoute):
    """A route whose endpoint takes `body` and `request`, behind the `Guard`."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        kind = get_type_hints(self.endpoint)["body"]

        async def handle(request: Request) -> Response:
            ticket: Ticket = request.scope["ticket"]
            # A web page can make a browser post other types, without asking the server first.
            if not _JSON_TYPE.match(request.headers.get("content-type", "")):
                raise HTTPException(400, _NOT_AN_OBJECT)
            if len(ticket.body) > LARGE_BODY_BYTES:
                await ticket.wait_to_prepare(len(ticket.body))
            max_values = ticket.capacity.max_json_values
            body, ticket.parsed_bytes = await ticket.run(parse, ticket.body, kind, max_values)
            ticket.body = bytearray()
            ticket.hold_while_preparing(ticket.parsed_bytes)
            return await self.endpoint(body, request)

        return handle


class Parsed(NamedTuple):
    body: Body
    size: int  # about the bytes that it takes


def parse(data: bytearray, kind: type[Body], max_values: int) -> Parsed:
    size = len(data) + _measure(data, max_values)
    try:
        fields = json.loads(data.decode("utf-8-sig", "surrogatepass"))
    except ValueError:
        fields = None
    if not isinstance(fields, dict):
        raise HTTPException(400, _NOT_AN_OBJECT)
    try:
        return Parsed(kind.model_validate(fields), size)
    except ValidationError as error:
        problems = error.errors(include_url=False, include_context=False, include_input=False)
    raise RequestValidationError([{**each, "loc": ("body", *each["loc"])} for each in problems])


def _measure(data: bytearray, max_values: int) -> int:
    """The memory that parsing adds. The parser holds the GIL, so its work is bounded beforehand."""
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"") if b"\\" in data else data
    marks = bytes(unescaped.translate(None, _NOT_STRUCTURE))
    items = marks.count(b'"') // 2
    if items <= MAX_JSON_ITEMS:
        marks = b"".join(marks.split(b'"')[::2])  # those outside strings
        items += marks.count(b"[") + marks.count(b"{")
    if items > MAX_JSON_ITEMS:
        message = f"the body's JSON may hold {MAX_JSON_ITEMS} strings, lists and objects"
        raise HTTPException(400, message)
    values = marks.count(b",") + 1
    if values > max_values:
        raise HTTPException(400, f"the body's JSON may hold {max_values} values (--max-body-bytes)")
    longest = max(MAX_IDS, max_values // 4)  # No field has a use for a longer list.
    if b"," * longest in marks:  # Of a list of numbers, only its commas are left.
        message = f"a list in the body's JSON may hold {longest} values (--max-body-bytes)"
        raise HTTPException(400, message)
    # The depth is a running sum of 1 and -1 for the brackets. At most MAX_JSON_ITEMS open, and the
    # parser stops at the first that closes nothing, so it reads at most twice that many.
    steps = np.frombuffer(marks.translate(_STEPS, b",")[: 2 * MAX_JSON_ITEMS], np.int8)
    if steps.cumsum(dtype=np.int32).max(initial=0) > MAX_JSON_DEPTH:
        raise HTTPException(400, f"the body's JSON may nest {MAX_JSON_DEPTH} levels deep")
    return values * _VALUE_BYTES + items * _ITEM_BYTES
