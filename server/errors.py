"""Every failure as OpenAI's error object."""

from __future__ import annotations

import json
import logging
import re
from typing import Any

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.responses import Response

from jaxserve.errors import EngineAsleepError, EngineDeadError, EngineError

_TYPES = {401: "authentication_error", 404: "not_found_error", 429: "rate_limit_error"}
_MAX_MESSAGE = 2000  # characters; a message may quote the request
EXPECTED = (HTTPException, RequestValidationError, ValueError, EngineError)
# Where a message begins to quote the request, which only --enable-log-requests may log.
_QUOTATION = re.compile(r"; got |[ =(\[]['\"]")

logger = logging.getLogger(__name__)


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    """The status and the body that stand for an exception."""
    field = None
    match error:
        case HTTPException():
            status = error.status_code
            message = error.detail
        case RequestValidationError():
            status = 400
            field, message = _explain(error)
        case ValueError():
            status = 400
            message = str(error)
            # The validator starts a message with the name of the field.
            named = re.match(r"([\w.\[\]]+)(:| must| may)", message)
            field = named[1] if named else None
        case EngineAsleepError() | EngineDeadError():
            status = 503
            message = str(error)
        case EngineError():
            status = 500
            message = str(error)
        case _:
            status = 500
            message = "internal error; see the server's log"
    message = message[:_MAX_MESSAGE]
    kind = _TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
    return status, {"error": {"message": message, "type": kind, "param": field, "code": status}}


def error_response(error: Exception, path: str = "?") -> Response:
    """Also logs the refusal."""
    status, body = describe(error)
    reason = _QUOTATION.split(body["error"]["message"], maxsplit=1)[0]
    logger.warning("Refused a request for %.100r with %d: %.300r", path, status, reason)
    headers = error.headers if isinstance(error, HTTPException) else None
    return Response(json.dumps(body), status, headers, "application/json")


def _explain(error: RequestValidationError) -> tuple[str | None, str]:
    problems = error.errors()
    location = problems[0]["loc"][1:]
    if not location:
        return None, f"the body: {problems[0]['msg']}"
    lines = [
        ".".join(map(str, problem["loc"][1:]))[:200]
        + (": not supported" if problem["type"] == "extra_forbidden" else f": {problem['msg']}")
        for problem in problems[:4]
    ]
    return str(location[0])[:200], "; ".join(lines)
