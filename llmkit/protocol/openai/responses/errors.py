"""The error codes of the Responses API, by which Codex decides whether to retry or to compact."""

from llmkit.errors import PromptTooLongError
from llmkit.protocol.common.errors import Failure
from llmkit.protocol.openai import errors
from llmkit.protocol.openai.replies import ErrorResponse


def error_code(failure: Failure) -> str:
    if isinstance(failure.cause, PromptTooLongError):
        return "context_length_exceeded"
    # A retry of a request that made the workers fail would only do so again.
    is_faulty = failure.status == 500 and failure.incident_id
    return "invalid_prompt" if is_faulty else "server_error"


def error_body(failure: Failure) -> ErrorResponse:
    body = errors.error_body(failure)
    if isinstance(failure.cause, PromptTooLongError):
        body.error.code = error_code(failure)
    return body
