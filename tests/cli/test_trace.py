import json
import shutil
import subprocess
import sys
from pathlib import Path

import openai
import pytest
import tiny
import uvicorn

from lorakit import Trace

STORED = Path(__file__).parents[1] / "formats" / "version-1" / "trace.jsonl"


def test_a_summary_needs_neither_torch_nor_a_tokenizer(tmp_path):
    command = [sys.executable, "-X", "importtime", tiny.COMMAND, "trace", STORED, "--html", tmp_path / "page.html"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "lorakit.display.trace" in imported
    assert not imported & {"torch", "transformers", "tokenizers"}
    assert result.stdout.startswith("base: 9 requests")
    page = (tmp_path / "page.html").read_text()
    assert (page.startswith("<!doctype html>"), page.count("Where the time went")) == (True, 9)


def test_explaining_and_exporting(run):
    trace = Trace.open(STORED)
    first = next(event.request_id for event in trace.events if event.request_id)
    assert run("trace", STORED, "--explain", first[:8]).out == trace.explain(first) + "\n"
    result = run("trace", STORED, "--explain", "last", "--chrome", "chrome.json")
    assert (result.out, result.err) == (trace.explain() + "\n", "Wrote chrome.json\n")
    assert len(json.loads(Path("chrome.json").read_text())["traceEvents"]) > len(trace.events)
    result = run("trace", STORED, "--explain", first, "--max-events", 3)
    assert (result.code, "Dropped the oldest" in result.err) == (1, True)


def test_generate_writes_a_trace_with_text(run, engine, model):
    result = run("generate", "Hello", "--model", model, "--max-tokens", 3, "--ignore-eos", "--trace", "out.jsonl")
    admit, *_, finish = Trace.open("out.jsonl").events
    assert (result.code, finish.finish_reason) == (0, "length")
    assert list(admit.prompt_token_ids) == engine.chat("Hello", max_tokens=1).prompt_token_ids


@pytest.mark.parametrize("flags", [[], ["--trace-text"]])
def test_a_server_keeps_text_only_when_asked(run, model, monkeypatch, flags):
    main_loop = uvicorn.Server.main_loop

    async def ask_once(server):
        port = server.servers[0].sockets[0].getsockname()[1]
        async with openai.AsyncOpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="unused") as client:
            await client.completions.create(model=str(model), prompt="The dog", max_tokens=2)
        server.should_exit = True
        await main_loop(server)

    monkeypatch.setattr(uvicorn.Server, "main_loop", ask_once)
    assert run("serve", "--model", model, "--port", 0, "--trace", "served.jsonl", *flags).code == 0
    assert ('" dog"' in Path("served.jsonl").read_text()) == bool(flags)
    assert bool(Trace.open("served.jsonl").events[0].prompt_token_ids) == bool(flags)
    assert "The prompt is too short" in run("trace", "served.jsonl", "--explain", "last").out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["trace", "missing"], "Cannot read missing"),
        (["trace", "requests"], "requests is not a lorakit trace"),
        (["trace", "kept", "--explain", "zz"], "has no request 'zz'"),
        (["trace", "kept", "--html", "./kept"], "--html is the same file as the trace"),
        (["trace", STORED, "--html", "requests"], "left alone"),
        (["trace", STORED, "--chrome", "kept"], "left alone"),
        (["trace", "kept", "--html", "missing/page"], "Cannot write"),
        (["serve", "--model", "./missing", "--trace", "missing/trace"], "Cannot write"),
        (["chat", "--model", "./missing", "--trace", "requests"], "exists and is not a trace"),
        (["generate", "Hi", "--model", "./missing", "--trace", "kept"], "missing"),
        (["generate", "Hi", "--output", "kept", "--trace", "kept"], "--trace is the same file as --output"),
        (["generate", "--input", "kept", "--trace", "kept"], "--trace is the same file as --input"),
    ],
)
def test_mistakes_are_reported_and_no_file_is_lost(run, arguments, message):
    shutil.copy(STORED, "kept")
    Path("requests").write_text('"Hello"\n')
    result = run(*arguments)
    assert (result.code, message in result.err) == (1, True)
    assert (Path("kept").read_text(), Path("requests").read_text()) == (STORED.read_text(), '"Hello"\n')
