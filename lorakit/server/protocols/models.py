"""The list of models. OpenAI's clients and Anthropic's ask the same route, so an entry has the fields of both."""

from datetime import UTC, datetime

from fastapi import APIRouter, Request, Response

from lorakit.base.errors import UnknownAdapterError, suggestion
from lorakit.display.wording import BASE
from lorakit.server.http.access import BEARER, X_API_KEY
from lorakit.server.http.exchange import Exchange
from lorakit.server.http.json_chunks import LazyList
from lorakit.server.http.protocol import HttpProtocol
from lorakit.server.http.replies import json_reply
from lorakit.server.options import ServerOptions
from lorakit.server.protocols.openai.errors import error_reply
from lorakit.server.service.protocol import Json, Service


def _routes(service: Service, options: ServerOptions) -> APIRouter:
    router = APIRouter()
    started = datetime.now(UTC).replace(microsecond=0)

    async def entries_by_name() -> dict[str, Json]:
        about = await service.describe()
        parents: dict[str, str | None] = {about.model: None}
        # Where the model was given as an adapter, the served names are that adapter's.
        names_the_base = about.model in options.served_model_name
        parents |= dict.fromkeys(options.served_model_name, None if names_the_base else about.model)
        tasks = await service.adapter_tasks()
        parents |= dict.fromkeys(tasks, about.model)
        task_of_served_names = tasks.get(about.default_adapter or "", about.task)
        common = {
            "object": "model",
            "type": "model",
            "created": int(started.timestamp()),
            "created_at": started.isoformat(),
            "owned_by": "lorakit",
            "max_model_len": about.max_model_len,
        }
        entries = {}
        for name, parent in parents.items():
            task = tasks.get(name, task_of_served_names) if parent else about.task
            entries[name] = common | {"id": name, "display_name": name, "parent": parent, "task": task}
        return entries

    @router.get("/v1/models")
    async def models(http: Request) -> Response:
        entries = await entries_by_name()
        return json_reply(Exchange.of(http), {"object": "list", "data": LazyList(entries.values()), "has_more": False})

    @router.get("/v1/models/{name:path}")
    async def model(name: str, http: Request) -> Response:
        entries = await entries_by_name()
        if name == BASE:
            entries.setdefault(name, next(iter(entries.values())))
        if name not in entries:
            raise UnknownAdapterError(f"There is no model named {name[:200]!r}.{suggestion(name, entries)}")
        return json_reply(Exchange.of(http), entries[name])

    return router


MODELS = HttpProtocol(_routes, error_reply, BEARER.or_else(X_API_KEY))
