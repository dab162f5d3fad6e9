"""OpenAI's routes, as a thin translation onto the engine."""

import time
from collections.abc import AsyncGenerator, Callable, Iterable
from dataclasses import dataclass
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse

from lorakit.engine.engine import Engine
from lorakit.engine.streams import AsyncStream
from lorakit.errors import ClosedError, GenerationError, UnknownAdapterError, suggestion
from lorakit.hub import hub_id_of
from lorakit.request import Completion
from lorakit.server.connection import EventStream, while_connected
from lorakit.server.openai_bodies import Body, ChatBody, CompletionBody

Json = dict[str, Any]


@dataclass(frozen=True)
class _Shape:
    """How the two routes differ on the wire."""

    id_prefix: str
    reply_object: str
    chunk_object: str
    reply_text: Callable[[str], Json]
    chunk_text: Callable[[str], Json]
    opening: Json | None


_COMPLETION = _Shape(
    id_prefix="cmpl",
    reply_object="text_completion",
    chunk_object="text_completion",
    reply_text=lambda text: {"text": text},
    chunk_text=lambda text: {"text": text},
    opening=None,
)
_CHAT = _Shape(
    id_prefix="chatcmpl",
    reply_object="chat.completion",
    chunk_object="chat.completion.chunk",
    reply_text=lambda text: {"message": {"role": "assistant", "content": text}},
    chunk_text=lambda text: {"delta": {"content": text} if text else {}},
    opening={"delta": {"role": "assistant", "content": ""}},
)


def openai_routes(engine: Engine) -> APIRouter:
    router = APIRouter(prefix="/v1")
    started, base = int(time.time()), engine.model
    base_names = {base, hub_id_of(base)}

    async def answer(call: Callable[..., Any], prompt: object, body: Body, shape: _Shape, http: Request) -> Response:
        adapter = engine.default_adapter if body.model is None else None if body.model in base_names else body.model
        work = call(prompt, adapter=adapter, stream=body.stream, **body.settings())
        # Awaiting a stream submits it, so a bad request is refused while the status can still say so.
        result = await while_connected(http.receive, work)
        completions = result if isinstance(result, list) else [result]
        # A trace knows the request by this id too.
        first_id = result.ids[0] if body.stream else completions[0].id
        head = {
            "id": f"{shape.id_prefix}-{first_id}",
            "created": int(time.time()),
            "model": body.model or adapter or base,
        }
        if body.stream:
            return EventStream(_chunks(result, shape, head, body.stream_options.include_usage))
        return JSONResponse(_reply(completions, shape, head))

    @router.post("/completions")
    async def completions(body: CompletionBody, http: Request) -> Response:
        return await answer(engine.agenerate, body.prompt, body, _COMPLETION, http)

    @router.post("/chat/completions")
    async def chat_completions(body: ChatBody, http: Request) -> Response:
        return await answer(engine.achat, body.messages, body, _CHAT, http)

    @router.get("/models")
    def models() -> Json:  # not async: listing a folder of adapters reads files
        parents = {base: None} | dict.fromkeys(engine.adapters, base)
        common = {"object": "model", "created": started, "owned_by": "lorakit"}
        return {
            "object": "list",
            "data": [common | {"id": name, "parent": parents[name]} for name in parents],
        }

    @router.get("/models/{name:path}")
    def model(name: str) -> Json:
        listed: dict[str, Json] = {entry["id"]: entry for entry in models()["data"]}
        if name not in listed:
            raise UnknownAdapterError(f"There is no model named {name[:200]!r}.{suggestion(name, listed)}")
        return listed[name]

    return router


def _reply(completions: list[Completion], shape: _Shape, head: Json) -> Json:
    choices = [_choice(index, shape.reply_text(done.text), done) for index, done in enumerate(completions)]
    return head | {"object": shape.reply_object, "choices": choices, "usage": _usage(completions)}


async def _chunks(stream: AsyncStream, shape: _Shape, head: Json, with_usage: bool) -> AsyncGenerator[Json, None]:
    head = head | {"object": shape.chunk_object}
    completions = []
    async with stream:
        if shape.opening:
            yield head | {"choices": [_choice(0, shape.opening, None)]}
        async for delta in stream:
            if delta.text or delta.completion:
                yield head | {"choices": [_choice(delta.index, shape.chunk_text(delta.text), delta.completion)]}
            if delta.completion:
                completions.append(delta.completion)
    if with_usage:
        yield head | {"choices": [], "usage": _usage(completions)}


def _choice(index: int, text: Json, completion: Completion | None) -> Json:
    reason = completion.finish_reason if completion else None
    if completion and completion.error:
        raise GenerationError(completion.error)
    if reason == "cancelled":  # with its client still here, only by the engine's closing
        raise ClosedError
    return {"index": index, **text, "logprobs": None, "finish_reason": reason}


def _usage(completions: Iterable[Completion]) -> Json:
    prompt = answer = cached = 0
    for completion in completions:
        prompt += completion.prompt_tokens
        answer += len(completion.token_ids)
        cached += completion.cached_tokens
    counts = {"prompt_tokens": prompt, "completion_tokens": answer, "total_tokens": prompt + answer}
    return counts | {"prompt_tokens_details": {"cached_tokens": cached}}
