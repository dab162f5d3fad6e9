"""OpenAI's shape of error."""

from lorakit.base.errors import ContextOverflowError, UnknownAdapterError
from lorakit.server.http.failures import Failure
from lorakit.server.service.protocol import Json

_CODES_BY_STATUS = {401: "invalid_api_key", 429: "rate_limit_exceeded"}


def error_reply(failure: Failure) -> tuple[int, Json]:
    error: Json = {
        "message": failure.message,
        "type": "invalid_request_error" if failure.status < 500 else "server_error",
        "param": failure.field,
        "code": _code(failure),
    }
    if isinstance(failure.error, ContextOverflowError):  # so that a chat can work out how many turns to drop
        error["prompt_tokens"] = failure.error.prompt_tokens
        error["token_limit"] = failure.error.limit
    return failure.status, {"error": error}


def _code(failure: Failure) -> str | None:
    if isinstance(failure.error, UnknownAdapterError):
        return "model_not_found"
    if failure.error and failure.error.code:
        return failure.error.code
    return _CODES_BY_STATUS.get(failure.status)
