"""Anthropic's error body."""

from llmkit.errors import PromptTooLongError
from llmkit.protocol.anthropic.wire import MessagesError, MessagesErrorDetail
from llmkit.protocol.common.errors import Failure

_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}


def error_body(failure: Failure) -> MessagesError:
    message, cause = failure.message, failure.cause
    if isinstance(cause, PromptTooLongError):  # Claude Code compacts when it reads these words
        message = f"prompt is too long: {cause.tokens} tokens > {cause.most} maximum"
    kind = _TYPES.get(failure.status, "invalid_request_error")
    return MessagesError(MessagesErrorDetail(kind, message, failure.incident_id))
