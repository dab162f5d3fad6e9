"""Sends replies: JSON, server-sent events, and errors in the shape of their route's protocol."""

import asyncio
import json
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from itertools import chain

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from lorakit.base.errors import LorakitError
from lorakit.server.http.connection import HungUp, while_connected
from lorakit.server.http.exchange import Exchange
from lorakit.server.http.failures import Failure, describe
from lorakit.server.http.json_chunks import CHUNK_CHARACTERS, json_chunks
from lorakit.server.service.protocol import Json

_JSON = "application/json"


def json_reply(exchange: Exchange, body: object) -> Response:
    """A long reply is written as its client reads it, in turns with the event loop's other work."""
    chunks = json_chunks(body)
    first = next(chunks)
    if len(first) < CHUNK_CHARACTERS:
        return Response(first, media_type=_JSON)

    async def in_turns() -> AsyncGenerator[str, None]:
        for chunk in chain([first], chunks):
            yield chunk
            await _await_turn(exchange)

    return _StreamedReply(exchange, in_turns(), _JSON)


def event_stream(exchange: Exchange, events: AsyncGenerator[Json, None], ending: str | None = None) -> Response:
    """Server-sent events. A failure after the headers have gone becomes the last event but for the `ending`."""
    events = _ending_in_failure(exchange, events, _as_it_is)
    return _stream_of(exchange, events, lambda event: "data: ", ending)


def named_event_stream(
    exchange: Exchange,
    events: AsyncGenerator[Json, None],
    failure_events: Callable[[Json], list[Json]] | None = None,
) -> Response:
    """Server-sent events, each named after its "type". `failure_events` makes the last ones of an error's reply."""
    events = _ending_in_failure(exchange, events, failure_events or _as_it_is)
    return _stream_of(exchange, events, lambda event: f"event: {event['type']}\ndata: ")


def error_response(exchange: Exchange, error: Exception) -> Response:
    failure = describe(error)
    status, body = _error_reply(exchange, failure)
    # As ASCII, since it may quote a lone surrogate.
    return Response(json.dumps(body, separators=(",", ":")), status, failure.headers, _JSON)


def install_error_handlers(app: FastAPI) -> None:
    async def respond(request: Request, error: Exception) -> Response:
        return error_response(Exchange.of(request), error)

    for kind in (LorakitError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, respond)


def _as_it_is(reply: Json) -> list[Json]:
    return [reply]


async def _ending_in_failure(
    exchange: Exchange, events: AsyncGenerator[Json, None], failure_events: Callable[[Json], list[Json]]
) -> AsyncGenerator[Json, None]:
    async with aclosing(events):
        try:
            async for event in events:
                yield event
        except Exception as error:
            exchange.status, reply = _error_reply(exchange, describe(error))
            for event in failure_events(reply):
                yield event


def _stream_of(
    exchange: Exchange,
    events: AsyncGenerator[Json, None],
    opening_of: Callable[[Json], str],
    ending: str | None = None,
) -> Response:
    async def lines() -> AsyncGenerator[str, None]:
        async with aclosing(events):
            async for event in events:
                for chunk in json_chunks(event, before=opening_of(event), after="\n\n"):
                    yield chunk
                    if len(chunk) >= CHUNK_CHARACTERS:
                        await _await_turn(exchange)
        if ending:
            yield f"data: {ending}\n\n"

    # The second header keeps nginx from holding events back.
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return _StreamedReply(exchange, lines(), "text/event-stream", headers)


def _error_reply(exchange: Exchange, failure: Failure) -> tuple[int, Json]:
    exchange.is_server_error = failure.status >= 500
    return exchange.protocol.error_reply(failure)


async def _await_turn(exchange: Exchange) -> None:
    """However many long replies there are, the loop does its other work between any two of their chunks."""
    async with exchange.shared.writing_turn:
        await asyncio.sleep(0)


class _StreamedReply(StreamingResponse):
    def __init__(
        self,
        exchange: Exchange,
        chunks: AsyncGenerator[str, None],
        media_type: str,
        headers: dict[str, str] | None = None,
    ) -> None:
        super().__init__(chunks, headers=headers, media_type=media_type)
        self._exchange = exchange
        self._chunks = chunks

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with aclosing(self._chunks):
                await while_connected(receive, self.stream_response(send))
        except HungUp as error:
            # A client may well leave as soon as it has the last answer.
            if self._exchange.status == 200 and not self._exchange.is_answered:
                self._exchange.status = error.status_code
