"""From a request's bytes to its route's pydantic model, off the event loop if there are many."""

import re
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from functools import partial
from typing import Any, get_type_hints

from fastapi import Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from lorakit.base.errors import LorakitError
from lorakit.server.http.connection import while_connected
from lorakit.server.http.exchange import Exchange
from lorakit.server.http.failures import FieldError
from lorakit.server.http.json_limits import parse_json

Handler = Callable[[Request], Coroutine[Any, Any, Response]]

_JSON_TYPE = re.compile(r"application/([\w.-]+\+)?json\s*(;|$)", re.IGNORECASE)
_NOT_AN_OBJECT = "The body must be a JSON object, sent with Content-Type: application/json."


class JsonRoute(APIRoute):
    """A route whose function takes a pydantic model as `body`. FastAPI alone would build it on the event loop.

    That function may also take the request as `http`, and the parameters of its path. It gives a `Response`.
    """

    is_cancelled_by_hang_up = True

    def get_route_handler(self) -> Handler:
        parameters = get_type_hints(self.endpoint)
        if "body" not in parameters:
            return super().get_route_handler()

        async def answer(request: Request, content: bytes) -> Response:
            body = await Exchange.of(request).offload(partial(_parse_body, content, parameters["body"]))
            arguments = {**request.path_params, "body": body}
            if "http" in parameters:
                arguments["http"] = request
            response: Response = await self.endpoint(**arguments)
            return response

        async def handle(request: Request) -> Response:
            # A web page can post text or a form to any address without asking first, but not JSON.
            if not _JSON_TYPE.match(request.headers.get("content-type", "")):
                raise FieldError(_NOT_AN_OBJECT)
            content = await request.body()  # now, since watching the connection would use it up
            if self.is_cancelled_by_hang_up:
                return await while_connected(request.receive, answer(request, content))
            return await answer(request, content)

        return handle


def _parse_body(body: bytes, model: type[BaseModel]) -> BaseModel:
    try:
        document = parse_json(body)
    except ValueError:
        raise FieldError(_NOT_AN_OBJECT) from None
    if not isinstance(document, dict):
        raise FieldError(_NOT_AN_OBJECT)
    try:
        return model.model_validate(document)
    except ValidationError as error:
        problems = [_Problem.of(details, document) for details in error.errors()]
        raise _refusal(problems) from None


@dataclass(frozen=True)
class _Problem:
    path: list[str]  # to the value at fault
    reason: str
    is_unknown_field: bool
    cause: Exception | None  # what one of our validators raised

    @staticmethod
    def of(details: ErrorDetails, document: object) -> "_Problem":
        cause = details["ctx"]["error"] if details["type"] == "value_error" else None
        return _Problem(
            path=_path(details, document),
            reason=str(cause or details["msg"])[:300].rstrip("."),
            is_unknown_field=details["type"] == "extra_forbidden",
            cause=cause,
        )


def _refusal(problems: list[_Problem]) -> FieldError:
    """About the first field that is wrong."""
    first = problems[0]
    if not first.path:
        return FieldError(f"{first.reason}.")
    problems = [problem for problem in problems if problem.path[:1] == first.path[:1]]
    # Each branch of a union has its say. The one that got furthest is the one that was meant.
    deepest = max(problems, key=lambda problem: len(problem.path))
    field = ".".join(deepest.path)[:200]
    if isinstance(deepest.cause, LorakitError):
        return FieldError(deepest.cause.public_message, field, deepest.cause)
    if deepest.is_unknown_field:
        return FieldError(f"The field {field!r} is not supported. Leave it out.", field)
    reasons = dict.fromkeys(problem.reason for problem in problems if problem.path == deepest.path)
    return FieldError(f"{field}: {', or '.join(reasons)}.", field)


def _path(details: ErrorDetails, value: Any) -> list[str]:
    """Pydantic's path also names the branches of unions. Following it through the body leaves those out."""
    path: list[str] = []
    steps = list(details["loc"])
    absent = [steps.pop()] if details["type"] == "missing" else []
    previous: int | str | None = None
    for step in steps:
        is_key = isinstance(value, dict) and step in value
        is_index = isinstance(value, list) and isinstance(step, int)
        # An item that is told apart by its "type" has that as its branch's name, and may have it as a key too.
        is_tag = is_key and isinstance(previous, int) and value.get("type") == step
        if (is_key or is_index) and not is_tag:
            path.append(str(step))
            value = value[step]
        previous = step
    return path + [str(step) for step in absent]
