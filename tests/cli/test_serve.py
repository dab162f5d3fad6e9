import re
import signal
import socket
import subprocess
import sys

import openai
import pytest
import tiny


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


def test_ctrl_c_ends_a_long_answer_with_an_error_and_no_traceback(tmp_path):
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
        with client, pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert "Traceback" not in process.stderr.read()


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
