"""Keys, web pages, and what requests may make the server read."""

import asyncio
import shutil
import sys
from contextlib import closing

import httpx2
import openai
import pytest
import tiny
import torch
from safetensors.torch import load_file

from lorakit import LorakitError, LorakitWarning
from lorakit.server.app import create_app
from lorakit.server.options import ServerOptions
from lorakit.server.service.engine_service import EngineService

WEIGHTS = "adapter_model.safetensors"
ADMIN_ROUTES = {
    "/v1/load_lora_adapter",
    "/v1/unload_lora_adapter",
    "/trace",
    "/trace/{request_id}",
    "/pause",
    "/resume",
}


@pytest.fixture
def folder(adapters, tmp_path):
    """An adapter folder with a nested run, beside a folder that requests must not reach."""
    shutil.copytree(adapters["plain"], tmp_path / "served" / "plain")
    shutil.copytree(adapters["wide"], tmp_path / "served" / "runs" / "checkpoint-5")
    shutil.copytree(adapters["narrow"], tmp_path / "served-not" / "secret")
    return tmp_path / "served"


def routes(served, key):
    paths = served.http.get("/openapi.json", headers={"Authorization": f"Bearer {key}"}).json()["paths"]
    return [(method, path) for path, methods in paths.items() for method in methods]


def test_keys_guard_every_route_but_health_and_admin_routes_need_their_own(serve):
    served = serve(api_key=["first", "second"], admin_key="boss")

    def status(method, path, authorization):
        return served.http.request(method, path, json={}, headers={"Authorization": authorization}).status_code

    everything = [*routes(served, "first"), ("get", "/openapi.json"), ("get", "/nowhere"), ("get", "/health/")]
    assert {path for _, path in everything} > ADMIN_ROUTES
    for method, path in everything:
        refusals = {status(method, path, wrong) for wrong in ("", "Bearer", "Bearer firs", "Bearer first1", "first")}
        assert refusals == ({200} if path == "/health" else {401}), path
        assert (status(method, path, "Bearer second") == 403) == (path in ADMIN_ROUTES), path
        assert status(method, path, "bearer boss") not in (401, 403), path
    with pytest.raises(openai.AuthenticationError):
        served.openai.models.list()
    assert served.openai.with_options(api_key="second").models.list().data


def test_each_key_has_its_own_cache(serve):
    served = serve(api_key=["first", "second"])

    def cached(key, **more):
        return served.complete(key, prompt=tiny.tokens(40), **more).json()["usage"]["prompt_tokens_details"][
            "cached_tokens"
        ]

    assert [cached("first"), cached("first"), cached("second", cache_salt="first"), cached("second")] == [0, 32, 0, 0]
    assert [cached("first", cache_salt="first"), cached("first", cache_salt="first")] == [0, 32]
    before = served.engine.stats()["cached_tokens"]
    for key, hits in (("first", 0), ("second", 0), ("second", 1)):
        served.post("/generate", {"inputs": tiny.TEXT * 2, "parameters": {"max_new_tokens": 1}}, key)
        assert (served.engine.stats()["cached_tokens"] > before) == bool(hits)


def test_an_admin_key_alone_leaves_generation_open(serve):
    served = serve(admin_key="boss")
    assert (served.complete("unused").status_code, served.http.get("/trace").status_code) == (200, 403)


def test_off_loopback_the_server_warns_without_a_key_and_needs_one_for_admins(serve, monkeypatch):
    monkeypatch.setattr("lorakit.server.running.is_loopback", lambda host: False)
    with pytest.warns(LorakitWarning, match="has no key"):
        served = serve()
    assert served.http.get("/v1/models", headers={"Host": "llm.test:8000"}).status_code == 200
    assert (
        served.post("/v1/completions", {"prompt": "a"}, Host="page.test", Origin="http://page.test").status_code == 403
    )
    unload = "/v1/unload_lora_adapter", {"lora_name": "wide"}
    assert served.post(*unload).status_code == 403
    assert serve(served.engine, api_key="user").post(*unload, "user").status_code == 403
    assert serve(served.engine, api_key="user", admin_key="boss").post(*unload, "boss").status_code == 200


def test_off_loopback_health_checks_may_come_by_address_when_only_some_names_are_allowed(serve, monkeypatch):
    monkeypatch.setattr("lorakit.server.running.is_loopback", lambda host: False)
    served = serve(allow_host="llm.test", api_key="key")
    expected = {"llm.test": 200, "192.0.2.7:8000": 200, "[2001:db8::7]:8000": 200, "page.test": 403}
    assert {host: served.http.get("/health", headers={"Host": host}).status_code for host in expected} == expected


def test_under_a_prefix_health_is_open_and_errors_keep_their_protocol(shared):
    """As Serve's route_prefix has it."""

    async def statuses(app):
        transport, key = httpx2.ASGITransport(app, root_path="/llm"), {"Authorization": "Bearer key"}
        async with httpx2.AsyncClient(transport=transport, base_url="http://localhost/llm") as http:
            replies = [await http.get("/health"), await http.get("/info")]
            replies += [await http.post(path, json={"inputs": ""}, headers=key) for path in ("/generate", "/")]
        return [(reply.status_code, reply.json().get("error_type")) for reply in replies]

    options = ServerOptions(api_key=("key",))
    with closing(EngineService(shared.engine._core, options)) as service:
        found = asyncio.run(statuses(create_app(service, options, on_loopback=True)))
    assert found == [(200, None), (401, "unauthorized"), (422, "validation"), (422, "validation")]


def test_a_proxys_clients_are_not_admins(shared, serve):
    assert shared.http.get("/trace").status_code == 200
    assert shared.http.get("/trace", headers={"X-Forwarded-For": "127.0.0.1"}).status_code == 403
    proxied = serve(allow_host="LLM.test")
    assert proxied.http.get("/v1/models", headers={"Host": "llm.test:443"}).status_code == 200
    assert proxied.http.get("/trace").status_code == 403


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:1"}, 200),
        ({"Host": "[::1]:8000"}, 200),
        ({"Host": "localhost:1", "Origin": "http://localhost:1"}, 200),
        ({"Host": "page.test"}, 403),
        ({"Host": "192.0.2.7"}, 403),
        ({"Host": "127.0.0.1.page.test"}, 403),
        ({"Host": "page.test", "Origin": "http://page.test"}, 403),
        ({"Origin": "http://page.test"}, 403),
        ({"Origin": "http://localhost:1"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://page.test", "Content-Type": "text/plain"}, 403),
    ],
)
def test_a_web_page_cannot_drive_the_server(shared, headers, status):
    assert shared.post("/v1/completions", {"prompt": "a", "max_tokens": 1}, **headers).status_code == status


def test_an_allowed_origin_gets_past_the_browsers_checks(serve):
    served, page = serve(allow_origin="http://page.test/", api_key="key"), {"Origin": "http://page.test"}
    asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    assert served.http.options("/v1/completions", headers=page | asked).status_code == 200
    for key, status in (("key", 200), ("wrong", 401)):
        response = served.post("/v1/completions", {"prompt": "a"}, key, **page)
        assert (response.status_code, response.headers["access-control-allow-origin"]) == (status, page["Origin"])
    assert served.post("/v1/completions", {"prompt": "a"}, "key", Origin="http://other.test").status_code == 403


def test_paths_stay_inside_the_adapter_folders(serve, make_engine, folder, monkeypatch):
    served, secret = serve(make_engine(adapters=None, adapter_dir=folder)), folder.parent / "served-not" / "secret"
    monkeypatch.chdir(folder.parent)
    (folder / "runs" / "link").symlink_to(secret)
    outside = [secret, secret / WEIGHTS, secret / "missing", "served-not/secret", "../served-not/secret", "runs/link"]
    for path in [*outside, folder / ".." / "served-not" / "secret", "a\0/b", "x" * 4000 + "/y"]:
        response = served.load("new", path)
        assert (response.status_code, "not in the server's adapter folders" in response.text) == (400, True), path
        assert served.complete(model=str(path)).status_code == 404, path
    (folder / "runs" / "checkpoint-5" / "chat_template.jinja").symlink_to(secret / "README.md")
    assert "leads out" in served.load("new", "runs").text
    assert served.engine.adapters == ["plain"]
    (folder / "runs" / "checkpoint-5" / "chat_template.jinja").unlink()
    for path in (folder / "runs", "runs/checkpoint-5", "served/plain", folder / "plain" / WEIGHTS):
        assert served.load("new", path, load_inplace=True).status_code == 200, path
    assert served.complete(model="./served/runs/checkpoint-5").status_code == 200
    assert served.engine.adapters == ["./runs/checkpoint-5", "new", "plain", "runs"]
    assert serve(served.engine, allow_folder=secret.parent).load("secret", secret).status_code == 200


def test_a_path_means_its_own_files_when_its_name_is_taken(serve, make_engine, shared, adapters, folder):
    served = serve(make_engine(adapters={"plain": adapters["wide"]}, adapter_dir=folder))
    for wanted, meant in (("plain", "wide"), (str(folder / "plain"), "plain")):
        assert served.complete(model=wanted).json()["choices"] == shared.complete(model=meant).json()["choices"]


def test_a_name_that_could_mean_the_base_means_the_adapter_that_has_it(serve, make_engine, shared, model, folder):
    snapshot = shutil.copytree(model, folder.parent / "models--team--base" / "snapshots" / "0")
    served = serve(make_engine(snapshot, adapter_dir=folder))
    base, tuned = (shared.complete(model=name).json()["choices"] for name in (None, "plain"))
    assert [served.complete(model=name).json()["choices"] for name in ("team/base", "tgi")] == [base, base]
    assert served.load("team/base", folder / "plain").status_code == 200
    assert served.complete(model="team/base").json()["choices"] == tuned != base
    (shutil.copytree(folder / "plain", folder / "tgi") / WEIGHTS).write_bytes(b"")
    assert "is empty" in served.complete(model="tgi").text


def test_no_request_makes_the_server_read_a_pickle(serve, make_engine, folder, monkeypatch):
    served = serve(make_engine(adapters={"mine": folder / "plain"}, adapter_dir=folder))
    for each in (folder / "plain", folder / "runs" / "checkpoint-5"):
        torch.save(load_file(each / WEIGHTS), each / "adapter_model.bin")
        (each / WEIGHTS).unlink()
    monkeypatch.setattr(torch, "load", lambda *arguments, **more: pytest.fail("a pickle was read"))
    responses = [
        served.load("new", folder / "plain"),
        served.load("new", folder / "plain" / "adapter_model.bin"),
        served.post("/v1/load_lora_adapter", {"lora_name": "mine", "load_inplace": True}),
        served.complete(model="plain"),
        served.complete(model="runs/checkpoint-5"),
    ]
    assert {(response.status_code, "adapters convert" in response.text) for response in responses} == {(400, True)}


def test_the_hub_is_asked_only_when_allowed(serve, make_engine, adapters, monkeypatch):
    asked = []

    def download(repository, name):
        asked.append(repository.location)
        return path if (path := adapters["wide"] / name).exists() else None

    monkeypatch.setattr("lorakit.base.hub.Repository._download", download)
    closed = serve(make_engine())
    assert "--allow-hub" in closed.load("new", "team/wide").text
    assert (closed.complete(model="team/wide").status_code, asked) == (404, [])
    opened = serve(closed.engine, allow_hub=True)
    assert (opened.complete(model="plian").status_code, opened.load("new", "./team/x").status_code, asked) == (
        404,
        400,
        [],
    )
    assert opened.complete(model="team/wide").json()["choices"] == opened.complete(model="wide").json()["choices"]
    downloads = len(asked)
    assert (opened.complete(model="team/wide").status_code, len(asked)) == (200, downloads)
    assert (opened.load("new", "team/other").status_code, set(asked)) == (200, {"team/wide", "team/other"})


def test_errors_show_no_path_and_no_traceback(serve, make_engine, adapters, tmp_path, monkeypatch, before_forward):
    broken = shutil.copytree(adapters["plain"], tmp_path / "my runs" / "12:30" / "broken")
    (broken / WEIGHTS).write_bytes(b"")
    served = serve(make_engine(adapter_dir=broken.parent))
    for response in (served.complete(model="broken"), served.load("new", broken)):
        assert response.status_code == 400
        assert response.json()["error"]["message"].startswith(f".../{WEIGHTS} is empty")
    assert "no adapter named '/elsewhere/plain'" in served.complete(model="/elsewhere/plain").text
    before_forward(lambda batch: (tmp_path / "missing").read_text())
    failed = served.complete()
    monkeypatch.setattr(
        "lorakit.server.protocols.openai.bodies.CompletionBody.job", lambda self: (tmp_path / "gone").read_text()
    )
    for response in (failed, served.complete()):
        assert (response.status_code, response.json()["error"]["type"]) == (500, "server_error")
        assert tmp_path.name not in response.text
        assert "Traceback" not in response.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"api_key": ""}, "cannot be empty"),
        ({"admin_key": ["fine", "my secret"]}, "without spaces, and cannot be empty.$"),
        ({"api_keys": "a"}, "Did you mean 'api_key'"),
        ({"allow_host": "llm.test:80"}, "without a port"),
        ({"allow_origin": "*"}, "such as http://localhost:3000"),
        ({"allow_image_host": "https://images.test"}, "HOST:PORT"),
        ({"allow_folder": "missing"}, "a folder that exists"),
        ({"max_concurrent_requests": 0}, "at least 1"),
        ({"otlp_endpoint": "127.0.0.1:4317"}, "OTLP/HTTP"),
        ({"otlp_endpoint": "http://[::1"}, "OTLP/HTTP"),
        ({"otlp_endpoint": "http://127.0.0.1:port"}, "OTLP/HTTP"),
    ],
)
def test_a_bad_option_is_refused(shared, options, message):
    with pytest.raises(LorakitError, match=message):
        shared.engine.serve(port=0, **options)


def test_spans_without_their_extra_name_the_pip_that_has_lorakit(shared, monkeypatch):
    monkeypatch.setitem(sys.modules, "opentelemetry.exporter.otlp.proto.http", None)
    with pytest.raises(LorakitError) as caught:
        shared.engine.serve(port=0, otlp_endpoint=shared.url)
    assert f"{sys.executable} -m pip install 'lorakit[otel]'" in str(caught.value)


def test_no_damaged_adapter_shows_where_it_is(serve, make_engine, adapters, tmp_path, caplog):
    def written(name, content):
        return lambda folder: (folder / name).write_bytes(content)

    def as_folder(name):
        return lambda folder: [(folder / name).unlink(missing_ok=True), (folder / name).mkdir()]

    config, private = "adapter_config.json", tmp_path / "private runs"
    damages = [
        *(written(WEIGHTS, content) for content in (b"half", b"version https://git-lfs")),
        *(written(config, content) for content in (b"{", b"[]", b"\xff\xfe\x00")),
        *(written(name, b"{") for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json")),
        written("chat_template.jinja", b"{% if %}"),
        *(as_folder(name) for name in (WEIGHTS, config)),
        lambda folder: (folder / config).unlink(),
        lambda folder: (folder / WEIGHTS).unlink(),
        lambda folder: (folder / "added_tokens.json").symlink_to(tmp_path / "elsewhere"),
        lambda folder: tiny.edit_json(folder / config, init_lora_weights="pissa"),
        lambda folder: [
            tiny.edit_json(folder / config, base_model_name_or_path=str(private / "base")),
            tiny.edit_tensors(folder / WEIGHTS, lambda old: {key: each[1:, 1:].clone() for key, each in old.items()}),
        ],
    ]
    private.mkdir()
    served, tokenizer = serve(make_engine(adapters=None, adapter_dir=private)), tiny.make_tokenizer()
    for number, damage in enumerate(damages):
        name = f"run{number}"
        tokenizer.save_pretrained(shutil.copytree(adapters["plain"], private / name))
        damage(private / name)
        chat = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}
        responses = [served.post("/v1/chat/completions", chat | {"model": each}) for each in (name, f"./{name}")]
        assert {response.status_code for response in responses} <= {400, 404}, number
        responses += [served.load(f"new{number}", name), served.http.get("/trace"), served.http.get("/v1/models")]
        for response in responses:
            assert tmp_path.name not in response.text, number
    assert str(private) in caplog.text
