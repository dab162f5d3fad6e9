"""OpenAI's routes."""

import time
from collections.abc import AsyncGenerator

from fastapi import APIRouter, Request, Response

from lorakit.server.http.exchange import Exchange
from lorakit.server.http.parsing import JsonRoute
from lorakit.server.http.protocol import HttpProtocol
from lorakit.server.http.replies import event_stream, json_reply
from lorakit.server.options import ServerOptions
from lorakit.server.protocols.openai.bodies import Body, ChatBody, CompletionBody
from lorakit.server.protocols.openai.choices import ChatChoices, Choices, TextChoices
from lorakit.server.protocols.openai.errors import error_reply
from lorakit.server.protocols.submitting import Submitter
from lorakit.server.service.protocol import Json, Service


def _routes(service: Service, options: ServerOptions) -> APIRouter:
    router = APIRouter(route_class=JsonRoute)
    submitter = Submitter(service, options)

    async def answer(body: CompletionBody | ChatBody, choices: Choices, exchange: Exchange) -> Response:
        run = await submitter.submit(exchange, body.job)
        head = {
            "id": f"{choices.id_prefix}-{run.ids[0]}",  # a trace knows the request by this id too
            "object": choices.object_name,
            "created": int(time.time()),
            "model": body.model or run.model,
        }
        if body.stream:
            return event_stream(exchange, _chunks(exchange, body, choices, head), ending="[DONE]")
        answers = await exchange.answers()
        return json_reply(exchange, head | choices.whole(answers) | {"usage": _usage(exchange, body)})

    @router.post("/v1/completions")
    async def completions(body: CompletionBody, http: Request) -> Response:
        return await answer(body, TextChoices(body), Exchange.of(http))

    @router.post("/v1/chat/completions")
    async def chat_completions(body: ChatBody, http: Request) -> Response:
        return await answer(body, ChatChoices(body), Exchange.of(http))

    return router


async def _chunks(exchange: Exchange, body: Body, choices: Choices, head: Json) -> AsyncGenerator[Json, None]:
    async for chunk in choices.stream(exchange.pieces()):
        yield head | chunk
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
    reasoning_tokens = sum(each.reasoning_tokens for each in completions.values())
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": reasoning_tokens},
    }


OPENAI = HttpProtocol(_routes, error_reply)
