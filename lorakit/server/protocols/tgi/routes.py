"""The routes of LoRAX and TGI."""

from importlib.metadata import version

from fastapi import APIRouter, Request, Response

from lorakit.server.http.connection import EventStream, while_connected
from lorakit.server.http.exchange import Exchange
from lorakit.server.http.failures import json_response
from lorakit.server.http.limits import MOST_COPIES
from lorakit.server.protocols.tgi.bodies import GenerateBody
from lorakit.server.protocols.tgi.replies import Replies
from lorakit.server.service.protocol import Service


def tgi_routes(service: Service) -> APIRouter:
    router = APIRouter()

    async def answer(body: GenerateBody, http: Request, streaming: bool, in_array: bool = False) -> Response:
        exchange, job = Exchange.of(http), body.job(streaming)
        exchange.take_seats(job.copies)
        await exchange.submit(service, job)
        if streaming:
            return EventStream(http, Replies(body, job).events(exchange.pieces()))
        reply = Replies(body, job).whole(await exchange.answers())
        return json_response([reply] if in_array else reply)

    @router.post("/")
    async def generate_or_stream(body: GenerateBody, http: Request) -> Response:
        return await while_connected(http.receive, answer(body, http, body.stream, in_array=True))

    @router.post("/generate")
    async def generate(body: GenerateBody, http: Request) -> Response:
        return await while_connected(http.receive, answer(body, http, streaming=False))

    @router.post("/generate_stream")
    async def generate_stream(body: GenerateBody, http: Request) -> Response:
        return await while_connected(http.receive, answer(body, http, streaming=True))

    @router.post("/tokenize")
    async def tokenize(body: GenerateBody, http: Request) -> Response:
        Exchange.of(http).take_seats(1)
        tokens = (await service.tokenize(body.inputs, body.parameters.model()))[-(body.parameters.truncate or 0) :]
        return json_response(
            [
                {"id": token, "text": body.inputs[start:stop], "start": start, "stop": stop}
                for token, start, stop in tokens
            ]
        )

    @router.get("/info")
    async def info(http: Request) -> Response:
        about = await service.describe()
        longest = min(about.max_model_len, about.kv_cache_tokens)
        return json_response(
            {
                "model_id": about.model,
                "model_dtype": f"torch.{about.dtype}",
                "model_device_type": about.device.partition(":")[0],
                "model_pipeline_tag": "text-generation",
                "max_concurrent_requests": Exchange.of(http).seats.limit,
                "max_best_of": MOST_COPIES,
                "max_input_length": longest - 1,
                "max_input_tokens": longest - 1,
                "max_total_tokens": longest,
                "max_batch_total_tokens": about.kv_cache_tokens,
                "router": "lorakit",
                "version": version("lorakit"),
            }
        )

    return router
