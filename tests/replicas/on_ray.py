"""Real replicas on a real Ray. Only `make test-ray` runs this, through the script `isolated` beside it."""

import asyncio
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import chdir, contextmanager
from pathlib import Path
from types import SimpleNamespace

import httpx2
import psutil
import pytest
import tiny
from docs.pages import blocks_of, commands_of
from docs.running import run_page
from huggingface_hub import try_to_load_from_cache
from prometheus_client.parser import text_string_to_metric_families
from starlette.exceptions import HTTPException

from lorakit import Engine
from lorakit.base.errors import AdapterError
from lorakit.base.options import DEFAULT_MODEL
from lorakit.replicas.changes import Change, ChangeLog
from lorakit.server.http.listening import is_loopback

if [name for name, card in psutil.net_if_stats().items() if card.isup] != ["lo"] or not (
    Path.home() / "ray_bootstrap_config.yaml"
).exists():
    pytest.skip("Ray reaches outward at start, so only `make test-ray` may start it", allow_module_level=True)

pytestmark = [pytest.mark.timeout(300), pytest.mark.filterwarnings("ignore:Using extra keyword arguments on `Field`")]

PAGE = "docs/scaling.md"
LIMIT = 24
ENDLESS = {"max_tokens": 30_000, "ignore_eos": True}
ENGINE = {"device": "cpu", "speculative": "off", "threads": 1, "kv_cache_tokens": 2**16}
FLAGS = [part for name, value in ENGINE.items() for part in (f"--{name.replace('_', '-')}", value)]


class Client:
    def __init__(self, url, key="admin"):
        headers = {"Authorization": f"Bearer {key}"}
        self.url = url
        self.http = httpx2.Client(base_url=url, headers=headers, trust_env=False, timeout=120, verify=False)

    def complete(self, model, **more):
        return self.http.post("/v1/completions", json=body(model, **more))

    def scores(self, model, **more):
        reply = self.complete(model, **more)
        assert reply.status_code == 200, reply.text
        return reply.json()["choices"][0]["logprobs"]["token_logprobs"]

    @contextmanager
    def stream(self, model, **more):
        with self.http.stream("POST", "/v1/completions", json=body(model, stream=True, **more)) as reply:
            assert reply.status_code == 200
            yield (json.loads(line[6:]) for line in reply.iter_lines() if line.startswith("data: {"))

    def load(self, name, path, **more):
        return self.http.post("/v1/load_lora_adapter", json={"lora_name": name, "lora_path": str(path), **more})

    def unload(self, name):
        return self.http.post("/v1/unload_lora_adapter", json={"lora_name": name})

    def metric(self, name, **labels):
        """By replica."""
        values = Counter()
        for family in text_string_to_metric_families(self.http.get("/metrics").text):
            for sample in family.samples:
                if sample.name == f"lorakit_{name}" and labels.items() <= sample.labels.items():
                    values[sample.labels.get("replica")] += sample.value
        return values

    def on_each_replica(self, model):
        """Scores for this adapter, until both replicas have answered."""
        before, answers = self.metric("answers_total", adapter=model), [self.scores(model)]
        while len(self.metric("answers_total", adapter=model) - before) < 2:
            with self.stream(model, n=4, **ENDLESS) as events:  # enough to make the next request spill
                next(events)
                answers.append(self.scores(model))
            wait_until(self.is_idle)
        return answers

    def is_idle(self):
        return not (self.metric("requests_running") + self.metric("requests_waiting") + self.metric("http_in_flight"))


def body(model, **more):
    return {"model": model, "prompt": "Hello", "max_tokens": 4, "temperature": 0, "logprobs": 0} | more


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.1)


def processes(deployment):
    """The namespace shows only those of these tests."""
    title = re.compile(rf"ray::ServeReplica:[\w-]+:{deployment}")
    return [each for each in psutil.process_iter(["cmdline"]) if title.match(" ".join(each.info["cmdline"] or ()))]


def command(*flags):
    return [sys.executable, "-c", "from lorakit.cli.main import main; main()", "serve", *map(str, flags)]


@contextmanager
def serving(log, *flags):
    with log.open("w") as output:
        process = subprocess.Popen(command("--port", 0, *FLAGS, *flags), stdout=output, stderr=output)
    try:
        wait_until(lambda: "Listening on" in log.read_text() or process.poll() is not None)
        found = re.search(r"Listening on (\S+)", log.read_text())
        assert found, log.read_text()
        client = Client(found[1])
        client.process, client.log = process, log
        yield client
    finally:
        process.terminate()
        process.wait(60)
        print(log.read_text()[-5000:])


@pytest.fixture(scope="module")
def long_model(model, tmp_path_factory):
    """So that an answer can outlast a test."""
    folder = shutil.copytree(model, tmp_path_factory.mktemp("long") / "model")
    tiny.edit_json(folder / "config.json", max_position_embeddings=2**15)
    return folder


@pytest.fixture(scope="module")
def alone(long_model, adapters):
    with Engine(long_model, adapters=adapters, **ENGINE) as engine:
        yield engine


@pytest.fixture(scope="module")
def expected(alone, adapters):
    return {name: alone.generate("Hello", adapter=name, max_tokens=4, logprobs=True).logprobs for name in adapters}


def refusal(*flags):
    """All that the command prints, which must fail."""
    ended = subprocess.run(command("--port", 0, *flags), capture_output=True, text=True, timeout=200)
    assert ended.returncode == 1
    lines = (ended.stdout + ended.stderr).splitlines()
    return [line for line in lines if "have taken more than" not in line]  # Serve's warning on a busy machine


def test_the_documented_commands_run_on_a_local_ray(tmp_path):
    if try_to_load_from_cache(DEFAULT_MODEL, "model.safetensors") is None:
        pytest.skip("nothing can be downloaded here: `make test` fetches the model")
    run_page(PAGE, tmp_path, on_ray=True)
    wait_until(lambda: not processes("engines"))


def test_replicas_that_cannot_start_give_one_error(tmp_path):
    lines = refusal("--replicas", 2, "--model", tmp_path / "nowhere")
    assert [line for line in lines if "nowhere" in line or "Traceback" in line or "ServeController" in line] == [
        f"Error: The folder {tmp_path / 'nowhere'} does not exist."
    ]


def test_an_address_with_no_cluster_is_refused_at_once():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        expected = f"Error: Cannot join the Ray cluster at {address}: Connection refused."
        assert refusal("--ray-address", address) == [expected]
    assert "HOST:PORT" in refusal("--ray-address", f"ray://{address}")[0]


class TestAChangeThatGoesBadly:
    """On stand-ins for replicas, which can be slow or fail on cue."""

    @staticmethod
    def gateway(may_lead, answers):
        from lorakit.replicas.service import ReplicaService

        async def ask_one(method, name, source, replace, routing_key, seconds):
            await asyncio.wait_for(may_lead.wait(), seconds)
            return Change(1, name, b"digest", source)

        async def ask_all(*arguments):
            return answers

        replicas = SimpleNamespace(change_log=ChangeLog(), ask_one=ask_one, ask_all=ask_all)
        return ReplicaService(replicas, SimpleNamespace(model="base")), replicas.change_log

    def test_the_admin_hears_of_a_replica_that_cannot_read_the_files(self):
        (may_lead := asyncio.Event()).set()
        service, _ = self.gateway(may_lead, [None, AdapterError("No such folder.")])
        with pytest.raises(AdapterError, match=r"1 of the 2 replicas cannot read it.* No such folder"):
            asyncio.run(service.load("mine", "runs/mine", False))

    def test_one_that_outlasts_the_admins_wait_is_still_recorded(self, monkeypatch):
        from lorakit.replicas.calls import time_limit

        async def scenario():
            service, record = self.gateway(may_lead := asyncio.Event(), [None, None])
            with pytest.raises(HTTPException, match="503"):
                await service.load("mine", "team/large", False)
            may_lead.set()
            await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})
            assert list(record.latest) == ["mine"]

        monkeypatch.setattr("lorakit.replicas.service.time_limit", lambda: time_limit(0.01))
        asyncio.run(scenario())


class TestOnALocalRay:
    @pytest.fixture(scope="class")
    @staticmethod
    def served(long_model, adapters, tmp_path_factory):
        flags = ["--replicas", 2, "--model", long_model, "--adapter-dir", adapters["plain"].parent]
        flags += ["--adapter", f"first={adapters['wide']}", "--api-key", "one", "--api-key", "two"]
        flags += ["--admin-key", "admin", "--max-concurrent-requests", LIMIT, "--drain-seconds", 1]
        with serving(tmp_path_factory.mktemp("log") / "log", *flags) as client:
            yield client

    def test_every_route_answers_as_on_one_engine(self, served, alone, expected):
        assert {name: served.scores(name) for name in expected} == expected
        with served.stream("wide", max_tokens=200, ignore_eos=True, n=2) as events:
            choices = [event["choices"][0] for event in events]
        text = alone.generate("Hello", adapter="wide", max_tokens=200, ignore_eos=True).text
        assert ["".join(each["text"] for each in choices if each["index"] == index) for index in (0, 1)] == [text] * 2
        messages = [{"role": "user", "content": "Hi"}]
        asked = {"model": "plain", "messages": messages, "max_tokens": 5, "temperature": 0}
        chat = served.http.post("/v1/chat/completions", json=asked).json()
        assert chat["choices"][0]["message"]["content"] == alone.chat(messages, adapter="plain", max_tokens=5).text
        assert "plain" in served.http.get(f"/trace/{chat['id'].partition('-')[2]}").json()["explanation"]
        assert served.http.get("/trace/unknown").status_code == 404
        events = served.http.get("/trace?limit=3").json()["events"]
        assert [event["replica"] in served.metric("steps_total") for event in events] == [True] * 3
        tokens = served.http.post("/tokenize", json={"inputs": "Hello"}).json()
        assert [token["id"] for token in tokens] == alone.tokenizer("Hello")["input_ids"]
        assert [each["id"] for each in served.http.get("/v1/models").json()["data"]][1:] == ["first", *sorted(expected)]
        assert served.http.get("/health").status_code == 200

    def test_the_newer_apis_answer_as_on_one_engine(self, served, alone):
        expected = alone.chat("Hi", adapter="plain", max_tokens=5)
        asked = {"model": "plain", "temperature": 0}
        response = served.http.post("/v1/responses", json=asked | {"input": "Hi", "max_output_tokens": 5}).json()
        assert response["output"][0]["content"][0]["text"] == expected.text
        asked |= {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 5}
        counted = served.http.post("/v1/messages/count_tokens", json=asked).json()
        lines = served.http.post("/v1/messages", json=asked | {"stream": True}).text.splitlines()
        start, *later = (json.loads(line[6:]) for line in lines if line.startswith("data: "))
        assert start["message"]["usage"]["input_tokens"] == counted["input_tokens"] == expected.prompt_tokens
        assert "".join(event.get("delta", {}).get("text", "") for event in later) == expected.text

    def test_embeddings_are_those_of_one_engine(self, served, alone):
        texts = ["Hello", tiny.TEXT]
        reply = served.http.post("/v1/embeddings", json={"input": texts, "pooling": "mean"}).json()
        assert [each["embedding"] for each in reply["data"]] == alone.embed(texts, pooling="mean").tolist()
        refusal = served.http.post("/classify", json={"model": "plain", "input": texts})
        assert (refusal.status_code, refusal.json()["error"]["code"]) == (400, "wrong_task")

    def test_every_port_is_on_loopback(self, served):
        listening = [each for each in psutil.net_connections("tcp") if each.status == psutil.CONN_LISTEN]
        assert {each.pid for each in listening} >= {each.pid for each in processes("engines")} != set()
        assert [each for each in listening if not is_loopback(each.laddr.ip.removeprefix("::ffff:"))] == []

    def test_a_replica_refuses_a_caller_without_the_token(self, served):
        import grpc
        from ray.serve.generated.serve_pb2 import ASGIRequest
        from ray.serve.generated.serve_pb2_grpc import ASGIServiceStub

        codes = []
        for connection in processes("engines")[0].net_connections("tcp"):
            if connection.status == psutil.CONN_LISTEN:
                address = f"127.0.0.1:{connection.laddr.port}"
                with grpc.insecure_channel(address) as channel, pytest.raises(grpc.RpcError) as refused:
                    ASGIServiceStub(channel).HandleRequest(ASGIRequest(), timeout=60)
                codes.append(refused.value.code())
        # Its other port is Ray's own, which has no such method.
        assert set(codes) - {grpc.StatusCode.UNIMPLEMENTED} == {grpc.StatusCode.UNAUTHENTICATED}

    def test_errors_keep_their_status_and_words(self, served):
        unknown, too_long = served.complete("plian", stream=True), served.complete("plain", max_tokens=10**6)
        assert (unknown.status_code, too_long.status_code) == (404, 400)
        assert unknown.json()["error"]["message"] == "There is no adapter named 'plian'. Did you mean 'plain'?"

    def test_keys_guard_and_divide_the_cache(self, served, adapters):
        assert Client(served.url, "wrong").complete("plain").status_code == 401
        assert Client(served.url, "one").load("x", adapters["plain"]).status_code == 403
        replies = [Client(served.url, key).complete("plain", prompt=tiny.TEXT * 2) for key in ("one", "one", "two")]
        hits = [reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] > 0 for reply in replies]
        assert hits == [False, True, False]

    def test_an_adapter_and_a_prefix_each_keep_to_a_replica(self, served):
        before = served.metric("answers_total", adapter="narrow")
        for number in range(12):
            served.scores("narrow", prompt=f"Question {number}")
        assert list((served.metric("answers_total", adapter="narrow") - before).values()) == [12]
        documents = [tiny.tokens(100, seed) for seed in range(8)]
        replies = [served.complete("", prompt=[*each, turn + 2]) for turn in range(3) for each in documents]
        hits = [reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] > 0 for reply in replies]
        assert hits == [False] * 8 + [True] * 16

    def test_load_spills_meets_the_limit_and_is_cancelled(self, served):
        before = served.metric("answers_total", finish_reason="cancelled").total()
        half = {"n": LIMIT // 2, **ENDLESS}
        with served.stream("plain", **half) as one, served.stream("plain", **half) as other:
            next(one), next(other)
            assert list(served.metric("requests_running").values()) == [LIMIT // 2] * 2
            assert served.complete("plain").status_code == 429
            assert served.http.get("/health").status_code == 200
        wait_until(served.is_idle)
        with pytest.raises(httpx2.ReadTimeout):
            served.http.post("/v1/completions", json=body("plain", **ENDLESS), timeout=1)
        wait_until(served.is_idle)
        assert served.metric("answers_total", finish_reason="cancelled").total() - before == LIMIT + 1
        assert not +served.metric("kv_blocks_in_use") + served.metric("adapters_pinned")

    def test_changes_reach_every_replica(self, served, adapters, expected):
        assert served.load("mine", adapters["plain"]).status_code == 200
        assert served.load("mine", adapters["wide"]).status_code == 400
        for name in ("narrow", "wide"):
            assert served.load("mine", "/nowhere", load_inplace=True).status_code == 400
            assert served.load("mine", adapters[name], load_inplace=True).status_code == 200
            answers = served.on_each_replica("mine")
            assert answers == [expected[name]] * len(answers)
        assert served.unload("mine").status_code == 200
        events = served.http.get("/trace?limit=50").json()["events"]
        assert len({each["replica"] for each in events if each.get("action") == "unload"}) == 2
        assert (served.complete("mine").status_code, served.unload("mine").status_code) == (404, 404)

    def test_health_stays_up_while_a_replica_is_frozen(self, served):
        """As one on a node that has dropped off the network is, until Ray notices."""
        served.on_each_replica("plain")
        (frozen := processes("engines")[0]).suspend()
        try:
            for _ in range(8):
                assert served.http.get("/health").status_code == 200
        finally:
            frozen.resume()

    def test_a_replica_is_killed_under_load(self, served, adapters, alone, expected):
        assert served.load("swapped", adapters["plain"]).status_code == 200
        assert served.unload("first").status_code == 200
        settings = {"max_tokens": 2500, "ignore_eos": True}
        long_text = alone.generate("Hello", adapter="plain", **settings).text
        originals = set(served.metric("steps_total"))

        def read_stream(_):
            with served.stream("swapped", n=4, **settings) as events:
                begun.append(next(events))
                return list(events)[-1]

        with ThreadPoolExecutor(10) as pool:
            begun, streams = [], []
            for number in range(2):  # the second spills to the other replica
                streams.append(pool.submit(read_stream, number))
                wait_until(lambda: len(begun) == len(streams))
            plain = [pool.submit(served.complete, "swapped", **settings) for _ in range(8)]
            wait_until(lambda: served.metric("requests_running").total() == 16)
            assert min(served.metric("requests_running").values()) > 4
            processes("engines")[0].kill()
            wait_until(lambda: served.metric("retries_total").total() > 0)
            assert served.http.get("/health").status_code == 200
            endings = [each.result() for each in streams]
            assert [each.result().json()["choices"][0]["text"] for each in plain] == [long_text] * 8
        (broken,) = (each["error"]["message"] for each in endings if "error" in each)
        assert "replica stopped" in broken
        assert [each["choices"][0]["finish_reason"] for each in endings if "choices" in each] == ["length"]

        wait_until(lambda: len(set(served.metric("steps_total")) | originals) == 3)
        answers = served.on_each_replica("swapped")
        assert answers == [expected["plain"]] * len(answers)
        assert {served.complete("first", prompt=str(each)).status_code for each in range(8)} == {404}
        assert not any("first" in served.http.get("/v1/models").text.split('"') for _ in range(20))

    def test_a_stream_that_has_no_text_yet_is_retried(self, served, alone):
        """Scoring the prompt holds back the first chunk until the answer is whole."""
        settings = {"max_tokens": 2500, "ignore_eos": True}
        retries = served.metric("retries_total").total()
        with served.stream("wide", echo=True, stream_options={"include_usage": True}, **settings) as events:
            for each in processes("engines"):
                each.kill()
            *_, last = events
        assert last["usage"]["completion_tokens"] == 2500
        assert served.metric("retries_total").total() > retries

    def test_sigterm_ends_streams_and_leaves_nothing(self, served):
        with served.stream("plain", **ENDLESS) as events:
            next(events)
            served.process.send_signal(signal.SIGTERM)
            assert list(events)[-1]["error"]["message"] == "The server is shutting down."
        assert served.process.wait(60) == 0
        wait_until(lambda: not processes("engines"))
        assert "Traceback" not in served.log.read_text()


class TestOnACluster:
    @pytest.fixture(scope="class")
    @staticmethod
    def address():
        import ray
        from ray import serve

        assert os.environ["RAY_USAGE_STATS_ENABLED"] == os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"
        context = ray.init(address="local", include_dashboard=False, resources={"TPU": 0})
        serve.start(http_options={"host": "127.0.0.1", "port": 8000})
        yield context.address_info["gcs_address"]
        ray.shutdown()

    def test_the_documented_command_joins_it_and_takes_its_replicas_away(
        self, address, long_model, adapters, expected, tmp_path
    ):
        from ray import serve

        (typed,) = (commands_of(block)[0] for block in blocks_of(PAGE) if "--ray-address" in block.code)
        # Later flags win. The paths are relative to a folder that is not the replicas'.
        flags = [*typed.split()[2:], "--replicas", 1, "--threads", 1, "--model", long_model]
        flags += ["--adapter-dir", ".", "--adapter", "mine=wide"]
        with chdir(adapters["wide"].parent), serving(tmp_path / "log", *flags) as served:
            assert (served.scores("mine"), served.scores("plain")) == (expected["wide"], expected["plain"])
            assert len(serve.status().applications) == 1
        assert served.process.returncode == 0
        assert not serve.status().applications

    def test_a_replica_that_cannot_start_says_why(self, address, tmp_path):
        lines = refusal("--ray-address", address, "--model", tmp_path / "nowhere")
        assert lines == [f"Error: The folder {tmp_path / 'nowhere'} does not exist."]

    def test_the_documented_config_deploys_and_outlives_its_gateway(self, address, long_model, adapters, expected):
        import yaml
        from ray import serve
        from ray.serve.context import _get_global_client
        from ray.serve.schema import ServeDeploySchema

        (config,) = (yaml.safe_load(block.code) for block in blocks_of(PAGE) if block.language == "yaml")
        (application,) = config["applications"]
        application["args"] |= ENGINE | {"model": str(long_model), "adapter_dir": str(adapters["plain"].parent)}
        application["runtime_env"] = {"env_vars": {"LORAKIT_API_KEY": "one", "LORAKIT_ADMIN_KEY": "admin"}}
        application["route_prefix"] = "/llm"
        # What `serve deploy` has the dashboard do.
        _get_global_client().deploy_apps(ServeDeploySchema.model_validate(config))
        wait_until(lambda: serve.status().applications["lorakit"].status in ("RUNNING", "DEPLOY_FAILED"))
        assert serve.status().applications["lorakit"].message == ""

        served = Client("http://127.0.0.1:8000/llm")
        assert Client(served.url, "wrong").http.get("/health").status_code == 200
        assert Client(served.url, "wrong").complete("plain").status_code == 401
        assert served.load("mine", adapters["wide"]).status_code == 200
        with served.stream("mine", **ENDLESS) as events:
            assert next(events)["model"] == "mine"
        wait_until(served.is_idle)
        assert served.metric("answers_total", finish_reason="cancelled").total() == 1

        (gateway,) = processes("gateway")
        gateway.kill()
        wait_until(lambda: set(processes("gateway")) - {gateway} and served.http.get("/health").status_code == 200)
        assert served.load("mine", adapters["plain"]).status_code == 400
        assert served.load("mine", adapters["narrow"], load_inplace=True).status_code == 200
        answers = served.on_each_replica("mine")
        assert answers == [expected["narrow"]] * len(answers)
