import asyncio
import json
import socket
import threading
from collections import Counter
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from lorakit.cli.bench.load import Sample, Usage, apply_load, warm_up
from lorakit.cli.bench.local import EngineTarget
from lorakit.cli.bench.summary import summarise
from lorakit.cli.bench.workload import Call, Workload
from lorakit.cli.opening import Opened

SMALL = ("--requests", 12, "--prompt-tokens", 4, "--max-tokens", 6, "--seed", 1)
WORKLOAD = Workload(4000, 1, rate=50, prompt_tokens=6, shared_prefix=5, max_tokens=1, mix={"a": 3, "b": 1}, seed=0)


def test_a_workload_has_its_mix_rate_and_prefix():
    calls = WORKLOAD.calls()
    assert Counter(call.adapter for call in calls)["a"] == pytest.approx(3000, rel=0.03)
    assert calls[-1].due == pytest.approx(4000 / 50, rel=0.05)
    prompts = [tuple(call.prompt.split()) for call in calls]
    assert (len({each[:5] for each in prompts}), len(set(prompts)), set(map(len, prompts))) == (1, 4000, {11})
    assert calls == WORKLOAD.calls() != replace(WORKLOAD, seed=1).calls()


def test_the_figures():
    samples = [Sample("a", 0, wait + 6, [wait, wait + 1, wait + 6], Usage(10, 2, 4)) for wait in range(101)]
    summary = summarise([*samples, Sample("b", 0, 202, error="Full")])
    assert summary["first_token_seconds"] == {"mean": 50, "p50": 50, "p90": 90, "p99": 99, "max": 100}
    assert (summary["per_token_seconds"]["max"], summary["between_chunks_seconds"]["mean"]) == (2, 3)
    assert (summary["requests_per_second"], summary["new_tokens_per_second"]) == (0.5, 2)
    assert (list(summary["adapters"]), summary["errors"], summary["cached_tokens"]) == (["a"], {"Full": 1}, 202)


def test_concurrency_is_bounded_and_a_wait_for_a_place_counts_only_with_a_rate():
    class Counting:
        running = most = 0

        async def send(self, call, on_tokens):
            self.running += 1
            self.most = max(self.most, self.running)
            for _ in range(20):
                await asyncio.sleep(0)
            self.running -= 1
            return Usage()

    for due in (None, 0.0):
        target, samples = Counting(), []
        asyncio.run(apply_load(target, [Call("a", "", 1, due)] * 9, 3, samples.append))
        assert (target.most, len(samples), samples[-1].started < samples[0].ended) == (3, 9, due is not None)


@pytest.mark.parametrize("style", [(), ("--chat", "--rate", 1000)])
def test_an_engine_and_its_server_get_the_same_requests(run, engine, model, adapters, style):
    flags = (*SMALL, *style, "--shared-prefix", 20, "--mix", "plain=2", "--mix", "base", "--json")
    local = run("bench", *flags, "--model", model, "--adapter-dir", adapters["plain"].parent)
    with engine.serve(port=0, api_key="secret") as server:
        remote = run("bench", *flags, "--url", server.url, "--api-key", "secret")
    assert (local.code, remote.code, "12/12" in local.err) == (0, 0, True)
    local, remote = json.loads(local.out), json.loads(remote.out)
    for figures in (local, remote):
        assert (figures["answered"], figures["new_tokens"], set(figures["adapters"])) == (12, 72, {"plain", "base"})
        assert 0 < figures["cached_tokens"] < figures["prompt_tokens"] == local["prompt_tokens"]
        assert 0 < figures["first_token_seconds"]["mean"] < figures["total_seconds"]["mean"]
    assert engine.stats()["generated_tokens"] == 72 + 2


def test_the_tables_cover_each_adapter(run, model, adapters):
    result = run("bench", *SMALL, "--model", model, "--adapter", adapters["plain"], "--adapter", adapters["wide"])
    assert all(part in result.out for part in ("12 answered and 0 failed", "72 new", "p99", "plain", "wide"))


def test_an_adapter_named_base_is_not_mistaken_for_the_base(run, engine, adapters):
    flags = "--requests", 1, "--max-tokens", 1
    engine.load_adapter("base", adapters["plain"])
    flags += "--url", engine.serve(port=0).url, "--mix", "base"
    with engine.trace() as trace:
        assert run("bench", *flags).code == run("bench", *flags, "--model", "plain").code == 0
    assert {event.adapter for event in trace.events} == {"base"}
    opened = Opened(engine, {"base": "anywhere"}, {}, None, ["base"])
    with engine.trace() as trace:
        asyncio.run(warm_up(EngineTarget(opened, False, {}), ["base"]))
    assert {event.adapter for event in trace.events} == {"base"}


@pytest.fixture
def other_server():
    """Lists no models and counts no tokens. After the warm-up it fails four requests, each in its own way."""
    role, word = {"choices": [{"delta": {"role": "assistant"}}]}, {"choices": [{"delta": {"content": "Hi"}}]}
    good, bodies = [role, word, {"choices": [{"delta": {}, "finish_reason": "stop"}]}], []
    replies = iter([good, None, [word], [word, {"error": {"message": "Out of memory"}}], ["nonsense"]])

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            chunks = next(replies, good)
            self.send_response(200 if chunks else 429)
            self.send_header("Content-Type", "text/event-stream")
            self.end_headers()
            self.wfile.write(("".join(f"data: {json.dumps(each)}\n\n" for each in chunks or ()) or "Busy").encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}/v1", bodies
        server.shutdown()


def test_another_servers_failures_are_counted_by_cause(run, other_server):
    url, bodies = other_server
    result = run("bench", *SMALL, "--url", url, "--model", "theirs", "--chat", "--no-ignore-eos", "--json")
    figures = json.loads(result.out)
    assert (result.code, figures["answered"], figures["new_tokens"]) == (1, 8, None)
    assert figures["first_token_seconds"]
    assert figures["between_chunks_seconds"] is None
    for cause in ("Status 429: Busy", "broke off", "Out of memory", "does not stream"):
        assert sum(count for error, count in figures["errors"].items() if cause in error) == 1
    assert {(body["model"], "ignore_eos" in body) for body in bodies} == {("theirs", False)}
    assert "the server does not count them" in run("bench", *SMALL, "--url", url, "--model", "theirs").out
    assert "name one with --model" in run("bench", "--url", url).err


def test_mistakes_end_the_run_before_any_load(run, model, adapters):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        cases = {
            "No answer from": ("--url", f"127.0.0.1:{unheard.getsockname()[1]}"),
            "weight above 0": ("--mix", "plain=0"),
            "'plain' twice": ("--mix", "plain", "--mix", "plain=2"),
            "--rate must be": ("--rate", 0),
            "Did you mean 'plain'": ("--model", model, "--adapter", adapters["plain"], "--mix", "plane"),
        }
        for message, flags in cases.items():
            result = run("bench", *flags)
            assert (result.code, result.out, message in result.err) == (1, "", True)
