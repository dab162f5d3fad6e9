"""What every request passes before any route sees it, so that a new route is guarded from the start.

It is plain ASGI: Starlette's BaseHTTPMiddleware would hide a client's hanging up.
"""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from lorakit.server import limits
from lorakit.server.http.access import Access
from lorakit.server.http.connection import HungUp
from lorakit.server.http.exchange import Exchange, SharedResources, path_of
from lorakit.server.http.json_limits import check_size, check_structure
from lorakit.server.http.protocol import ProtocolTable
from lorakit.server.http.replies import error_response

Observer = Callable[[Scope, Exchange], None]


@dataclass(eq=False)
class Gate:
    app: ASGIApp
    protocols: ProtocolTable
    access: Access
    shared: SharedResources
    observers: Sequence[Observer]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        exchange = Exchange(self.shared, self.protocols.protocol_of(scope, path_of(scope)))
        scope.setdefault("state", {})["exchange"] = exchange
        has_replied = False

        async def watched_send(message: Message) -> None:
            nonlocal has_replied
            if message["type"] == "http.response.start":
                has_replied = True
                exchange.status = message["status"]
            await send(message)

        try:
            with exchange.held:
                replay = await self._admit(scope, receive, exchange)
                await self.app(scope, replay, watched_send)
        except Exception as error:
            if has_replied:
                raise
            response = error_response(exchange, error)
            await response(scope, receive, watched_send)
        finally:
            for observe in self.observers:
                observe(scope, exchange)

    async def _admit(self, scope: Scope, receive: Receive, exchange: Exchange) -> Receive:
        """Checks the caller and the body. Gives a `receive` from which the route can read that body again."""
        headers = Headers(scope=scope)
        self.access.refuse_web_pages(headers)
        if path_of(scope) == "/health":
            return receive
        exchange.caller = self.access.identify(headers, exchange.protocol.key_header)

        check_size(int(headers.get("content-length", 0)))
        body = await _read_body(receive, exchange)
        exchange.body_bytes = len(body)
        parsed_bytes = await exchange.offload(partial(check_structure, body))
        if parsed_bytes:  # capped, so that any one request fits an idle server
            exchange.take_memory(min(parsed_bytes, limits.MOST_BODY_BYTES))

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
        chunk = message.get("body")
        if chunk:
            check_size(len(body) + len(chunk))
            exchange.take_memory(len(chunk))
            body += chunk
        if not message.get("more_body"):
            return bytes(body)
