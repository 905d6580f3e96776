"""OpenAI's error body."""

from llmkit.protocol.common.errors import Failure
from llmkit.protocol.openai.replies import ErrorDetail, ErrorResponse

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


def error_body(failure: Failure) -> ErrorResponse:
    detail = ErrorDetail(
        message=failure.message,
        type=_TYPES.get(failure.status, "BadRequestError"),
        param=failure.param,
        code=failure.status,
        incident_id=failure.incident_id,
    )
    return ErrorResponse(detail)
