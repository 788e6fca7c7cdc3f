"""Every failure as OpenAI's error object."""

from __future__ import annotations

import json
import re
from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response

from jaxserve.errors import EngineAsleepError, EngineDeadError, EngineError

_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}
EXPECTED = (HTTPException, RequestValidationError, ValueError, EngineError)


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    """The status and the body that stand for an exception."""
    field = None
    match error:
        case HTTPException():
            status, message = error.status_code, error.detail
        case RequestValidationError():
            status, (field, message) = 400, _explain(error)
        case ValueError():
            status, message = 400, str(error)
            # The validator starts a message with the name of the field.
            field = (
                named[1] if (named := re.match(r"([\w.\[\]]+)(:| must| may)", message)) else None
            )
        case EngineAsleepError() | EngineDeadError():
            status, message = 503, str(error)
        case EngineError():
            status, message = 500, str(error)
        case _:
            status, message = 500, "internal error; see the server's log"
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    return status, {"error": {"message": message, "type": kind, "param": field, "code": status}}


def error_response(error: Exception) -> Response:
    status, body = describe(error)
    headers = error.headers if isinstance(error, HTTPException) else None
    return Response(json.dumps(body), status, headers, "application/json")


def _explain(error: RequestValidationError) -> tuple[str | None, str]:
    problems = error.errors()
    place = problems[0]["loc"][1:]
    if problems[0]["type"] == "json_invalid" or not place:
        return None, "the body must be a JSON object, sent as application/json"
    lines = [
        ".".join(map(str, problem["loc"][1:]))[:200]
        + (": not supported" if problem["type"] == "extra_forbidden" else f": {problem['msg']}")
        for problem in problems[:4]
    ]
    return str(place[0])[:200], "; ".join(lines)
