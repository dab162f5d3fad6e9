"""The routes of the Responses API."""

from functools import partial

from fastapi import APIRouter, HTTPException, Request, Response

from lorakit.server.http.exchange import Exchange
from lorakit.server.http.parsing import JsonRoute
from lorakit.server.http.protocol import HttpProtocol
from lorakit.server.http.replies import json_reply, named_event_stream
from lorakit.server.options import ServerOptions
from lorakit.server.protocols.openai.errors import error_reply
from lorakit.server.protocols.responses.bodies import ResponseBody
from lorakit.server.protocols.responses.items import NOTHING_IS_STORED
from lorakit.server.protocols.responses.replies import ResponseWriter
from lorakit.server.protocols.submitting import Submitter
from lorakit.server.service.protocol import Service


def _routes(service: Service, options: ServerOptions) -> APIRouter:
    router = APIRouter(route_class=JsonRoute)
    submitter = Submitter(service, options)

    @router.post("/v1/responses")
    async def responses(body: ResponseBody, http: Request) -> Response:
        exchange = Exchange.of(http)
        run = await submitter.submit(exchange, body.job)
        writer = await exchange.offload(partial(ResponseWriter, body, run))
        if body.stream:
            return named_event_stream(exchange, writer.events(exchange.pieces()), writer.failure_events)
        (piece,) = await exchange.answers()
        return json_reply(exchange, writer.whole(piece.delta))

    @router.post("/v1/responses/input_tokens")
    async def input_tokens(body: ResponseBody, http: Request) -> Response:
        exchange = Exchange.of(http)
        tokens = await submitter.count_tokens(exchange, body.job)
        return json_reply(exchange, {"object": "response.input_tokens", "input_tokens": tokens})

    async def stored() -> Response:
        raise HTTPException(404, f"This route needs stored responses or conversations. {NOTHING_IS_STORED}")

    for path in ("/v1/responses/{stored:path}", "/v1/conversations{stored:path}"):
        router.add_api_route(path, stored, methods=["GET", "POST", "DELETE"], include_in_schema=False)

    return router


RESPONSES = HttpProtocol(_routes, error_reply)
