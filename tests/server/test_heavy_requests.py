"""One costly request must not stall the others. benchmarks/heavy_requests.py gives the times and the memory."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st
from starlette.exceptions import HTTPException

from lorakit.engine.intake.intake import Intake
from lorakit.server import limits
from lorakit.server.http import json_chunks, json_limits, parsing
from lorakit.server.http.json_chunks import LazyList

PADDING = "x" * 70_000  # makes a body large
SCHEMA = {"type": "boolean"}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
JSON_VALUES = st.recursive(
    st.none() | st.integers() | st.text('[]{}"\\,a😀'),
    lambda inner: st.lists(inner) | st.dictionaries(st.text('[]"\\,'), inner),
    max_leaves=20,
)


def gauge(served, name):
    lines = served.http.get("/metrics").text.splitlines()
    return next(float(line.split()[1]) for line in lines if line.startswith(f"lorakit_{name} "))


@pytest.fixture
def slow_preparation(monkeypatch):
    """A job for 64 answers waits inside its preparation until this is set. `cancellations` has each one's event."""
    released, prepare = threading.Event(), Intake.prepare
    released.cancellations = []

    def wait_first(self, prompt, settings, chat, copies, cancelled):
        if copies == 64:
            released.cancellations.append(cancelled)
            released.wait(30)
        return prepare(self, prompt, settings, chat, copies, cancelled)

    monkeypatch.setattr(Intake, "prepare", wait_first)
    yield released
    released.set()


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {"prompt": "a", "n": 64, "json_schema": SCHEMA}),
        ("/v1/completions", {"prompt": "a", "n": 64, "user": PADDING, "stream": True}),
        ("/generate", {"inputs": "a", "parameters": {"best_of": 64, "do_sample": True}}),
    ],
    ids=["schema", "large", "tgi"],
)
def test_a_client_that_leaves_stops_its_preparation_and_keeps_its_seats_until_then(
    serve, slow_preparation, eventually, path, body
):
    served = serve(max_concurrent_requests=64)
    with closing(served.begin(path, body)):
        eventually(lambda: slow_preparation.cancellations)
    (cancelled,) = slow_preparation.cancellations
    assert cancelled.wait(30)
    assert (gauge(served, "http_in_flight"), gauge(served, "requests_preparing")) == (64, 64)
    assert served.complete().status_code == 429
    slow_preparation.set()
    eventually(lambda: gauge(served, "http_in_flight") == 0)
    assert (gauge(served, "requests_preparing"), served.engine.stats()["requests_finished"]) == (0, 0)
    tiny.assert_nothing_held(served.engine)


@pytest.mark.parametrize(
    "slow",
    [{"user": PADDING}, {"json_schema": SCHEMA}, {"messages": [{"role": "user", "content": [IMAGE]}]}],
    ids=["large", "schema", "image"],
)
def test_slow_jobs_keep_no_plain_one_waiting_and_those_that_leave_their_queue_never_start(
    serve, slow_preparation, eventually, monkeypatch, slow
):
    monkeypatch.setattr("lorakit.server.service.preparation._THREADS", 2)
    served = serve()
    body = {"messages": [{"role": "user", "content": "a"}], "n": 64} | slow
    clients = [served.begin("/v1/chat/completions", body) for _ in range(5)]
    eventually(lambda: gauge(served, "requests_preparing") == 5 * 64 and len(slow_preparation.cancellations) == 2)
    assert served.complete().status_code == served.http.get("/v1/models").status_code == 200
    for client in clients:
        client.close()
    eventually(lambda: gauge(served, "http_in_flight") == 2 * 64)
    slow_preparation.set()
    eventually(lambda: gauge(served, "http_in_flight") == 0)
    assert len(slow_preparation.cancellations) == 2


def test_a_server_that_gives_up_stops_its_preparations_with_a_503(serve, slow_preparation, eventually):
    served = serve(drain_seconds=0)
    with closing(served.begin("/v1/completions", {"prompt": "a", "n": 64})) as client, ThreadPoolExecutor() as pool:
        eventually(lambda: slow_preparation.cancellations)
        pool.submit(served.server.close)
        assert slow_preparation.cancellations[0].wait(30)
        slow_preparation.set()
        assert client.getresponse().status == 503


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1, "user": PADDING}),
        ("/tokenize", {"inputs": PADDING}),
        ("/v1/unload_lora_adapter", {"lora_name": "wide", "lora_int_id": PADDING}),
        ("/v1/responses", {"input": "a", "max_output_tokens": 1, "user": PADDING}),
        ("/v1/messages/count_tokens", {"messages": [{"role": "user", "content": PADDING}]}),
    ],
    ids=["openai", "tgi", "admin", "responses", "anthropic"],
)
def test_the_server_answers_while_a_large_body_is_parsed(serve, monkeypatch, path, body):
    served, began, released = serve(), threading.Event(), threading.Event()

    def parse_slowly(text):
        if len(text) > len(PADDING):
            began.set()
            assert released.wait(30)
        return json.loads(text)

    monkeypatch.setattr(parsing, "parse_json", parse_slowly)
    with closing(served.begin(path, body)) as client:
        assert began.wait(30)
        assert served.http.get("/health").status_code == served.complete().status_code == 200
        released.set()
        assert client.getresponse().status == 200


def test_a_body_of_many_values_counts_for_the_memory_that_they_take(serve, brake, eventually, monkeypatch):
    monkeypatch.setattr(limits, "MOST_BYTES_HELD", 2**20)
    served = serve()
    body = {"prompt": "a", "max_tokens": 1, "metadata": [{}] * 1500}  # 6 kB as text
    with closing(served.begin("/v1/completions", body)) as first:
        eventually(lambda: served.engine.stats()["requests_running"])
        assert served.post("/v1/completions", body).status_code == 429
        brake.set()
        assert first.getresponse().status == 200


@pytest.mark.parametrize("place", ["schema", "arguments"])
def test_json_inside_a_string_has_the_same_limit(shared, place):
    text = json.dumps({"a": [[]] * 150_000})
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": text}}
    body = {"messages": [{"role": "assistant", "tool_calls": [call, call]}]}
    if place == "schema":
        body = {"messages": [{"role": "user", "content": "a"}], "guided_json": f'{{"a": [{text}, {text}]}}'}
    assert shared.post("/v1/chat/completions", body).status_code == 413


@given(JSON_VALUES, st.integers(1, 9))
def test_a_body_is_judged_alike_wherever_its_slices_end(value, slice_bytes):
    def count(value):
        """Its containers, and its commas."""
        if not isinstance(value, list | dict):
            return 0
        items = list(value.values() if isinstance(value, dict) else value)
        return max(len(items), 1) + sum(map(count, items))

    body = json.dumps([value]).encode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_limits, "_SLICE_BYTES", slice_bytes)
        patch.setattr(limits, "MOST_VALUES", count([value]))
        json_limits.check_structure(body)
        patch.setattr(limits, "MOST_VALUES", count([value]) - 1)
        with pytest.raises(HTTPException, match="JSON values"):
            json_limits.check_structure(body)


@given(JSON_VALUES, st.integers(1, 3))
def test_lazy_lists_are_written_as_plain_ones(value, at_a_time):
    def lazy(value):
        if isinstance(value, dict):
            return {key: lazy(each) for key, each in value.items()}
        return LazyList(map(lazy, value), at_a_time) if isinstance(value, list) else value

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_chunks, "CHUNK_CHARACTERS", 5)
        *full, last = json_chunks.json_chunks(lazy(value), before="<", after=">")
    assert "".join([*full, last]) == f"<{json.dumps(value, separators=(',', ':'))}>"
    assert all(len(chunk) >= 5 for chunk in full)


def test_a_long_list_is_made_only_as_it_is_written():
    numbers = iter(range(10**9))
    next(json_chunks.json_chunks({"outer": LazyList([{"inner": LazyList(numbers)}])}))
    assert 0 < next(numbers) < json_chunks.CHUNK_CHARACTERS


def test_long_replies_come_in_chunks_and_whole(shared):
    prompt = tiny.tokens(200)
    response = shared.complete(prompt=prompt, echo=True, logprobs=20, n=3, max_tokens=2)
    alone = shared.engine.generate(prompt, max_tokens=2, prompt_logprobs=True, top_logprobs=20)
    assert response.headers["transfer-encoding"] == "chunked"
    for choice in response.json()["choices"]:
        assert choice["logprobs"]["token_logprobs"] == alone.prompt_logprobs + alone.logprobs
        assert {len(column) for column in choice["logprobs"].values()} == {202}
    assert len(response.json()["choices"]) == 3

    text = "😀a" * 1000
    response = shared.post("/tokenize", {"inputs": text})
    assert response.headers["transfer-encoding"] == "chunked"
    assert [token["id"] for token in response.json()] == shared.engine.tokenizer.encode(text)
    assert response.json()[-2]["text"] == "😀"
    assert shared.post("/tokenize", {"inputs": text, "parameters": {"truncate": 3}}).json() == response.json()[-3:]


def test_the_log_probabilities_of_a_reply_are_bounded(shared, monkeypatch):
    monkeypatch.setattr(limits, "MOST_LOGPROBS", 600)
    scored = {"logprobs": 9, "n": 2, "ignore_eos": True}
    assert shared.complete(prompt=tiny.tokens(30), echo=True, max_tokens=30, **scored).status_code == 200
    steps = shared.engine.stats()["steps"]
    assert "620 log-probabilities for its prompts" in shared.complete(prompt=tiny.tokens(31), echo=True, **scored).text
    assert "620 log-probabilities for its answers" in shared.complete(max_tokens=31, stream=True, **scored).text
    parameters = {"top_n_tokens": 19, "max_new_tokens": 31}
    assert "limit is 600" in shared.post("/generate", {"inputs": "a", "parameters": parameters}).text
    assert shared.engine.stats()["steps"] == steps

    open_ended = {"messages": [{"role": "user", "content": "a"}], "top_logprobs": 9, "n": 2, "ignore_eos": True}
    choices = shared.post("/v1/chat/completions", open_ended).json()["choices"]
    assert [(len(each["logprobs"]["content"]), each["finish_reason"]) for each in choices] == [(30, "length")] * 2


def test_all_requests_share_a_limit_on_the_scores_of_prompts(serve, brake, eventually, monkeypatch):
    monkeypatch.setattr(limits, "MOST_LOGPROBS_HELD", 100)
    served, body = serve(), {"prompt": tiny.tokens(30), "echo": True, "logprobs": 1, "max_tokens": 0}
    with closing(served.begin("/v1/completions", body)) as first:
        eventually(lambda: served.engine.stats()["requests_running"])
        refused = served.post("/v1/completions", body)
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        brake.set()
        assert first.getresponse().status == 200
    eventually(lambda: served.post("/v1/completions", body).status_code == 200)
