"""Gives every failure OpenAI's shape."""

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from llmkit.errors import UnavailableError
from llmkit.protocol.openai.errors import UnauthorizedError, describe, error_body

_RETRY_AFTER_SECONDS = 3  # about one restart of the workers


class CrowdedError(UnavailableError):
    """The server has all the open requests that it can hold."""


def json_response(body: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(body), status, media_type="application/json")


def error_response(error: Exception) -> Response:
    body = describe(error)
    response = json_response(body, body.error.code)
    if isinstance(error, CrowdedError):
        response.headers["connection"] = "close"
    if isinstance(error, UnauthorizedError):
        response.headers["www-authenticate"] = "Bearer"
    elif isinstance(error, UnavailableError):
        response.headers["retry-after"] = str(_RETRY_AFTER_SECONDS)
    elif body.error.incident_id:
        # OpenAI's SDKs repeat a 500 unless told not to, and this request would do its harm again.
        response.headers["x-should-retry"] = "false"
    return response


async def handle_error(request: Request, error: Exception) -> Response:
    if not isinstance(error, HTTPException):
        return error_response(error)
    message = f"{error.detail}: {request.method} {request.scope['path']}."
    response = json_response(error_body(error.status_code, message), error.status_code)
    response.headers.update(error.headers or {})
    return response
