"""What a protocol decides, and what it gets without asking."""

import asyncio
import pickle
from contextlib import closing

import httpx2
import openai
import pytest
import tiny
from fastapi import APIRouter, Request

from lorakit.base.settings import Sampling
from lorakit.server.app import PROTOCOLS, create_app
from lorakit.server.http.access import KeyHeader
from lorakit.server.http.exchange import Exchange
from lorakit.server.http.failures import describe
from lorakit.server.http.parsing import JsonRoute
from lorakit.server.http.protocol import HttpProtocol
from lorakit.server.http.replies import json_reply
from lorakit.server.options import ServerOptions
from lorakit.server.protocols.bodies import StrictModel
from lorakit.server.protocols.openai.errors import error_reply
from lorakit.server.service.engine_service import EngineService
from lorakit.server.service.protocol import Job


class Question(StrictModel):
    text: str


def ask_routes(service, options):
    router = APIRouter(route_class=JsonRoute)

    @router.post("/ask/{adapter}")
    async def ask(adapter: str, body: Question, http: Request):
        exchange = Exchange.of(http)
        await exchange.submit(service, Job(prompts=[body.text], model=adapter, settings={"max_tokens": 3}))
        (answer,) = await exchange.answers()
        return json_reply(exchange, {"said": answer.delta.text})

    return router


def test_another_api_brings_only_its_routes_its_key_header_and_its_shape_of_error(shared):
    protocol = HttpProtocol(ask_routes, lambda failure: (failure.status, {"oops": failure.message}), KeyHeader("x-key"))
    ours, openais = {"x-key": "key"}, {"Authorization": "Bearer key"}

    async def send(app):
        async with httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url="http://localhost") as http:
            return [
                await http.post("/ask/wide", json={"text": "Hello"}, headers=ours),
                await http.post("/ask/wide", json={"text": "Hello"}, headers=openais),
                await http.post("/ask/wdie", json={"text": "Hello"}, headers=ours),
                await http.post("/ask/wide", json={"text": 5}, headers=ours),
                await http.get("/ask/wide", headers=ours),
                await http.get("/v1/models", headers=ours),
            ]

    options = ServerOptions(api_key=("key",))
    with closing(EngineService(shared.engine._core, options)) as service:
        app = create_app(service, options, on_loopback=True, protocols=[*PROTOCOLS, protocol])
        answered, *refused, elsewhere = asyncio.run(send(app))
    assert answered.json() == {"said": shared.engine.generate("Hello", adapter="wide", max_tokens=3).text}
    assert [(each.status_code, list(each.json())) for each in refused] == [(n, ["oops"]) for n in (401, 404, 400, 405)]
    assert "`x-key: KEY`" in refused[0].text
    assert elsewhere.json()["error"]["code"] == "invalid_api_key"


def test_another_apis_route_is_cancelled_when_its_client_hangs_up(make_engine, brake, eventually):
    engine, statuses = make_engine(), []
    protocol = HttpProtocol(ask_routes, error_reply)
    scope = {"type": "http", "method": "POST", "path": "/ask/base", "query_string": b""}
    scope["headers"] = [(b"content-type", b"application/json")]
    unread = [{"type": "http.request", "body": b'{"text": "Hello"}'}]

    async def receive():
        if unread:
            return unread.pop()
        await asyncio.to_thread(eventually, lambda: engine._core.driver.turn_seconds > 0)
        return {"type": "http.disconnect"}

    async def send(message):
        statuses.append(message.get("status"))

    with closing(EngineService(engine._core, ServerOptions())) as service:
        app = create_app(service, ServerOptions(), on_loopback=True, protocols=[protocol])
        asyncio.run(asyncio.wait_for(app(scope, receive, send), 10))
    brake.set()
    eventually(lambda: engine.stats()["requests_finished"] == 1)
    assert (statuses[0], engine.stats()["steps"]) == (499, 1)


@pytest.mark.parametrize("stream", [False, True])
def test_a_context_overflow_has_openais_code(shared, stream):
    def chat(messages, **more):
        return shared.openai.chat.completions.create(model="plain", messages=messages, stream=stream, **more)

    overflows = [
        lambda: shared.openai.completions.create(model="plain", prompt=[[5], tiny.tokens(1024)], stream=stream),
        lambda: chat([{"role": "user", "content": "a"}], max_tokens=1024),
        lambda: chat([{"role": "user", "content": tiny.TEXT * 2000}]),
    ]
    for overflow in overflows:
        with pytest.raises(openai.BadRequestError) as caught:
            overflow()
        assert (caught.value.code, caught.value.body["token_limit"]) == ("context_length_exceeded", 1024)


def test_an_error_keeps_its_code_and_numbers_on_the_way_from_a_replica(shared):
    with pytest.raises(ValueError, match="context holds") as caught:
        shared.engine.generate(tiny.tokens(1030))
    status, body = error_reply(describe(pickle.loads(pickle.dumps(caught.value))))
    assert (status, body["error"]["code"], body["error"]["prompt_tokens"]) == (400, "context_length_exceeded", 1030)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"top_p": 7}, "top_p"),
        ({"top_k": "7"}, "top_k"),
        ({"stop": ["a", 5, 6]}, "stop.1"),
        ({"response_format": {"type": "json_schema", "json_schema": {}}}, "response_format.json_schema.schema"),
        ({"messages": [{"content": "a"}]}, "messages.0.role"),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": 5}]}]}, "messages.0.content.0.text"),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": "", "a": 5}]}]}, "messages.0.content.0.a"),
    ],
)
def test_an_error_names_its_field(shared, fields, param):
    response = shared.post("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]} | fields)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_each_setting_of_the_engine_is_a_field(shared):
    schemas = shared.http.get("/openapi.json").json()["components"]["schemas"]
    fields = schemas["ChatBody"]["properties"]
    assert set(Sampling.declared()) - set(fields) == {"prompt_logprobs"}  # which `echo` asks for
    assert fields["min_p"]["description"] == Sampling.declared()["min_p"].meaning
