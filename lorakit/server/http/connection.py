"""Ties work to its client's connection, so that hanging up cancels it even while nothing is being sent."""

import asyncio
import json
from collections.abc import AsyncGenerator, Awaitable
from contextlib import aclosing
from typing import TypeVar

from fastapi import Request
from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from lorakit.server.http.exchange import Exchange, path_of
from lorakit.server.http.failures import describe
from lorakit.server.service.protocol import Json

_Result = TypeVar("_Result")


class HungUp(HTTPException):
    def __init__(self) -> None:
        super().__init__(499, "The client closed the connection.")


async def while_connected(receive: Receive, work: Awaitable[_Result]) -> _Result:
    async def hang_up() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working, watching = asyncio.ensure_future(work), asyncio.ensure_future(hang_up())
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
    finally:
        watching.cancel()
        if working.cancel():
            await asyncio.wait([working])
    if working.cancelled():
        raise HungUp
    try:
        return working.result()
    finally:
        del working  # its error's traceback has this frame, and that cycle would keep the request's adapter


class EventStream(StreamingResponse):
    """Server-sent events. A failure after the headers have gone becomes the last event but for the `ending`."""

    def __init__(self, http: Request, events: AsyncGenerator[Json, None], ending: str | None = None) -> None:
        self._exchange = Exchange.of(http)
        self._lines = _as_lines(events, ending, self._exchange, path_of(http.scope))
        # The second header keeps nginx from holding events back.
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        super().__init__(self._lines, headers=headers, media_type="text/event-stream")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with aclosing(self._lines):
                await while_connected(receive, self.stream_response(send))
        except HungUp as error:
            # A client may well leave as soon as it has the last answer.
            if self._exchange.status == 200 and not self._exchange.is_answered:
                self._exchange.status = error.status_code


async def _as_lines(
    events: AsyncGenerator[Json, None], ending: str | None, exchange: Exchange, path: str
) -> AsyncGenerator[str, None]:
    async with aclosing(events):
        try:
            async for event in events:
                yield f"data: {json.dumps(event)}\n\n"
        except Exception as error:
            exchange.status, event = describe(error).on_the_wire(path)
            yield f"data: {json.dumps(event)}\n\n"
    if ending:
        yield f"data: {ending}\n\n"
