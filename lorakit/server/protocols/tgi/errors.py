"""The shape of error of LoRAX and TGI."""

from lorakit.base.errors import UnknownAdapterError
from lorakit.server.http.failures import Failure
from lorakit.server.service.protocol import Json

# Their clients know these two errors by other statuses than the usual ones.
_STATUSES = {400: 422, 500: 424}
_ERROR_TYPES = {
    400: "validation",
    401: "unauthorized",
    403: "forbidden",
    413: "validation",
    429: "overloaded",
    500: "generation",
    503: "overloaded",
}


def error_reply(failure: Failure) -> tuple[int, Json]:
    is_bad_parameter = isinstance(failure.error, UnknownAdapterError)
    status = 400 if is_bad_parameter else failure.status
    body = {"error": failure.message, "error_type": _ERROR_TYPES.get(status, "request")}
    return _STATUSES.get(status, status), body
