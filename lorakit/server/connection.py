"""Ties work to its client's connection, so that hanging up cancels it even while nothing is being sent."""

import asyncio
import json
from collections.abc import AsyncGenerator, Awaitable
from contextlib import aclosing, suppress
from typing import Any, TypeVar

from fastapi.responses import StreamingResponse
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from lorakit.errors import LorakitError
from lorakit.server.failures import describe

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
    return working.result()


class EventStream(StreamingResponse):
    """Server-sent events. A failure after the headers have gone becomes the last event."""

    def __init__(self, events: AsyncGenerator[dict[str, Any], None]) -> None:
        self._lines = _as_lines(events)
        super().__init__(self._lines, headers={"Cache-Control": "no-cache"}, media_type="text/event-stream")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(HungUp):
            async with aclosing(self._lines):
                await while_connected(receive, self.stream_response(send))


async def _as_lines(events: AsyncGenerator[dict[str, Any], None]) -> AsyncGenerator[str, None]:
    async with aclosing(events):
        try:
            async for event in events:
                yield f"data: {json.dumps(event)}\n\n"
        except LorakitError as error:
            yield f"data: {json.dumps(describe(error)[1])}\n\n"
    yield "data: [DONE]\n\n"
