"""Describes any error in OpenAI's format, with its status code."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from llmkit.errors import (
    EngineError,
    EngineStoppedError,
    LLMKitError,
    RequestError,
    UnavailableError,
)
from llmkit.protocol.openai.responses import ErrorDetail, ErrorResponse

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


class UnknownModelError(RequestError):
    """A request named a model that is not served here."""


class BodyTooLargeError(RequestError):
    """A request's body is more than the server will read."""


class UnauthorizedError(RequestError):
    """A request did not have any of the server's API keys."""


_STATUSES = {UnauthorizedError: 401, UnknownModelError: 404, BodyTooLargeError: 413}


def check_model(name: str | None, served: Sequence[str]) -> None:
    """Refuses a model name that is not served. A request may omit the name."""
    if name and name not in served:
        raise UnknownModelError(
            f"The model {name[:200]!r} is not served here. "
            f"Use {served[0]!r}, or add the name to --served-model-name.",
            "model",
        )


def describe(error: Exception) -> ErrorResponse:
    """Returns the response body for an error. The text of an unexpected error is not revealed."""
    if isinstance(error, RequestError):
        return error_body(_STATUSES.get(type(error), 400), str(error), error.param)
    if isinstance(error, LLMKitError):
        message = str(error)
        if isinstance(error, EngineStoppedError):
            see = f"incident {error.incident_id}" if error.incident_id else "the server's log"
            message = f"The engine has stopped after a failure. See {see}."
        body = error_body(503 if isinstance(error, UnavailableError) else 500, message)
        body.error.incident_id = error.incident_id if isinstance(error, EngineError) else None
        return body
    return error_body(500, "llmkit met an error that it did not expect. The server's log has more.")


def error_body(status: int, message: str, param: str | None = None) -> ErrorResponse:
    kind = _TYPES.get(status, "BadRequestError")
    return ErrorResponse(ErrorDetail(message=message, type=kind, param=param, code=status))


@contextmanager
def renaming(**names: str) -> Iterator[None]:
    """Makes an error name its field as this route does. `names` maps the frontend's names."""
    try:
        yield
    except RequestError as error:
        old = error.param or ""
        if old not in names:
            raise
        raise RequestError(str(error).replace(old, names[old], 1), names[old]) from None
