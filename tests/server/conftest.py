import http.client
import json
import threading
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cached_property

import anthropic
import httpx2
import openai
import pytest
import tiny
from scripting import script_answers

from lorakit import Engine


@dataclass
class Served:
    """A server on loopback, with its engine and clients for it."""

    engine: Engine
    server: object
    http: httpx2.Client
    openai: openai.OpenAI

    @cached_property
    def anthropic(self):
        return anthropic.Anthropic(base_url=self.url, api_key="unused", max_retries=0, http_client=self.http)

    @property
    def url(self):
        return f"http://127.0.0.1:{self.server.port}"

    def post(self, path, body, key=None, **headers):
        """A string or bytes go as they are."""
        headers = {"Content-Type": "application/json", **headers} | ({"Authorization": f"Bearer {key}"} if key else {})
        return self.http.post(path, content=json.dumps(body) if isinstance(body, dict) else body, headers=headers)

    def complete(self, key=None, **body):
        return self.post("/v1/completions", {"prompt": "Hello", "max_tokens": 4, "temperature": 0} | body, key)

    def load(self, name, path, key=None, **more):
        return self.post("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(path), **more}, key)

    def begin(self, path, body):
        """Sends a request, and gives the connection without reading from it."""
        connection = http.client.HTTPConnection("127.0.0.1", self.server.port, timeout=30)
        connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
        return connection


def _serve(stack, engine, **options):
    server = stack.enter_context(engine.serve(port=0, **options))
    url = f"http://127.0.0.1:{server.port}"
    client = stack.enter_context(httpx2.Client(base_url=url, trust_env=False, timeout=60, verify=False))
    return Served(
        engine, server, client, openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0, http_client=client)
    )


@pytest.fixture(scope="session")
def shared(model, adapters):
    """For tests that change nothing. It speculates, so that a delta may hold several tokens."""
    with ExitStack() as stack:
        engine = Engine(model, device="cpu", adapter_dir=adapters["plain"].parent, speculative_tokens=3)
        yield _serve(stack, stack.enter_context(engine))


@pytest.fixture(scope="session")
def agent(agent_model):
    with ExitStack() as stack:
        yield _serve(stack, stack.enter_context(Engine(agent_model, device="cpu", speculative_tokens=3)))


@pytest.fixture
def script(agent, monkeypatch):
    """Makes the agent's model give a text and then end."""
    tokenizer = agent.engine.tokenizer

    def script(text):
        tokens = tokenizer.encode(text)
        script_answers(monkeypatch, [*tokens, tiny.END])

    return script


@pytest.fixture
def prompts(agent, monkeypatch):
    """The prompts that the agent's server has run, as text."""
    seen = []
    core = agent.engine._core
    prepare = type(core).prepare

    def watched(self, *arguments, **keywords):
        call = prepare(self, *arguments, **keywords)
        seen.append(agent.engine.tokenizer.decode(call.sequences[0].tokens))
        return call

    monkeypatch.setattr(type(core), "prepare", watched)
    return seen


@pytest.fixture
def serve(make_engine):
    with ExitStack() as stack:
        yield lambda engine=None, **options: _serve(stack, engine or make_engine(), **options)


@pytest.fixture
def brake(before_forward):
    """Steps wait until it is set."""
    released = threading.Event()
    before_forward(lambda batch: released.wait(30))
    yield released
    released.set()
