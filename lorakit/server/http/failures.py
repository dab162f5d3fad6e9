"""Turns every failure into an error in the shape of its route's protocol, with no path of the server's or traceback."""

import json
import re
from dataclasses import dataclass
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from lorakit.base.errors import AdapterError, ClosedError, GenerationError, LorakitError, UnknownAdapterError, log
from lorakit.server.http.exchange import path_of
from lorakit.server.service.protocol import Json

_TGI_PATHS = ("/", "/generate", "/generate_stream", "/info", "/tokenize")
# From our status to TGI's, and its name for the error.
_TGI_KINDS = {400: (422, "validation"), 429: (429, "overloaded"), 500: (424, "generation")}
_TGI_OTHER_KINDS = {401: "unauthorized", 403: "forbidden", 413: "validation", 503: "overloaded"}
_OPENAI_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}
# Pydantic puts the type of a content part into the path to its fields.
_PART_TYPE = re.compile(r"(?<=\d)\.(text|image_url)(?=\.)")
_FOLDERS = re.compile(r"""(?<![\w./-])/(?:(?:[^/:'"\n]|:(?! )){0,254}[^/\s'"]/)+""")


class FieldError(LorakitError):
    """A refusal that can name the field at fault."""

    def __init__(self, field: str, message: str) -> None:
        super().__init__(message)
        self.field = field


@dataclass(frozen=True)
class Failure:
    status: int
    message: str
    field: str | None = None
    code: str | None = None

    def on_the_wire(self, path: str) -> tuple[int, Json]:
        if path in _TGI_PATHS:
            status = 400 if self.code == "model_not_found" else self.status
            status, kind = _TGI_KINDS.get(status, (status, _TGI_OTHER_KINDS.get(status, "request")))
            return status, {"error": self.message, "error_type": kind}
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        code = self.code or _OPENAI_CODES.get(self.status)
        return self.status, {"error": {"message": self.message, "type": kind, "param": self.field, "code": code}}


def install_handlers(app: FastAPI) -> None:
    async def respond(request: Request, error: Exception) -> Response:
        return failure_response(path_of(request.scope), error)

    for kind in (LorakitError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, respond)


def failure_response(path: str, error: Exception) -> Response:
    status, body = describe(error).on_the_wire(path)
    headers = error.headers if isinstance(error, HTTPException) else None
    return json_response(body, status, headers)


def json_response(body: object, status: int = 200, headers: Any = None) -> Response:
    # As ASCII, since it may quote a lone surrogate.
    return Response(json.dumps(body, separators=(",", ":")), status, headers, media_type="application/json")


def describe(error: Exception) -> Failure:
    match error:
        case UnknownAdapterError():
            return Failure(404, _without_folders(error), code="model_not_found")
        case AdapterError():
            log.warning("%s", error)
            return Failure(400, _without_folders(error))
        case GenerationError():
            return Failure(500, _without_folders(error))
        case ClosedError():
            return Failure(503, "The server is shutting down.")
        case FieldError():
            return Failure(400, str(error), error.field)
        case LorakitError():
            return Failure(400, str(error))
        case RequestValidationError():
            return _describe_body(error)
        case HTTPException():
            return Failure(error.status_code, error.detail)
    log.error("A request failed", exc_info=error)
    return Failure(500, "The server failed. Its log says why.")


def _without_folders(error: Exception) -> str:
    """What is left of a path must not read as the name of an adapter."""
    return _FOLDERS.sub(".../", str(error))


def _describe_body(error: RequestValidationError) -> Failure:
    problems = error.errors()
    first = problems[0]
    if first["type"] == "value_error" and len(first["loc"]) < 2:
        return Failure(400, first["msg"].removeprefix("Value error, "))
    if first["type"] == "json_invalid" or len(first["loc"]) < 2:
        return Failure(400, "The body must be a JSON object, sent with Content-Type: application/json.")
    problems = [problem for problem in problems if problem["loc"][:2] == first["loc"][:2]]
    # Each branch of a union has its say. The one that got furthest is the one that was meant.
    deepest = max(problems, key=lambda problem: len(_place(problem)))
    field = _PART_TYPE.sub("", ".".join(_place(deepest)))[:200]
    if deepest["type"] == "extra_forbidden":
        return Failure(400, f"The field {field!r} is not supported. Leave it out.", field)
    alike = (problem for problem in problems if _place(problem) == _place(deepest))
    reasons = dict.fromkeys(problem["msg"].removeprefix("Value error, ")[:300].rstrip(".") for problem in alike)
    return Failure(400, f"{field}: {', or '.join(reasons)}.", field)


def _place(problem: Any) -> list[str]:
    """Its path in the body, without the names that pydantic gives to the branches of a union."""
    *steps, last = map(str, problem["loc"][1:])
    kept = [step for step in steps if not _is_branch(step)]
    return [*kept, last] if not steps or problem["type"] == "extra_forbidden" or not _is_branch(last) else kept


def _is_branch(step: str) -> bool:
    return step in ("str", "int", "float", "bool") or "[" in step or step[:1].isupper()
