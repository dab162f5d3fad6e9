"""What every request passes before any route sees it, so that a new route is guarded from the start.

It is plain ASGI: Starlette's BaseHTTPMiddleware would hide a client's hanging up.
"""

import asyncio
from collections.abc import Callable, Sequence

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lorakit.server.http import limits
from lorakit.server.http.access import Access
from lorakit.server.http.connection import HungUp
from lorakit.server.http.exchange import Exchange, path_of
from lorakit.server.http.failures import failure_response
from lorakit.server.http.limits import Capacity

Observer = Callable[[Scope, Exchange], None]

_LARGE_BODY_BYTES = 2**18


class Gate:
    def __init__(self, app: ASGIApp, access: Access, seats: Capacity, observers: Sequence[Observer]) -> None:
        self._app = app
        self._access = access
        self._seats = seats
        self._memory = Capacity(limits.MOST_BYTES_HELD, "bytes of requests in memory")
        self._observers = observers

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        exchange = scope.setdefault("state", {})["exchange"] = Exchange(self._seats, self._memory)
        has_replied = False

        async def watched_send(message: Message) -> None:
            nonlocal has_replied
            if message["type"] == "http.response.start":
                has_replied, exchange.status = True, message["status"]
            await send(message)

        try:
            with exchange.held:
                await self._app(scope, await self._admit(scope, receive, exchange), watched_send)
        except Exception as error:
            if has_replied:
                raise
            await failure_response(path_of(scope), error)(scope, receive, watched_send)
        finally:
            for observe in self._observers:
                observe(scope, exchange)

    async def _admit(self, scope: Scope, receive: Receive, exchange: Exchange) -> Receive:
        headers = Headers(scope=scope)
        self._access.refuse_web_pages(headers)
        if path_of(scope) == "/health":
            return receive
        exchange.caller = self._access.identify(headers)
        limits.check_size(int(headers.get("content-length", 0)))
        body = await _read_body(receive, exchange)
        if len(body) > _LARGE_BODY_BYTES:
            await asyncio.to_thread(limits.check_structure, body)
        else:
            limits.check_structure(body)
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def replay() -> Message:
            return unread.pop() if unread else await receive()

        return replay


async def _read_body(receive: Receive, exchange: Exchange) -> bytes:
    body = bytearray()
    while True:
        try:
            async with asyncio.timeout(limits.STALL_SECONDS):
                message = await receive()
        except TimeoutError:
            raise HTTPException(408, "The rest of the body did not arrive.", {"Connection": "close"}) from None
        if message["type"] == "http.disconnect":
            raise HungUp
        if chunk := message.get("body"):
            limits.check_size(len(body) + len(chunk))
            exchange.take_memory(len(chunk))
            body += chunk
        if not message.get("more_body"):
            return bytes(body)
