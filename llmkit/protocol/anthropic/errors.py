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
    # On this code, the SDK's tool runner stops using threads, and sends the whole conversation.
    details = {"error_code": "thread_unsupported_request"} if failure.param == "thread" else None
    return MessagesError(MessagesErrorDetail(kind, message, details, failure.incident_id))
