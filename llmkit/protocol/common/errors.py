"""The errors that only an API has, and what any API tells a client about an error."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from llmkit.errors import (
    EngineError,
    EngineStoppedError,
    LLMKitError,
    RequestError,
    UnavailableError,
)


class NotFoundError(RequestError):
    """A request named a model that is not served here, or a response that is not stored."""


class BodyTooLargeError(RequestError):
    """A request's body is more than the server will read."""


class UnauthorizedError(RequestError):
    """A request did not have any of the server's API keys."""


_STATUSES = {UnauthorizedError: 401, NotFoundError: 404, BodyTooLargeError: 413}


class Failure(NamedTuple):
    """An error as a client may see it. Each API puts it in a body of its own."""

    status: int
    message: str
    param: str | None = None
    incident_id: str | None = None
    cause: Exception | None = None

    @classmethod
    def of(cls, error: Exception) -> "Failure":
        """The text of an unexpected error is not revealed."""
        if isinstance(error, RequestError):
            return cls(_STATUSES.get(type(error), 400), str(error), error.param, cause=error)
        if not isinstance(error, LLMKitError):
            return cls(
                500, "llmkit met an error that it did not expect. The server's log has more."
            )
        message = str(error)
        incident_id = error.incident_id if isinstance(error, EngineError) else None
        if isinstance(error, EngineStoppedError):
            see = f"incident {incident_id}" if incident_id else "the server's log"
            message = f"The engine has stopped after a failure. See {see}."
        return cls(503 if isinstance(error, UnavailableError) else 500, message, None, incident_id)


def unreadable(path: str, kind: str) -> RequestError:
    """Returns the error for content that is neither text nor an image."""
    field = path.partition("[")[0]
    return RequestError(
        f"{path} is of type {kind!r}, but llmkit reads only text and images.", field
    )


@contextmanager
def renaming(**names: str) -> Iterator[None]:
    """Makes an error name its field as this route does. `names` maps the frontend's names."""
    try:
        yield
    except RequestError as error:
        if (old := error.param or "") in names:
            error.args, error.param = (str(error).replace(old, names[old], 1),), names[old]
        raise
