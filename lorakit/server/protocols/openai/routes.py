"""OpenAI's routes."""

import time
from collections.abc import AsyncGenerator
from dataclasses import replace
from functools import partial

from fastapi import APIRouter, Request, Response

from lorakit.base.errors import UnknownAdapterError, suggestion
from lorakit.server.http.connection import while_connected
from lorakit.server.http.exchange import Exchange
from lorakit.server.http.images import ImageFetcher, images_in
from lorakit.server.http.json_chunks import LazyList
from lorakit.server.http.parsing import JsonRoute
from lorakit.server.http.protocol import HttpProtocol
from lorakit.server.http.replies import event_stream, json_reply
from lorakit.server.options import ServerOptions
from lorakit.server.protocols.openai.bodies import Body, ChatBody, CompletionBody
from lorakit.server.protocols.openai.choices import ChatChoices, Choices, TextChoices
from lorakit.server.protocols.openai.errors import error_reply
from lorakit.server.service.protocol import Json, Service


def _routes(service: Service, options: ServerOptions) -> APIRouter:
    router = APIRouter(route_class=JsonRoute)
    fetcher = ImageFetcher(options.allow_image_host)
    started = int(time.time())

    async def answer(body: CompletionBody | ChatBody, choices: Choices, exchange: Exchange) -> Response:
        job = await exchange.offload(body.job)
        exchange.take_seats(job.answers)
        if job.chat:
            images = await exchange.offload(partial(images_in, job.prompts[0]))
            if images:
                await fetcher.inline(images, exchange)
                job = replace(job, has_images=True)
        # Before a stream begins, so a bad request is refused while the status can still say so.
        run = await exchange.submit(service, job)
        head = {
            "id": f"{choices.id_prefix}-{run.ids[0]}",  # a trace knows the request by this id too
            "object": choices.object_name,
            "created": int(time.time()),
            "model": body.model or run.model,
        }
        if body.stream:
            return event_stream(exchange, _chunks(exchange, body, choices, head), ending="[DONE]")
        answers = LazyList(map(choices.whole, await exchange.answers()), at_a_time=1)
        return json_reply(exchange, head | {"choices": answers, "usage": _usage(exchange, body)})

    @router.post("/v1/completions")
    async def completions(body: CompletionBody, http: Request) -> Response:
        work = answer(body, TextChoices(body), Exchange.of(http))
        return await while_connected(http.receive, work)

    @router.post("/v1/chat/completions")
    async def chat_completions(body: ChatBody, http: Request) -> Response:
        work = answer(body, ChatChoices(body), Exchange.of(http))
        return await while_connected(http.receive, work)

    async def entries_by_name() -> dict[str, Json]:
        base = await service.describe()
        common = {
            "object": "model",
            "created": started,
            "owned_by": "lorakit",
            "max_model_len": base.max_model_len,
        }
        entries = {base.model: common | {"id": base.model, "parent": None}}
        for name in await service.adapters():
            entries[name] = common | {"id": name, "parent": base.model}
        return entries

    @router.get("/v1/models")
    async def models(http: Request) -> Response:
        entries = await entries_by_name()
        return json_reply(Exchange.of(http), {"object": "list", "data": LazyList(entries.values())})

    @router.get("/v1/models/{name:path}")
    async def model(name: str, http: Request) -> Response:
        entries = await entries_by_name()
        if name not in entries:
            raise UnknownAdapterError(f"There is no model named {name[:200]!r}.{suggestion(name, entries)}")
        return json_reply(Exchange.of(http), entries[name])

    return router


async def _chunks(exchange: Exchange, body: Body, choices: Choices, head: Json) -> AsyncGenerator[Json, None]:
    async for choice in choices.stream(exchange.pieces()):
        yield head | {"choices": [choice]}
    if body.stream_options.include_usage:
        yield head | {"choices": [], "usage": _usage(exchange, body)}


def _usage(exchange: Exchange, body: Body) -> Json:
    """A prompt counts once, however many answers it has."""
    assert exchange.run is not None
    completions = {each.completion.id: each.completion for each in exchange.finished}
    first_of_each_prompt = [completions[request_id] for request_id in exchange.run.ids[:: body.n]]
    prompt_tokens = sum(each.prompt_tokens for each in first_of_each_prompt)
    cached_tokens = sum(each.cached_tokens for each in first_of_each_prompt)
    completion_tokens = sum(len(each.token_ids) for each in completions.values())
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
    }


OPENAI = HttpProtocol(_routes, error_reply)
