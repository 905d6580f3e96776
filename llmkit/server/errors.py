"""Gives every failure OpenAI's shape."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from llmkit.errors import EngineError, LLMKitError, RequestError, UnavailableError
from llmkit.protocol.responses import ErrorDetail, ErrorResponse

_TYPES = {
    400: "BadRequestError",
    401: "AuthenticationError",
    404: "NotFoundError",
    405: "MethodNotAllowedError",
    408: "RequestTimeoutError",
    413: "RequestTooLargeError",
    431: "RequestTooLargeError",
    500: "InternalServerError",
    503: "ServiceUnavailableError",
}
_RETRY_AFTER_SECONDS = 3  # about one restart of the workers


class UnknownModelError(RequestError):
    """A request named a model that is not served here."""


class BodyTooLargeError(RequestError):
    """A request's body is more than the server will read."""


class UnauthorizedError(RequestError):
    """A request brought none of the server's keys."""


class CrowdedError(UnavailableError):
    """The server has all the open requests that it can hold."""


_STATUSES = {UnauthorizedError: 401, UnknownModelError: 404, BodyTooLargeError: 413}


def check_model(name: str | None, served: Sequence[str]) -> None:
    """A request may leave the model out."""
    if name and name not in served:
        raise UnknownModelError(
            f"The model {name[:200]!r} is not served here. "
            f"Use {served[0]!r}, or add the name to --served-model-name.",
            "model",
        )


def json_response(body: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(body), status, media_type="application/json")


def describe(error: Exception) -> ErrorResponse:
    if isinstance(error, RequestError):
        return error_body(_STATUSES.get(type(error), 400), str(error), error.param)
    if isinstance(error, LLMKitError):
        body = error_body(503 if isinstance(error, UnavailableError) else 500, str(error))
        body.error.incident_id = error.incident_id if isinstance(error, EngineError) else None
        return body
    return error_body(500, "llmkit met an error that it did not expect. The server's log has more.")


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


@contextmanager
def renaming(**names: str) -> Iterator[None]:
    """Report a refused field under the name that this route has for it."""
    try:
        yield
    except RequestError as error:
        old = error.param or ""
        if old not in names:
            raise
        raise RequestError(str(error).replace(old, names[old], 1), names[old]) from None


def error_body(status: int, message: str, param: str | None = None) -> ErrorResponse:
    kind = _TYPES.get(status, "BadRequestError")
    return ErrorResponse(ErrorDetail(message=message, type=kind, param=param, code=status))
