"""The routes for admins: vLLM's for loading and unloading, and the trace."""

from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException, Query, Request, Response
from fastapi.responses import PlainTextResponse
from pydantic import Field

from lorakit.server.http.exchange import Exchange
from lorakit.server.http.failures import FieldError, json_response
from lorakit.server.protocols.bodies import Name, Strict
from lorakit.server.service.protocol import Service
from lorakit.tracing.header import TraceError


class LoadBody(Strict):
    lora_name: Annotated[str, Field(max_length=256)]
    lora_path: Name | None = None
    load_inplace: bool = False


class UnloadBody(Strict):
    without_effect = frozenset({"lora_int_id"})

    lora_name: Name


def admin_routes(service: Service) -> APIRouter:
    router = APIRouter(dependencies=[Depends(_require_admin)])

    @router.post("/v1/load_lora_adapter", response_class=PlainTextResponse)
    async def load_lora_adapter(body: LoadBody) -> str:
        if not body.lora_name.isprintable():
            raise FieldError("lora_name", "lora_name must be printable text.")
        if not body.lora_path and not (body.lora_path is None and body.load_inplace):
            raise FieldError("lora_path", "Give lora_path, or load_inplace alone to read an adapter's files again.")
        await service.load(body.lora_name, body.lora_path, body.load_inplace)
        return f"Success: loaded the adapter {body.lora_name!r}."

    @router.post("/v1/unload_lora_adapter", response_class=PlainTextResponse)
    async def unload_lora_adapter(body: UnloadBody) -> str:
        await service.unload(body.lora_name)
        return f"Success: unloaded the adapter {body.lora_name!r}."

    @router.get("/trace")
    async def trace(limit: Annotated[int, Query(ge=1, le=1_000_000)] = 1000) -> Response:
        return json_response({"events": await service.events(limit)})

    @router.get("/trace/{request_id}")
    async def explain(request_id: str) -> Response:
        try:
            return json_response({"explanation": await service.explain(request_id)})
        except TraceError:
            message = f"No single recent request has the id {request_id[:100]!r}. Only the newest events are kept."
            raise HTTPException(404, message) from None

    return router


async def _require_admin(http: Request) -> None:
    if not Exchange.of(http).caller.is_admin:
        raise HTTPException(403, "This route needs the key that the server was given as --admin-key.")
