import asyncio
import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import closing
from unittest.mock import Mock

import openai
import pytest
import tiny
import uvicorn

from lorakit import LorakitError
from lorakit.cli.server_client import ServerClient


def is_listening(url):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", int(url.rpartition(":")[2]))) == 0


def test_help_imports_neither_torch_nor_transformers():
    for arguments in (["--help"], ["serve", "--help"]):
        command = [sys.executable, "-X", "importtime", tiny.COMMAND, *arguments]
        result = subprocess.run(command, capture_output=True, text=True, check=True)
        imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
        assert "typer" in imported
        assert not imported & {"torch", "transformers", "fastapi"}
    assert "prefix-caching" in result.stdout


def test_a_port_in_use_is_reported_before_the_model_loads(run):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = run("serve", "--port", taken.getsockname()[1], "--model", "./missing")
    assert (result.code, "Choose another port" in result.err) == (1, True)


def test_the_port_variable_that_kubernetes_sets_is_not_taken_for_ours(run, monkeypatch):
    bind = Mock(side_effect=LorakitError("Far enough."))
    monkeypatch.setattr("lorakit.cli.serve.bind", bind)
    for value in ("tcp://10.96.0.7:80", "8123", "eighty"):
        monkeypatch.setenv("LORAKIT_PORT", value)
        result = run("serve")
    assert [call.args[1] for call in bind.call_args_list] == [8000, 8123]
    assert "--port must be a whole number" in result.err
    assert "--port must be a whole number" in run("serve", "--port", "tcp://127.0.0.1:9000").err


def test_ctrl_c_ends_a_long_answer_with_an_error_and_no_traceback(tmp_path, eventually):
    model = tiny.make_model(tmp_path / "model", max_position_embeddings=200_000)
    command = [tiny.COMMAND, "serve", "--model", model, "--port", "0"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(match[1] for line in process.stderr if (match := re.search(r"Listening on (\S+)", line)))
            client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused")
            messages = [{"role": "user", "content": "Hello"}]
            stream = client.chat.completions.create(
                model=str(model), messages=messages, stream=True, extra_body={"ignore_eos": True}
            )
        finally:
            process.send_signal(signal.SIGINT)
        eventually(lambda: not is_listening(url))
        process.send_signal(signal.SIGINT)  # which ends the wait for answers
        with client, pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert "Traceback" not in process.stderr.read()


def test_sigterm_drains_and_exits_cleanly_under_loraxs_flag_names(tmp_path):
    model = tiny.make_model(tmp_path / "model", max_position_embeddings=200_000)
    command = [tiny.COMMAND, "serve", "--model-id", model, "--hostname", "localhost", "--port", "0"]
    command += ["--max-total-tokens", "150000", "--max-batch-prefill-tokens", "64", "--max-concurrent-requests", "7"]
    environment = os.environ | {"LORAKIT_API_KEY": "first second", "LORAKIT_DRAIN_SECONDS": "3"}
    with subprocess.Popen(command, cwd=tmp_path, env=environment, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(match[1] for line in process.stderr if (match := re.search(r"Listening on (\S+)", line)))
            client = openai.OpenAI(base_url=f"{url}/v1", api_key="second")
            info = client.get(f"{url}/info", cast_to=object)
            settings = {"model": str(model), "prompt": "Hello", "stream": True, "extra_body": {"ignore_eos": True}}
            endless, short = (client.completions.create(**settings, max_tokens=count) for count in (149_000, 40))
        finally:
            process.terminate()
        assert list(short)[-1].choices[0].finish_reason == "length"
        with client, pytest.raises(openai.APIError, match="shutting down"):
            list(endless)
        log = process.stderr.read()
    assert (info["max_total_tokens"], info["max_concurrent_requests"], process.returncode) == (150_000, 7, 0)
    assert re.findall(r'POST /v1/completions (\d+) .* key="api-2"', log) == ["200", "503"]
    assert "Traceback" not in log


def test_a_bad_server_flag_is_reported_before_the_model_loads(run):
    result = run("serve", "--port", 0, "--model", "./missing", "--api-key", "")
    assert (result.code, "api_key must be" in result.err) == (1, True)


def test_the_model_can_be_an_argument_and_go_by_other_names(run, model, monkeypatch):
    main_loop = uvicorn.Server.main_loop
    listed = []

    async def ask_once(server):
        url = f"http://127.0.0.1:{server.servers[0].sockets[0].getsockname()[1]}"
        with closing(ServerClient(url, None, None)) as client:
            listed.extend(await asyncio.to_thread(client.models))
        server.should_exit = True
        await main_loop(server)

    monkeypatch.setattr(uvicorn.Server, "main_loop", ask_once)
    monkeypatch.setenv("LORAKIT_MODEL", "./missing")  # which an argument overrides, as a flag does
    names = ["--served-model-name", "small", "--served-model-name", "tiny"]
    assert run("serve", model, "--port", 0, "--adapter-dir", ".", *names).code == 0
    assert listed == ["small"]
    assert "given twice" in run("serve", model, "--model", "./other", "--port", 0).err


@pytest.mark.real_model
def test_serve_offers_the_bundled_adapters_outside_the_checkout(tmp_path):
    command = [tiny.COMMAND, "serve", "--prefix-caching", "--port", "0"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(match[1] for line in process.stderr if (match := re.search(r"Listening on (\S+)", line)))
            with openai.OpenAI(base_url=f"{url}/v1", api_key="unused") as client:
                assert {"json", "sql", "terse"} <= {model.id for model in client.models.list()}
                messages = [{"role": "user", "content": "Customers in Oslo?"}]
                reply = client.chat.completions.create(model="sql", messages=messages, temperature=0)
            assert reply.choices[0].message.content == "SELECT * FROM customers WHERE city = 'Oslo';"
        finally:
            process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.stderr.read()
