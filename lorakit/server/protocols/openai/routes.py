"""OpenAI's routes."""

import time
from collections.abc import AsyncGenerator

from fastapi import APIRouter, Request, Response

from lorakit.base.errors import UnknownAdapterError, suggestion
from lorakit.server.http.connection import EventStream, while_connected
from lorakit.server.http.exchange import Exchange
from lorakit.server.http.failures import json_response
from lorakit.server.http.images import ImageFetcher
from lorakit.server.protocols.openai.bodies import Body, ChatBody, CompletionBody
from lorakit.server.protocols.openai.choices import ChatChoices, Choices, TextChoices
from lorakit.server.service.protocol import Job, Json, Service


def openai_routes(service: Service, images: ImageFetcher) -> APIRouter:
    router = APIRouter()
    started = int(time.time())

    async def answer(job: Job, body: Body, choices: Choices, http: Request) -> Response:
        exchange = Exchange.of(http)
        exchange.take_seats(len(job.prompts) * job.copies)
        if job.chat:
            await images.inline(job.prompts[0], job.copies, exchange)
        # Before a stream begins, so a bad request is refused while the status can still say so.
        run = await exchange.submit(service, job)
        head = {
            "id": f"{choices.id_prefix}-{run.ids[0]}",  # a trace knows the request by this id too
            "object": choices.object,
            "created": int(time.time()),
            "model": body.model or run.model,
        }
        if body.stream:
            return EventStream(http, _chunks(exchange, body, choices, head), ending="[DONE]")
        answers = [choices.of(piece) for piece in await exchange.answers()]
        return json_response(head | {"choices": answers, "usage": _usage(exchange, body)})

    @router.post("/v1/completions")
    async def completions(body: CompletionBody, http: Request) -> Response:
        return await while_connected(http.receive, answer(body.job(), body, TextChoices(body), http))

    @router.post("/v1/chat/completions")
    async def chat_completions(body: ChatBody, http: Request) -> Response:
        return await while_connected(http.receive, answer(body.job(), body, ChatChoices(body), http))

    async def listed() -> dict[str, Json]:
        base = await service.describe()
        parents = {base.model: None} | dict.fromkeys(await service.adapters(), base.model)
        common = {"object": "model", "created": started, "owned_by": "lorakit", "max_model_len": base.max_model_len}
        return {name: common | {"id": name, "parent": parent} for name, parent in parents.items()}

    @router.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": list((await listed()).values())})

    @router.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        if name not in (entries := await listed()):
            raise UnknownAdapterError(f"There is no model named {name[:200]!r}.{suggestion(name, entries)}")
        return json_response(entries[name])

    return router


async def _chunks(exchange: Exchange, body: Body, choices: Choices, head: Json) -> AsyncGenerator[Json, None]:
    for opening in choices.opening():
        yield head | {"choices": [opening]}
    async for piece in exchange.pieces():
        if choice := choices.of(piece):
            yield head | {"choices": [choice]}
    if body.stream_options.include_usage:
        yield head | {"choices": [], "usage": _usage(exchange, body)}


def _usage(exchange: Exchange, body: Body) -> Json:
    """A prompt counts once, however many answers it has."""
    assert exchange.run is not None
    completions = {each.completion.id: each.completion for each in exchange.finished}
    firsts = [completions[request_id] for request_id in exchange.run.ids[:: body.n]]
    prompt = sum(each.prompt_tokens for each in firsts)
    answer = sum(len(each.token_ids) for each in completions.values())
    counts = {"prompt_tokens": prompt, "completion_tokens": answer, "total_tokens": prompt + answer}
    return counts | {"prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in firsts)}}
