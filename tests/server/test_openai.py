"""The routes, through the real `openai` client."""

import http.client
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import tiny

from lorakit import LorakitError

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def server(engine):
    return engine.serve(port=0)


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


def send(server, path, body=None):
    connection = http.client.HTTPConnection("127.0.0.1", server.port)
    connection.request("GET" if body is None else "POST", path, body, {"Content-Type": "application/json"})
    return connection


def fetch(server, path, body=None):
    connection = send(server, path, body)
    response = connection.getresponse()
    try:
        return response.status, json.load(response)
    finally:
        connection.close()


def test_health_and_models(server, client, engine):
    assert fetch(server, "/health")[0] == 200
    assert [model.id for model in client.models.list()] == [engine.model, "narrow", "plain", "wide"]
    assert client.models.retrieve("wide").parent == engine.model


def test_concurrent_completions_get_their_own_adapters(client, engine):
    names = [None, "plain", "wide", "narrow"]

    def ask(name):
        return client.completions.create(model=name or engine.model, prompt=tiny.TEXT, temperature=0)

    with ThreadPoolExecutor(4) as pool:
        texts = [reply.choices[0].text for reply in pool.map(ask, names)]
    assert texts == [engine.generate(tiny.TEXT, adapter=name, max_tokens=16).text for name in names]
    assert len(set(texts)) == 4


def test_token_prompts_salts_and_usage(client):
    def usage(**extra):
        body = {"ignore_eos": True, **extra}
        return client.completions.create(model="plain", prompt=tiny.tokens(40), max_tokens=3, extra_body=body).usage

    first, second, salted = usage(), usage(), usage(cache_salt="mine")
    assert (first.prompt_tokens, first.completion_tokens, first.total_tokens) == (40, 3, 43)
    assert [each.prompt_tokens_details.cached_tokens for each in (first, second, salted)] == [0, 32, 0]


def test_openais_defaults_hold_and_fit_the_context(client, engine):
    def ask(prompt):
        return client.completions.create(model="plain", prompt=prompt, seed=4, extra_body={"ignore_eos": True})

    expected = engine.generate("Hello", adapter="plain", seed=4, temperature=1.0, max_tokens=16, ignore_eos=True)
    assert ask("Hello").choices[0].text == expected.text
    assert ask(tiny.tokens(1020)).usage.completion_tokens == 4


def test_chat_plain_and_streamed(client, engine):
    settings = {"model": "wide", "messages": HELLO, "seed": 1, "max_completion_tokens": 40, "n": 1, "user": "a"}
    expected = engine.chat(HELLO, adapter="wide", seed=1, temperature=1.0, max_tokens=40)
    choice = client.chat.completions.create(**settings).choices[0]
    assert (choice.message.role, choice.message.content) == ("assistant", expected.text)
    *chunks, last = client.chat.completions.create(**settings, stream=True, stream_options={"include_usage": True})
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected.text
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + [expected.finish_reason]
    assert (last.choices, last.usage.completion_tokens) == ([], len(expected.token_ids))


def test_a_replys_id_is_the_one_that_a_trace_knows(client, engine):
    with engine.trace() as trace:
        plain = client.chat.completions.create(model="wide", messages=HELLO, max_tokens=2)
        *_, chunk = client.completions.create(model="plain", prompt="Hello", stream=True)
    finished = [event.request_id for event in trace.events if event.kind == "finish"]
    assert [plain.id, chunk.id] == [f"chatcmpl-{finished[0]}", f"cmpl-{finished[1]}"]


def test_a_list_of_prompts_plain_and_streamed(client):
    settings = {"model": "plain", "prompt": ["One", "Two"], "temperature": 0}
    texts = ["", ""]
    for chunk in client.completions.create(**settings, stream=True):
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [choice.text for choice in client.completions.create(**settings).choices]


@pytest.mark.parametrize("stream", [False, True])
def test_a_misspelt_model_is_404_with_the_nearest_name(client, stream):
    with pytest.raises(openai.NotFoundError, match="Did you mean") as caught:
        client.chat.completions.create(model="plian", messages=HELLO, stream=stream)
    assert caught.value.code == "model_not_found"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("{", "JSON object"),
        ("[]", "JSON object"),
        ("{}", "prompt"),
        ('{"prompt": ""}', "empty"),
        ('{"prompt": [5, 900]}', "vocabulary"),
        ('{"prompt": [5, "a"]}', "prompt"),
        ('{"prompt": "\\ud800"}', "(?i)unicode"),
        ('{"prompt": "a", "\\ud800": 1}', "(?i)unicode|JSON object"),
        ('{"prompt": "a", "temperature": NaN}', "temperature"),
        ('{"prompt": "a", "max_tokens": "5"}', "max_tokens"),
        ('{"prompt": "a", "max_tokens": 2000, "stream": true}', "context holds 1024"),
        ('{"prompt": "a", "logit_bias": {"x": 1}}', "logit_bias"),
        ('{"prompt": "a", "best_of": 2}', "'best_of' is not supported"),
        ('{"prompt": "a", "guided_regex": "a+"}', "'guided_regex' is not supported"),
    ],
)
def test_a_bad_body_is_400_and_says_why(server, body, message):
    status, reply = fetch(server, "/v1/completions", body)
    assert (status, reply["error"]["type"]) == (400, "invalid_request_error")
    assert re.search(message, reply["error"]["message"])


def test_a_broken_adapter_shows_no_path_of_the_servers(make_engine, scratch_adapter):
    (scratch_adapter / "adapter_model.safetensors").write_bytes(b"")
    server = make_engine(adapter_dir=scratch_adapter.parent).serve(port=0)
    status, reply = fetch(server, "/v1/completions", '{"prompt": "a", "model": "scratch"}')
    assert status == 400
    assert reply["error"]["message"].startswith("adapter_model.safetensors is empty")


def test_a_failure_while_running_is_an_error_and_not_an_answer(client, before_forward):
    before_forward(lambda batch: 1 / 0)
    with pytest.raises(openai.InternalServerError):
        client.completions.create(model="plain", prompt=["One", "Two"])
    with pytest.raises(openai.APIError, match="failed"):
        list(client.chat.completions.create(model="plain", messages=HELLO, stream=True))


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("prompt_tokens", [1, 900], ids=["decoding", "prefilling"])
def test_a_client_that_hangs_up_is_cancelled_in_that_step(
    make_engine, before_forward, eventually, stream, prompt_tokens
):
    engine, gone = make_engine(max_batch_tokens=16), threading.Event()
    server = engine.serve(port=0)

    def hang_up_in_the_third_step(batch):
        if engine.stats()["steps"] == 2:
            eventually(gone.is_set)
            eventually(lambda: engine._parts.driver._changes)

    before_forward(hang_up_in_the_third_step)
    body = {"model": "plain", "prompt": tiny.tokens(prompt_tokens), "max_tokens": 99, "ignore_eos": True}
    connection = send(server, "/v1/completions", json.dumps(body | {"stream": stream}))
    eventually(lambda: engine.stats()["steps"] == 2)
    connection.close()
    gone.set()
    eventually(lambda: engine.stats()["requests_finished"] == 1)
    assert engine.stats()["steps"] == 3
    assert engine.stats()["generated_tokens"] == (3 if prompt_tokens == 1 else 0)
    tiny.assert_nothing_held(engine)


def test_a_port_in_use_is_refused_and_closing_frees_it(engine, server, make_engine):
    other = make_engine()
    with pytest.raises(LorakitError, match="Choose another port"):
        other.serve(port=server.port)
    engine.close()
    assert fetch(other.serve(port=server.port), "/health")[0] == 200
