"""What a client is told of an error, whatever its protocol. It holds no path of the server's and no traceback."""

from collections.abc import Mapping
from dataclasses import dataclass

from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from lorakit.base.errors import AdapterError, ClosedError, GenerationError, LorakitError, UnknownAdapterError, log
from lorakit.server.limits import OverloadedError


class FieldError(HTTPException):
    """A body that does not have its route's shape."""

    def __init__(self, message: str, field: str | None = None, cause: LorakitError | None = None) -> None:
        super().__init__(400, message)
        self.field = field
        self.cause = cause


@dataclass(frozen=True)
class Failure:
    status: int
    message: str
    field: str | None = None  # of the request, if one is at fault
    headers: Mapping[str, str] | None = None
    error: LorakitError | None = None  # for its kind, code and numbers. Its text may be private


def describe(error: Exception) -> Failure:
    match error:
        case ClosedError():
            return Failure(503, "The server is shutting down.")
        case OverloadedError():
            return Failure(429, error.public_message, headers={"Retry-After": "1"})
        case LorakitError():
            return _describe_ours(error)
        case FieldError():
            return Failure(400, error.detail, error.field, error=error.cause)
        case RequestValidationError():
            return _describe_parameter(error)
        case HTTPException():
            return Failure(error.status_code, error.detail, headers=error.headers)
    log.error("A request failed", exc_info=error)
    return Failure(500, "The server failed. Its log says why.")


def _describe_ours(error: LorakitError) -> Failure:
    message = error.public_message
    status = 400
    if isinstance(error, UnknownAdapterError):
        status = 404
    elif isinstance(error, GenerationError):
        status = 500
    is_broken_adapter = isinstance(error, AdapterError) and status == 400
    if is_broken_adapter or message != str(error):  # the log gets what the client does not
        log.warning("%s", error)
    return Failure(status, message, error.field, error=error)


def _describe_parameter(error: RequestValidationError) -> Failure:
    """FastAPI checks only the query. `JsonRoute` checks a body."""
    problem = error.errors()[0]
    name = problem["loc"][1]
    return Failure(400, f"{name}: {problem['msg']}.", name)
