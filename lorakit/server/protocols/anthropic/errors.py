"""Anthropic's shape of error."""

from lorakit.base.errors import ContextOverflowError
from lorakit.server.http.failures import Failure
from lorakit.server.service.protocol import Json

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def error_reply(failure: Failure) -> tuple[int, Json]:
    message = failure.message
    cause = failure.error
    if isinstance(cause, ContextOverflowError):
        # This API has no code for it, so clients look for these words, and then shorten their history.
        message = f"prompt is too long: {cause.prompt_tokens} tokens > {cause.limit - 1} maximum. {message}"
    error: Json = {"type": _ERROR_TYPES.get(failure.status, "invalid_request_error"), "message": message}
    if failure.field == "thread":  # on this, the `anthropic` package's tool runner goes on without one
        error["details"] = {"error_code": "thread_unsupported_request"}
    return failure.status, {"type": "error", "error": error}
