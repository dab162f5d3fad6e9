"""Swapping adapters, hanging up, failing, and stopping."""

import gc
import json
import pickle
import shutil
import socket
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import tiny

from lorakit import Engine, LorakitError
from lorakit.engine.loop.stepper import Stepper
from lorakit.server.service.engine_run import EngineRun
from lorakit.server.service.engine_service import EngineService

HELLO = [{"role": "user", "content": "Hello"}]
WEIGHTS = "adapter_model.safetensors"
LONG = {"model": "plain", "prompt": "Hello", "max_tokens": 99, "ignore_eos": True, "temperature": 0}


def text(response):
    return response.json()["choices"][0]["text"]


def is_open(served):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", served.server.port)) == 0


def test_vllms_routes_load_replace_and_unload(serve, make_engine, shared, adapters):
    served = serve(make_engine(adapters=None), allow_folder=adapters["plain"].parent)
    assert served.load("mine", adapters["plain"]).text.startswith("Success")
    again = served.load("mine", adapters["wide"])
    assert (again.status_code, "load_inplace" in again.text) == (400, True)
    assert text(served.complete(model="mine")) == text(shared.complete(model="plain"))
    assert served.load("mine", adapters["wide"], load_inplace=True).status_code == 200
    assert text(served.complete(model="mine")) == text(shared.complete(model="wide"))
    for name, path in (
        ("", adapters["plain"]),
        ("a\nb", adapters["plain"]),
        ("new", ""),
        (served.engine.model, adapters["plain"]),
    ):
        assert served.load(name, path).status_code == 400
    unloads = [served.post("/v1/unload_lora_adapter", {"lora_name": "mine", "lora_int_id": 1}) for _ in range(2)]
    assert [each.status_code for each in (*unloads, served.complete(model="mine"))] == [200, 404, 404]
    assert again.json()["error"]["param"] is unloads[1].json()["error"]["param"] is None
    assert served.engine.stats()["adapter_bytes"] == 0


def test_a_request_keeps_its_version_through_a_swap(
    serve, make_engine, shared, adapters, scratch_adapter, request, eventually
):
    old, new = (text(shared.complete(**LONG | {"model": name})) for name in ("plain", "wide"))
    brake, served = request.getfixturevalue("brake"), serve(make_engine(adapters={"plain": scratch_adapter}))
    reload = {"lora_name": "plain", "load_inplace": True}
    with ThreadPoolExecutor() as pool:
        running = pool.submit(served.complete, **LONG)
        eventually(lambda: served.engine.stats()["requests_running"])
        shutil.copytree(adapters["wide"], scratch_adapter, dirs_exist_ok=True)
        assert served.post("/v1/load_lora_adapter", reload).status_code == 200
        (scratch_adapter / WEIGHTS).write_bytes(b"half")
        assert "half-written" in served.load("plain", scratch_adapter, load_inplace=True).text
        brake.set()
        assert [text(running.result()), text(served.complete(**LONG))] == [old, new]
    assert served.engine.stats()["adapters_resident"] == 1


@pytest.mark.parametrize(
    ("path", "body", "tokens"),
    [
        ("/v1/completions", LONG, 3),
        ("/v1/completions", LONG | {"stream": True, "n": 2}, 6),
        ("/v1/completions", LONG | {"prompt": tiny.tokens(900), "n": 2}, 0),
        ("/v1/completions", LONG | {"prompt": tiny.tokens(900), "stream": True}, 0),
        ("/generate", {"inputs": "Hello", "parameters": {"adapter_id": "plain", "ignore_eos_token": True}}, 3),
        ("/generate_stream", {"inputs": "Hello", "parameters": {"adapter_id": "plain", "ignore_eos_token": True}}, 3),
        ("/v1/responses", {"input": "Hi", "ignore_eos": True, "stream": True}, None),
        ("/v1/messages", {"messages": HELLO, "max_tokens": 500, "ignore_eos": True}, None),
    ],
    ids=[
        *("decoding", "two streamed", "prefilling and queued", "prefilling streamed"),
        *("tgi", "tgi streamed", "responses", "messages"),
    ],
)
def test_a_client_that_hangs_up_is_cancelled_in_that_step(
    serve, make_engine, before_forward, eventually, path, body, tokens
):
    engine, inside = make_engine(max_batch_tokens=16), threading.Event()
    served = serve(engine)

    def hang_up_in_the_third_step(batch):
        if engine.stats()["steps"] == 2:
            inside.set()
            eventually(lambda: engine._core.driver._changes)

    before_forward(hang_up_in_the_third_step)
    connection = served.begin(path, body)
    eventually(inside.is_set)
    connection.close()
    eventually(lambda: engine.stats()["requests_finished"] == body.get("n", 1))
    assert engine.stats()["steps"] == 3
    assert tokens in (None, engine.stats()["generated_tokens"])
    tiny.assert_nothing_held(engine)
    eventually(lambda: f'{{route="{path}",status="499"}} 1.0' in served.http.get("/metrics").text)
    assert "lorakit_http_in_flight 0.0" in served.http.get("/metrics").text


def test_a_bad_request_fails_alone(shared):
    expected, bad = (
        text(shared.complete(**LONG)),
        [{"prompt": ""}, {"prompt": [999]}, {"prompt": "\ud800"}, {"logit_bias": {999: 1}}],
    )
    with ThreadPoolExecutor(8) as pool:
        responses = list(
            pool.map(lambda fields: shared.complete(**LONG | fields), [each for fields in bad for each in ({}, fields)])
        )
    assert [text(each) for each in responses[::2]] == [expected] * 4
    assert [each.status_code for each in responses[1::2]] == [400] * 4


def test_a_failed_step_fails_its_requests_and_health_tells_whether_it_lasts(serve, before_forward):
    served, faults = serve(), [RuntimeError("out of memory")]
    expected = text(served.complete())

    def fail(batch):
        if faults:
            raise faults.pop()

    before_forward(fail)
    assert [served.complete().status_code, served.http.get("/health").status_code] == [500, 200]
    faults += [RuntimeError("the device has gone")] * 99
    with pytest.raises(openai.InternalServerError):
        served.openai.completions.create(model="plain", prompt=["One", "Two"])
    with pytest.raises(openai.APIError, match="failed"):
        list(served.openai.chat.completions.create(model="plain", messages=HELLO, stream=True))
    plain, streamed = (served.post(path, {"inputs": "a"}) for path in ("/generate", "/generate_stream"))
    assert (plain.status_code, plain.json()["error_type"]) == (424, "generation")
    assert json.loads(streamed.text.removeprefix("data:")) == plain.json()
    assert served.http.get("/health").status_code == 503
    faults.clear()
    assert (served.http.get("/health").status_code, text(served.complete())) == (200, expected)


def test_health_tells_of_a_step_that_does_not_end(serve, brake, eventually, monkeypatch):
    served = serve()
    connection = served.begin("/v1/completions", LONG)
    eventually(lambda: served.engine.stats()["requests_running"])
    assert served.http.get("/health").status_code == 200
    monkeypatch.setattr("lorakit.server.monitoring.health._STUCK_SECONDS", 0)
    assert "in one step" in served.http.get("/health").text
    brake.set()
    assert connection.getresponse().status == 200
    connection.close()
    eventually(lambda: served.http.head("/health").status_code == 200)


def test_an_engine_that_cannot_go_on_leaves_nobody_waiting(serve, monkeypatch):
    served = serve()
    with monkeypatch.context() as patch:
        patch.setattr(Stepper, "step", lambda self: 1 / 0)
        assert served.complete().status_code == 500
    assert [served.complete().status_code, served.http.get("/health").status_code] == [500, 503]
    with pytest.raises(LorakitError, match="must be started again"):
        served.engine.generate("Hello")


@pytest.mark.parametrize(("drain_seconds", "status"), [(60, 200), (0, 503)])
def test_closing_drains_and_leaves_the_engines_other_work_alone(serve, brake, eventually, drain_seconds, status):
    served = serve(drain_seconds=drain_seconds)
    engine, connection = served.engine, served.begin("/v1/completions", LONG | {"max_tokens": 3})
    eventually(lambda: engine.stats()["requests_running"])
    own = engine.generate("Hello", max_tokens=3, stream=True)
    with ThreadPoolExecutor() as pool:
        closed = pool.submit(served.server.close)
        eventually(lambda: len(engine._core.driver._changes) == (2 if status == 503 else 1))
        eventually(lambda: not is_open(served))
        brake.set()
        assert connection.getresponse().status == status
        closed.result()
    assert list(own)[-1].completion.finish_reason == "length"
    assert not any(engine._core.driver.stepper.hooks._listeners.values())


def test_a_port_in_use_is_refused_and_closing_frees_it(serve, make_engine):
    served, other = serve(), make_engine()
    with pytest.raises(LorakitError, match="Choose another port"):
        other.serve(port=served.server.port)
    served.engine.close()
    other.serve(port=served.server.port)
    assert served.http.get("/health").status_code == 200


def test_a_server_that_has_been_used_does_not_keep_its_engine(shared, model):
    engine = Engine(model, device="cpu")
    url, weights = engine.serve(port=0).url, weakref.ref(engine._core.model.decoder)
    for body in (
        {"prompt": "a", "logprobs": 1},
        {"prompt": "a", "stream": True},
        {"prompt": ""},
        {"prompt": "a", "model": "x"},
    ):
        shared.post(f"{url}/v1/completions", body)
    shared.http.get(f"{url}/health")
    gc.disable()  # a notebook that runs its cell again must not wait for the collector
    try:
        del engine
        assert weights() is None
    finally:
        gc.enable()


def test_all_that_passes_between_routes_and_service_can_be_pickled(serve, monkeypatch):
    def copied(value):
        return pickle.loads(pickle.dumps(value))

    def through_pickle(method):
        async def call(self, *arguments):
            try:
                result = await method(self, *copied(arguments))
            except LorakitError as error:
                raise copied(error) from None
            return result if isinstance(result, EngineRun) else copied(result)

        return call

    for name in ("describe", "submit", "tokenize", "adapters", "unload", "problem", "metrics", "events"):
        monkeypatch.setattr(EngineService, name, through_pickle(getattr(EngineService, name)))
    piece = EngineRun._piece
    monkeypatch.setattr(EngineRun, "_piece", lambda *arguments: copied(piece(*arguments)))
    served = serve()
    body = {"prompt": tiny.tokens(1020), "echo": True, "logprobs": 1, "ignore_eos": True}
    assert served.post("/v1/completions", body).json()["usage"]["completion_tokens"] == 4
    assert (served.complete(model="plian").status_code, served.post("/tokenize", {"inputs": "a"}).status_code) == (
        404,
        200,
    )
    assert {served.http.get(path).status_code for path in ("/info", "/v1/models", "/health", "/metrics", "/trace")} == {
        200
    }
