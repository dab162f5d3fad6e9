"""POST /classify, as in vLLM, and POST /v1/embeddings, as at OpenAI."""

import base64
import time
from collections.abc import Callable
from functools import partial

from fastapi import APIRouter, Request, Response

from lorakit.results import Classification
from lorakit.server.http.exchange import Exchange
from lorakit.server.http.json_chunks import LazyList
from lorakit.server.http.parsing import JsonRoute
from lorakit.server.http.protocol import HttpProtocol
from lorakit.server.http.replies import json_reply
from lorakit.server.options import ServerOptions
from lorakit.server.protocols.openai.errors import error_reply
from lorakit.server.protocols.pooling.bodies import ClassifyBody, EmbeddingsBody, TextsBody
from lorakit.server.protocols.submitting import Submitter
from lorakit.server.service.protocol import Json, Piece, Service

_ID_PREFIXES = {"classify": "classify", "embed": "embd"}
_ROWS_AT_A_TIME = 4  # each can be thousands of numbers


def _routes(service: Service, options: ServerOptions) -> APIRouter:
    router = APIRouter(route_class=JsonRoute)
    submitter = Submitter(service, options)

    async def answer(body: TextsBody, entry_of: Callable[[Piece], Json], exchange: Exchange) -> Response:
        run = await submitter.submit(exchange, body.job)
        pieces = await exchange.answers()
        reply = {
            "id": f"{_ID_PREFIXES[body.task]}-{run.ids[0]}",
            "object": "list",
            "created": int(time.time()),
            "model": body.model or run.model,
            "data": LazyList(map(entry_of, pieces), _ROWS_AT_A_TIME),
            "usage": _usage(exchange),
        }
        return json_reply(exchange, reply)

    @router.post("/classify")
    async def classify(body: ClassifyBody, http: Request) -> Response:
        return await answer(body, partial(_classification, body.use_activation), Exchange.of(http))

    @router.post("/v1/embeddings")
    async def embeddings(body: EmbeddingsBody, http: Request) -> Response:
        return await answer(body, partial(_embedding, body.encoding_format), Exchange.of(http))

    return router


def _classification(use_activation: bool, piece: Piece) -> Json:
    result = piece.result
    assert isinstance(result, Classification)
    return {
        "index": piece.delta.index,
        "label": result.label,
        "probs": list(result.scores.values()) if use_activation else result.logits,
        "num_classes": len(result.logits),
        # Beyond vLLM's, where a client cannot learn the other labels.
        "labels": list(result.scores),
        "logits": result.logits,
    }


def _embedding(encoding_format: str, piece: Piece) -> Json:
    vector = piece.result
    assert vector is not None
    assert not isinstance(vector, Classification)
    entry: Json = {"index": piece.delta.index, "object": "embedding"}
    if encoding_format == "base64":
        return entry | {"embedding": base64.b64encode(vector.astype("<f4").tobytes()).decode()}
    return entry | {"embedding": vector.tolist()}


def _usage(exchange: Exchange) -> Json:
    completions = [each.completion for each in exchange.finished]
    prompt_tokens = sum(each.prompt_tokens for each in completions)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": 0,
        "total_tokens": prompt_tokens,
        "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in completions)},
    }


POOLING = HttpProtocol(_routes, error_reply)
