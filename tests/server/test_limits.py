"""What one client may cost the others."""

import json
import socket
from contextlib import closing, suppress

import lorax
import openai
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from starlette.exceptions import HTTPException

from lorakit.engine.intake.intake import Intake
from lorakit.server import limits
from lorakit.server.http import json_limits, listening

HEAD = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"


def connect(served, request):
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.settimeout(30)
    client.connect(("127.0.0.1", served.server.port))
    client.sendall(request)
    return client


def status_of(served, request):
    with connect(served, request) as client:
        return int(client.recv(4096).split()[1])


def test_a_body_is_refused_by_its_stated_size_or_as_it_grows(shared, monkeypatch):
    assert status_of(shared, HEAD + b"Content-Length: %d\r\n\r\n" % (limits.MOST_BODY_BYTES + 1)) == 413
    monkeypatch.setattr(limits, "MOST_BODY_BYTES", 100)
    assert (
        status_of(shared, HEAD + b"Transfer-Encoding: chunked\r\n\r\n" + (b"40\r\n" + b" " * 64 + b"\r\n") * 2) == 413
    )


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        ("[" * 100_000, 400, "64 levels"),
        ('{"prompt": "a", "metadata": ' + '{"a":' * 64 + "1" + "}" * 65, 400, "64 levels"),
        (("[" * 100).encode("utf-16"), 400, "UTF-8"),
        (json.dumps({"prompt": [5] * 500_002}), 413, "500,000 JSON values"),
        (json.dumps({"prompt": "a" * 5_000_000}), 400, "cannot fit"),
        (json.dumps(dict.fromkeys(range(300), 1)), 400, "may have 256"),
        ('{"prompt": "a", "seed": ' + "9" * 5000 + "}", 400, "400 digits"),
    ],
    ids=["arrays", "objects", "utf-16", "values", "text", "fields", "digits"],
)
def test_a_costly_body_is_refused_with_the_limit(shared, body, status, message):
    response = shared.post("/v1/completions", body)
    assert (response.status_code, message in response.text) == (status, True), response.text


def test_text_to_tokenize_is_bounded(shared):
    for path in ("/tokenize", "/generate"):
        response = shared.post(path, {"inputs": "a" * (2**20 + 1), "parameters": {"truncate": 5}})
        assert (response.status_code, "at most 1048576" in response.text) == (422, True)
        response = shared.post(path, {"inputs": "😀" * 200_000, "parameters": {"truncate": 5}})
        assert (response.status_code, "the limit is 500000" in response.text) == (422, True)


def test_too_many_messages_are_refused_before_any_is_looked_at(shared):
    error = shared.post("/v1/chat/completions", {"messages": ["no message"] * 160_000}).json()["error"]
    assert (error["code"], error["param"]) == ("context_length_exceeded", "messages")
    assert "the limit is 65536" in error["message"]


@given(st.text('[]{}"\\,a'), st.integers(60, 68))
def test_nesting_is_counted_outside_strings_only(text, depth):
    value = text
    for level in range(depth):
        value = [text, value] if level % 2 else {text: value}
    if depth > limits.MOST_NESTING:
        with pytest.raises(HTTPException, match="nested"):
            json_limits.check_structure(json.dumps(value).encode())
    else:
        json_limits.check_structure(json.dumps(value).encode())


@pytest.mark.filterwarnings("ignore::pydantic.PydanticDeprecatedSince20")
def test_a_full_queue_gives_429_before_any_work_and_admins_still_get_in(serve, brake, eventually, monkeypatch):
    served = serve(max_concurrent_requests=3)
    with closing(served.begin("/v1/completions", {"prompt": "a", "n": 2})) as waiting:
        eventually(lambda: served.engine.stats()["requests_running"])
        with monkeypatch.context() as patch:
            patch.setattr(Intake, "prepare", None)
            with pytest.raises(openai.RateLimitError) as caught:
                served.openai.completions.create(model="plain", prompt=["a", "b"], stream=True)
            with pytest.raises(lorax.errors.OverloadedError):
                lorax.Client(served.url).generate("a", best_of=2, do_sample=True)
        assert caught.value.response.headers["retry-after"] == "1"
        assert served.post("/v1/unload_lora_adapter", {"lora_name": "wide"}).status_code == 200
        assert served.http.get("/health").status_code == 200
        brake.set()
        assert waiting.getresponse().status == 200
    assert len(served.complete(n=5).json()["choices"]) == 5


def test_bodies_in_memory_are_bounded_and_a_stalled_sender_is_dropped(serve, eventually, monkeypatch):
    monkeypatch.setattr(limits, "MOST_BYTES_HELD", 1000)
    served, unfinished = serve(), HEAD + b"Content-Length: 2000\r\n\r\n" + b" " * 999
    with connect(served, unfinished):
        eventually(lambda: served.complete().status_code == 429)
    eventually(lambda: served.complete().status_code == 200)
    monkeypatch.setattr(limits, "STALL_SECONDS", 0.05)
    assert status_of(served, unfinished) == 408


def test_closing_drops_a_stalled_sender_without_a_traceback(serve, eventually, monkeypatch, caplog):
    monkeypatch.setattr(limits, "MOST_BYTES_HELD", 1000)
    monkeypatch.setattr("lorakit.server.running._GRACE_SECONDS", 0.2)
    served = serve(drain_seconds=0)
    with connect(served, HEAD + b"Content-Length: 2000\r\n\r\n" + b" " * 999) as client:
        eventually(lambda: served.complete().status_code == 429)
        served.server.close()
        with suppress(ConnectionResetError):
            assert client.recv(4096) == b""
    assert not [record for record in caplog.records if record.exc_info]


@pytest.fixture
def stalled(serve, monkeypatch):
    """Starts a stream that is larger than the system's buffers, and reads none of it."""

    def bind_with_small_buffers(host, port):
        listener = listening.bind(host, port)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        return listener

    def start():
        monkeypatch.setattr("lorakit.server.running.bind", bind_with_small_buffers)
        body = json.dumps({"prompt": "a", "max_tokens": 400, "ignore_eos": True, "logprobs": 20, "stream": True})
        head = HEAD + b"Connection: close\r\nContent-Length: %d\r\n\r\n" % len(body)
        served = serve()
        return served, connect(served, head + body.encode())

    return start


def test_a_slow_reader_holds_up_nobody_and_loses_nothing(stalled, eventually):
    served, client = stalled()
    with client, client.makefile("rb") as reply:
        eventually(lambda: served.engine.stats()["generated_tokens"] == 400)
        assert served.complete().status_code == 200
        tiny.assert_nothing_held(served.engine)
        assert "lorakit_http_in_flight 1.0" in served.http.get("/metrics").text
        events = [json.loads(line[6:]) for line in reply if line.startswith(b"data: {")]
        assert sum(len(event["choices"][0]["logprobs"]["tokens"]) for event in events) == 400


def test_a_reader_that_has_stopped_is_dropped(stalled, eventually, monkeypatch):
    monkeypatch.setattr(limits, "STALL_SECONDS", 0.2)
    served, client = stalled()
    with client:
        eventually(lambda: 'status="499"} 1.0' in served.http.get("/metrics").text)
        assert "lorakit_http_in_flight 0.0" in served.http.get("/metrics").text
