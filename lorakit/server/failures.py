"""Turns every failure into an error in OpenAI's shape, with no path of the server's and no traceback."""

import json
import re
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from lorakit.errors import AdapterError, ClosedError, GenerationError, LorakitError, UnknownAdapterError, log

_FOLDERS = re.compile(r"(?<![\w./-])/(?:[^/:'\"\n]+/)+")


def install_handlers(app: FastAPI) -> None:
    async def respond(request: Request, error: Exception) -> Response:
        status, body = describe(error)
        headers = error.headers if isinstance(error, HTTPException) else None
        # As ASCII, since the message may quote a lone surrogate.
        return Response(json.dumps(body), status, headers, media_type="application/json")

    for kind in (LorakitError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, respond)


def describe(error: Exception) -> tuple[int, dict[str, Any]]:
    status, message, code, parameter = 400, str(error), None, None
    match error:
        case UnknownAdapterError():
            status, message, code, parameter = 404, _FOLDERS.sub("", message), "model_not_found", "model"
        case AdapterError():
            log.warning("%s", error)
            message, parameter = _FOLDERS.sub("", message), "model"
        case GenerationError():
            status, message = 500, _FOLDERS.sub("", message)
        case ClosedError():
            status, message = 503, "The server is shutting down."
        case RequestValidationError():
            message, parameter = _describe_body(error)
        case HTTPException():
            status, message = error.status_code, error.detail
        case LorakitError():
            pass
        case _:
            status, message = 500, "The server failed. Its log says why."
    kind = "invalid_request_error" if status < 500 else "server_error"
    return status, {"error": {"message": message, "type": kind, "param": parameter, "code": code}}


def _describe_body(error: RequestValidationError) -> tuple[str, str | None]:
    problems = error.errors()
    first = problems[0]
    if first["type"] == "json_invalid" or len(first["loc"]) < 2:
        return "The body must be a JSON object, sent with Content-Type: application/json.", None
    field = str(first["loc"][1])
    if first["type"] == "extra_forbidden":
        return f"The field {field!r} is not supported. Leave it out.", field
    reasons = dict.fromkeys(problem["msg"] for problem in problems if problem["loc"][1] == field)
    return f"{field}: {', or '.join(reasons)}.", field
