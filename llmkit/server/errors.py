"""Turns errors into HTTP responses, with the headers that tell a client whether to retry."""

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from llmkit.errors import UnavailableError
from llmkit.protocol.openai.errors import UnauthorizedError, describe, error_body

_RETRY_AFTER_SECONDS = 3  # about one restart of the workers


class OverloadedError(UnavailableError):
    """The server has reached its limit on open requests."""


def json_response(body: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(body), status, media_type="application/json")


def error_response(error: Exception) -> Response:
    body = describe(error)
    response = json_response(body, body.error.code)
    if isinstance(error, OverloadedError):
        response.headers["connection"] = "close"
    if isinstance(error, UnauthorizedError):
        response.headers["www-authenticate"] = "Bearer"
    elif isinstance(error, UnavailableError):
        response.headers["retry-after"] = str(_RETRY_AFTER_SECONDS)
    elif body.error.incident_id:
        # OpenAI's SDKs retry a 500 by default, and this request would cause the same failure again.
        response.headers["x-should-retry"] = "false"
    return response


async def handle_error(request: Request, error: Exception) -> Response:
    """Starlette's exception handler. It also gives Starlette's own errors OpenAI's format."""
    if not isinstance(error, HTTPException):
        return error_response(error)
    message = f"{error.detail}: {request.method} {request.scope['path']}."
    response = json_response(error_body(error.status_code, message), error.status_code)
    response.headers.update(error.headers or {})
    return response
