"""Ties work to its client's connection, so that hanging up cancels it even while nothing is being sent."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

from starlette.exceptions import HTTPException
from starlette.types import Receive

CLIENT_LEFT = 499  # nginx's status for it. Only the log and the metrics see it

_Result = TypeVar("_Result")


class HungUp(HTTPException):
    def __init__(self) -> None:
        super().__init__(CLIENT_LEFT, "The client closed the connection.")


async def while_connected(receive: Receive, work: Awaitable[_Result]) -> _Result:
    """If the client leaves, this raises `HungUp`, but only once the cancelled work has really ended."""
    working = asyncio.ensure_future(work)
    watching = asyncio.ensure_future(_disconnection(receive))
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


async def _disconnection(receive: Receive) -> None:
    message = await receive()
    while message["type"] != "http.disconnect":
        message = await receive()
