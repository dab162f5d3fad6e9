"""Each route of the application answers on replicas as it does on one engine. It needs no Ray."""

import asyncio
import json
import re
from contextlib import ExitStack, closing

import httpx2
from replicas.stand_in import Handle, without_real_ray
from route_samples import BODIES

from lorakit.replicas.plan import Plan
from lorakit.server.app import create_app
from lorakit.server.options import ServerOptions
from lorakit.server.service.engine_service import EngineService

GREEDY = {"model": "plain", "max_tokens": 4, "temperature": 0}
TGI = {"inputs": "Hello", "parameters": {"adapter_id": "plain", "max_new_tokens": 4, "details": True}}
IDS_AND_TIMES = re.compile(r'"(id|item_id|call_id|created|\w+_at)": ?("[^"]*"|\d+)')
# These tell the replicas apart.
MONITORING = ("GET /metrics", "GET /trace", "GET /trace/{request_id}")


def requests_by_route(adapter):
    """In the order in which they are sent. A GET needs no entry."""
    return {
        "/v1/load_lora_adapter": [{"lora_name": "new", "lora_path": str(adapter)}],
        "/pause": [None],
        "/resume": [None],
        "/v1/completions": [GREEDY | {"model": "new", "prompt": "Hello", "echo": True, "logprobs": 2, "n": 2}] * 2,
        "/v1/chat/completions": [GREEDY | {"messages": [{"role": "user", "content": "Hi"}], "stream": True}],
        **dict.fromkeys(["/", "/generate", "/generate_stream", "/tokenize"], (TGI,)),
        **BODIES,
        "/v1/unload_lora_adapter": [{"lora_name": "new"}],
    }


async def replies_of(service, options, posts):
    app = create_app(service, options, on_loopback=True)
    paths = app.openapi()["paths"]
    routes = {f"{method.upper()} {path}" for path, methods in paths.items() for method in methods}
    gets = [path for path, methods in paths.items() if "get" in methods]
    assert routes == {*(f"POST {path}" for path in posts), *(f"GET {path}" for path in gets)}, "add a request"

    async with httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url="http://127.0.0.1") as client:
        responses = {}
        for path, bodies in posts.items():
            responses[f"POST {path}"] = [await client.post(path, json=body) for body in bodies]
        last = (await client.post("/v1/completions", json=GREEDY | {"prompt": "Hello"})).json()
        for path in gets:
            responses[f"GET {path}"] = [await client.get(path.format(name="mood", request_id=last["id"]))]
    for route, each in responses.items():
        assert all(response.status_code == 200 for response in each), (route, [response.text for response in each])
    return {route: [IDS_AND_TIMES.sub("", response.text) for response in each] for route, each in responses.items()}


def test_replicas_serve_every_route(make_engine, agent_model, versatile_options):
    adapter = versatile_options["adapters"]["plain"]
    options, posts = ServerOptions(allow_folder=(adapter.parent,)), requests_by_route(adapter)
    # What is cached would depend on which replica had seen a prompt.
    engine_options = versatile_options | {"prefix_caching": False}

    async def on_one_engine():
        engine = make_engine(agent_model, **engine_options)
        with closing(EngineService(engine._core, options)) as service:
            return await replies_of(service, options, posts)

    async def on_replicas():
        with without_real_ray() as (replica_class, service_class), ExitStack() as stack:
            plan = Plan(2, str(agent_model), engine_options, options)
            replicas = [replica_class(plan, None) for _ in range(plan.replicas)]
            for replica in replicas:
                stack.callback(replica._core.close)
                stack.callback(replica._service.close)
            return await replies_of(await service_class.connect(Handle(replicas)), options, posts)

    expected, found = asyncio.run(on_one_engine()), asyncio.run(on_replicas())
    for route in expected.keys() - MONITORING:
        assert found[route] == expected[route], route
    assert "lorakit_replicas 2.0" in found["GET /metrics"][0]
    assert set(re.findall(r'"replica": ?"(\w+)"', found["GET /trace"][0])) == {"0", "1"}
    assert json.loads(found["GET /trace/{request_id}"][0])["explanation"]
