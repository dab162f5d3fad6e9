"""The routes for admins: vLLM's for loading and unloading, and the trace."""

from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Request, Response
from fastapi.responses import PlainTextResponse
from pydantic import Field

from lorakit.base.errors import RequestError
from lorakit.server.http.exchange import Exchange
from lorakit.server.http.json_chunks import LazyList
from lorakit.server.http.parsing import Handler, JsonRoute
from lorakit.server.http.protocol import HttpProtocol
from lorakit.server.http.replies import json_reply
from lorakit.server.options import ServerOptions
from lorakit.server.protocols.bodies import Name, StrictModel
from lorakit.server.protocols.openai.errors import error_reply
from lorakit.server.service.protocol import Service
from lorakit.tracing.header import TraceError


class LoadBody(StrictModel):
    lora_name: Annotated[str, Field(max_length=256)]
    lora_path: Name | None = None
    load_inplace: bool = False


class UnloadBody(StrictModel):
    ignored_fields = frozenset({"lora_int_id"})

    lora_name: Name


class AdminRoute(JsonRoute):
    """Refuses other callers before it parses their body."""

    is_cancelled_by_hang_up = False  # a slow download may outlast its client's patience, and is still wanted

    def get_route_handler(self) -> Handler:
        handle = super().get_route_handler()

        async def handle_admin(request: Request) -> Response:
            if not Exchange.of(request).caller.is_admin:
                raise HTTPException(403, "This route needs the key that the server was given as --admin-key.")
            return await handle(request)

        return handle_admin


def _routes(service: Service, options: ServerOptions) -> APIRouter:
    router = APIRouter(route_class=AdminRoute)

    @router.post("/v1/load_lora_adapter", response_class=PlainTextResponse)
    async def load_lora_adapter(body: LoadBody) -> Response:
        if not body.lora_name.isprintable():
            raise RequestError("lora_name must be printable text.", field="lora_name")
        is_reload = body.lora_path is None and body.load_inplace
        if not body.lora_path and not is_reload:
            message = "Give lora_path, or load_inplace alone to read an adapter's files again."
            raise RequestError(message, field="lora_path")
        await service.load(body.lora_name, body.lora_path, body.load_inplace)
        return PlainTextResponse(f"Success: loaded the adapter {body.lora_name!r}.")

    @router.post("/v1/unload_lora_adapter", response_class=PlainTextResponse)
    async def unload_lora_adapter(body: UnloadBody) -> Response:
        await service.unload(body.lora_name)
        return PlainTextResponse(f"Success: unloaded the adapter {body.lora_name!r}.")

    @router.get("/trace")
    async def trace(http: Request, limit: Annotated[int, Query(ge=1, le=1_000_000)] = 1000) -> Response:
        events = await service.events(limit)
        return json_reply(Exchange.of(http), {"events": LazyList(events)})

    @router.get("/trace/{request_id}")
    async def explain(request_id: str, http: Request) -> Response:
        try:
            explanation = await service.explain(request_id)
        except TraceError:
            message = f"No single recent request has the id {request_id[:100]!r}. Only the newest events are kept."
            raise HTTPException(404, message) from None
        return json_reply(Exchange.of(http), {"explanation": explanation})

    return router


ADMIN = HttpProtocol(_routes, error_reply)
