"""The routes of LoRAX and TGI."""

from importlib.metadata import version

from fastapi import APIRouter, Request, Response

from lorakit.server import limits
from lorakit.server.http.exchange import Exchange
from lorakit.server.http.parsing import JsonRoute
from lorakit.server.http.protocol import HttpProtocol
from lorakit.server.http.replies import event_stream, json_reply
from lorakit.server.options import ServerOptions
from lorakit.server.protocols.tgi.bodies import GenerateBody
from lorakit.server.protocols.tgi.errors import error_reply
from lorakit.server.protocols.tgi.replies import Replies, tokenize_reply
from lorakit.server.service.protocol import Service

_SPAN_BYTES = 12  # an id, a start and a stop


def _routes(service: Service, options: ServerOptions) -> APIRouter:
    router = APIRouter(route_class=JsonRoute)

    async def answer(body: GenerateBody, exchange: Exchange, streaming: bool, in_array: bool = False) -> Response:
        job = body.job(streaming)
        exchange.take_seats(job.answers)
        await exchange.submit(service, job)
        replies = Replies(body.inputs, body.parameters, job.settings.get("seed"))
        if streaming:
            return event_stream(exchange, replies.events(exchange.pieces()))
        reply = replies.whole(await exchange.answers())
        return json_reply(exchange, [reply] if in_array else reply)

    @router.post("/")
    async def generate_or_stream(body: GenerateBody, http: Request) -> Response:
        return await answer(body, Exchange.of(http), streaming=body.stream, in_array=True)

    @router.post("/generate")
    async def generate(body: GenerateBody, http: Request) -> Response:
        return await answer(body, Exchange.of(http), streaming=False)

    @router.post("/generate_stream")
    async def generate_stream(body: GenerateBody, http: Request) -> Response:
        return await answer(body, Exchange.of(http), streaming=True)

    @router.post("/tokenize")
    async def tokenize(body: GenerateBody, http: Request) -> Response:
        exchange = Exchange.of(http)
        exchange.take_seats(1)
        spans = await service.tokenize(body.inputs, body.parameters.model())
        exchange.take_memory(len(spans.ids) * _SPAN_BYTES)  # until the client has read them all
        return json_reply(exchange, tokenize_reply(body.inputs, spans, body.parameters.truncate))

    @router.get("/info")
    async def info(http: Request) -> Response:
        about = await service.describe()
        longest = min(about.max_model_len, about.kv_cache_tokens)
        reply = {
            "model_id": about.model,
            "model_dtype": f"torch.{about.dtype}",
            "model_device_type": about.device.partition(":")[0],
            "model_pipeline_tag": "text-generation",
            "max_concurrent_requests": options.max_concurrent_requests,
            "max_best_of": limits.MOST_COPIES,
            "max_input_length": longest - 1,
            "max_input_tokens": longest - 1,
            "max_total_tokens": longest,
            "max_batch_total_tokens": about.kv_cache_tokens,
            "router": "lorakit",
            "version": version("lorakit"),
        }
        return json_reply(Exchange.of(http), reply)

    return router


TGI = HttpProtocol(_routes, error_reply)
