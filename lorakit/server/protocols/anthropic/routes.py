"""Anthropic's routes."""

from fastapi import APIRouter, HTTPException, Request, Response

from lorakit.server.http.access import BEARER, X_API_KEY
from lorakit.server.http.exchange import Exchange
from lorakit.server.http.parsing import JsonRoute
from lorakit.server.http.protocol import HttpProtocol
from lorakit.server.http.replies import json_reply, named_event_stream
from lorakit.server.options import ServerOptions
from lorakit.server.protocols.anthropic.bodies import CountBody, MessageBody
from lorakit.server.protocols.anthropic.errors import error_reply
from lorakit.server.protocols.anthropic.replies import MessageWriter
from lorakit.server.protocols.submitting import Submitter
from lorakit.server.service.protocol import Service


def _routes(service: Service, options: ServerOptions) -> APIRouter:
    router = APIRouter(route_class=JsonRoute)
    submitter = Submitter(service, options)

    @router.post("/v1/messages")
    async def messages(body: MessageBody, http: Request) -> Response:
        exchange = Exchange.of(http)
        run = await submitter.submit(exchange, body.job)
        writer = MessageWriter(body, run)
        if body.stream:
            return named_event_stream(exchange, writer.events(exchange.pieces()))
        (piece,) = await exchange.answers()
        return json_reply(exchange, writer.whole(piece.delta))

    @router.post("/v1/messages/count_tokens")
    async def count_tokens(body: CountBody, http: Request) -> Response:
        exchange = Exchange.of(http)
        tokens = await submitter.count_tokens(exchange, body.job)
        return json_reply(exchange, {"input_tokens": tokens})

    @router.api_route("/v1/messages/batches{stored:path}", methods=["GET", "POST", "DELETE"], include_in_schema=False)
    async def batches() -> Response:
        raise HTTPException(404, "This server stores nothing, so it has no batches. Send the requests side by side.")

    return router


# Its clients send an API key in the first header, and an "auth token" in the second.
ANTHROPIC = HttpProtocol(_routes, error_reply, X_API_KEY.or_else(BEARER))
