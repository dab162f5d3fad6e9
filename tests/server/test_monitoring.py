"""Metrics, spans, the log and /trace."""

import logging
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import tiny
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

PRIVATE = "The dog sleeps in the warm sun, and nobody is to know of it"


def samples(served):
    families = text_string_to_metric_families(served.http.get("/metrics").text)
    return {
        (each.name.removeprefix("lorakit_"), *each.labels.values()): each.value
        for family in families
        for each in family.samples
    }


def test_metrics_agree_with_what_happened(serve, make_engine):
    served = serve(make_engine(kv_cache_tokens=128, speculative="ngram", speculative_tokens=2))
    repetitive = {"model": "plain", "prompt": [7] * 40, "max_tokens": 9, "logit_bias": {7: 100}}
    with served.engine.trace() as trace:
        for body in (repetitive, repetitive, {"prompt": tiny.tokens(120), "max_tokens": 1}, {"model": "plian"}):
            served.complete(**body)
        served.engine.clear_cache()
    found, stats = samples(served), served.engine.stats()
    drafts = [event for event in trace.events if event.kind == "draft"]
    expected = {
        ("answers_total", "plain", "length"): 2,
        ("answers_total", "(base)", "length"): 1,
        ("prompt_tokens_total", "plain"): 80,
        ("cached_tokens_total", "plain"): 32,
        ("generated_tokens_total", "plain"): 18,
        ("draft_tokens_proposed_total", "plain"): sum(draft.proposed for draft in drafts),
        ("draft_tokens_accepted_total", "plain"): sum(draft.accepted for draft in drafts),
        ("evictions_total", "kv", "full"): stats["kv_blocks_evicted"],
        ("evictions_total", "kv", "cleared"): 7,
        ("queue_seconds_count",): 3,
        ("time_to_first_token_seconds_count",): 3,
        ("time_between_tokens_seconds_count",): sum(event.kind == "decode" for event in trace.events),
        ("kv_blocks",): 8,
        ("http_requests_total", "/v1/completions", "200"): 3,
        ("http_requests_total", "/v1/completions", "404"): 1,
    }
    assert {key: found[key] for key in expected} == expected
    assert all(expected.values())
    assert found["kv_blocks_in_use",] == found["requests_waiting",] == 0


def test_labels_are_bounded(serve, monkeypatch):
    monkeypatch.setattr("lorakit.server.monitoring.engine_metrics.MOST_ADAPTER_LABELS", 1)
    served = serve()
    for number, name in enumerate(["plain", "wide", "narrow"]):
        served.complete(model=name, max_tokens=1)
        blend = {"ids": ["plain", "wide"], "weights": [1e-7 - number, 1]}
        served.post("/generate", {"inputs": "a", "parameters": {"merged_adapters": blend, "max_new_tokens": 1}})
        served.http.get(f"/{name}")
        served.http.get(f"/v1/models/{name}")
    found = samples(served)
    assert {key[1] for key in found if key[0] == "answers_total"} == {"plain", "(other)", "(blend)"}
    routes = {key[1] for key in found if key[0] == "http_requests_total"}
    assert routes == {"/v1/completions", "/generate", "(none)", "/v1/models/{name:path}"}


def test_each_request_has_one_line_in_the_log_with_no_text_and_no_key(serve, caplog, eventually):
    served = serve(api_key="hush")
    with caplog.at_level(logging.INFO):
        reply = served.complete("hush", model="wide", prompt=PRIVATE).json()
        served.complete("hush", prompt=PRIVATE, stream=True)
        served.complete("hush", prompt=[PRIVATE, 5])
        served.http.get("/a%0Ab?key=hush")
        served.server.close()
    lines = [record.getMessage() for record in caplog.records if record.name.startswith(("lorakit", "uvicorn.access"))]
    assert [line.split()[:3] for line in lines] == [
        *[["POST", "/v1/completions", status] for status in ("200", "200", "400")],
        ["GET", "/a%0Ab", "401"],
    ]
    for part in (reply["id"].removeprefix("cmpl-"), 'key="api-1"', 'model="wide"', "new_tokens=4", 'finish="length"'):
        assert part in lines[0]
    assert not any(word in line for line in lines for word in ("dog", "hush"))


@pytest.mark.parametrize("trace_text", [False, True])
def test_the_trace_explains_a_miss_and_has_text_only_when_asked(serve, trace_text):
    served = serve(trace_text=trace_text)
    *_, last = (served.complete(model=name, prompt=PRIVATE).json()["id"] for name in ("plain", "wide"))
    events = served.http.get("/trace").json()["events"]
    admit, finish = next(event for event in events if event["kind"] == "admit"), events[-1]
    assert admit["prompt_token_ids"] == (served.engine.tokenizer.encode(PRIVATE) if trace_text else [])
    assert (f"cmpl-{finish['request_id']}", bool(finish["token_ids"])) == (last, trace_text)
    assert served.http.get("/trace?limit=2").json()["events"] == events[-2:]
    assert "another adapter" in served.http.get(f"/trace/{last}").json()["explanation"]
    assert [served.http.get(path).status_code for path in ("/trace/zz", "/trace?limit=0")] == [404, 400]


def test_spans_reach_a_collector_under_the_callers_trace(serve):
    posts = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append((self.path, self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.serve_forever, args=(0.01,)).start()
        try:
            served = serve(otlp_endpoint=f"http://127.0.0.1:{collector.server_port}")
            body = {"model": "wide", "prompt": PRIVATE, "max_tokens": 3, "ignore_eos": True}
            reply = served.post("/v1/completions", body, traceparent=f"00-{'ab' * 16}-{'cd' * 8}-01").json()
            served.http.get("/health")
            served.server.close()
        finally:
            collector.shutdown()
    assert {(path, b"dog" in content) for path, content in posts} == {("/v1/traces", False)}
    groups = [group for _, content in posts for group in ExportTraceServiceRequest.FromString(content).resource_spans]
    spans = {span.name: span for group in groups for scope in group.scope_spans for span in scope.spans}
    request, answer, *phases = (
        spans.pop(name) for name in ("POST /v1/completions", "answer", "queue", "prefill", "decode")
    )
    assert (spans, request.trace_id.hex(), request.parent_span_id.hex()) == ({}, "ab" * 16, "cd" * 8)
    assert [span.parent_span_id for span in (answer, *phases)] == [request.span_id, *[answer.span_id] * 3]
    times = [request.start_time_unix_nano, *(span.start_time_unix_nano for span in phases), request.end_time_unix_nano]
    assert times == sorted(set(times))
    values = {each.key: each.value for span in (request, answer) for each in span.attributes}
    assert (values["gen_ai.request.model"].string_value, values["gen_ai.usage.output_tokens"].int_value) == ("wide", 3)
    assert reply["id"].endswith(values["gen_ai.response.id"].string_value)
