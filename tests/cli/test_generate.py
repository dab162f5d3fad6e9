import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields

import pytest
import typer

from lorakit import Trace
from lorakit.base.options import EngineOptions
from lorakit.base.settings import Sampling
from lorakit.cli.main import app


def test_every_option_and_setting_is_a_flag():
    flags = {parameter.name for parameter in typer.main.get_command(app).commands["generate"].params}
    options = {option.name for option in fields(EngineOptions)} - {"adapters", "draft_adapters"}
    assert flags >= {"model", "adapter", "draft_adapter", *options, *(setting.name for setting in fields(Sampling))}


def test_a_prompt_goes_through_the_template_and_the_first_adapter(run, engine, adapters):
    result = run("generate", "Hello", "--adapter", adapters["wide"], "--adapter", adapters["plain"], "--max-tokens", 9)
    assert (result.code, result.out) == (0, engine.chat("Hello", adapter="wide", max_tokens=9).text + "\n")


def test_raw_standard_input_with_variables_and_sampling_flags(run, engine, model, monkeypatch):
    monkeypatch.setenv("LORAKIT_MODEL", str(model))
    result = run("generate", "--raw", "--max-tokens", 9, "--temperature", 0.8, "--seed", 2, stdin="Hello\n")
    assert result.out == engine.generate("Hello", max_tokens=9, temperature=0.8, seed=2).text + "\n"


def test_adapters_in_the_working_folder_are_served_by_name(run, engine, model, adapters, tmp_path):
    shutil.copytree(adapters["narrow"], tmp_path / "adapters" / "mine")
    result = run("generate", "Hello", "--model", model, "--adapter", "mine", "--max-tokens", 5, "--logprobs")
    expected = engine.chat("Hello", adapter="narrow", max_tokens=5, logprobs=True)
    assert json.loads(result.out)["logprobs"] == pytest.approx(expected.logprobs, abs=1e-4)


def test_a_path_may_hold_an_equals_sign(run, adapters, tmp_path):
    shutil.copytree(adapters["plain"], tmp_path / "lr=0.1")
    assert json.loads(run("generate", "Hello", "--adapter", "lr=0.1", "--logprobs").out)["adapter"] == "lr=0.1"


def test_the_default_limit_is_said_and_gives_way_to_the_context(run, model):
    assert "Stopped at 512 new tokens" in run("generate", "Hello", "--model", model, "--ignore-eos").err
    result = run("generate", "Hello", "--model", model, "--ignore-eos", "--max-model-len", 64)
    assert (result.code, "end of the context" in result.err) == (0, True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_gets_a_line_for_each_line_and_bad_ones_fail_alone(run, engine, adapters, tmp_path, encoding):
    lines = [
        '{"prompt": "One\u2028é", "id": "first"}',
        "not json",
        "",
        '{"messages": [{"role": "user", "content": "Two"}], "adapter": null, "max_tokens": 2}',
        '{"prompt": "Three", "adapter": "missing"}',
        '{"prompt": "Four", "max_token": 1}',
        '{"text": "Five"}',
        '{"prompt": [5, 6]}',
    ]
    (tmp_path / "in.jsonl").write_bytes("\r\n".join(lines).encode(encoding))
    files = "--input", "in.jsonl", "--output", "out.jsonl"
    result = run("generate", "--adapter", adapters["plain"], *files, "--max-tokens", 6)
    records = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]
    assert [record["line"] for record in records] == [1, 2, 4, 5, 6, 7, 8]
    assert [record["line"] for record in records if "error" in record] == [2, 5, 6, 7]
    assert (records[0]["id"], records[0]["text"]) == (
        "first",
        engine.chat("One\u2028é", adapter="plain", max_tokens=6).text,
    )
    assert records[2]["text"] == engine.chat("Two", max_tokens=2).text
    assert records[6]["prompt_tokens"] == 2
    assert (result.code, "7/7" in result.err, "4 of 7 lines failed" in result.err) == (1, True, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["Hello", "--adapter", "./typo"], "does not exist"),
        (["Hello", "--adapter", "a=./one", "--adapter", "a=./two"], "Two adapters are named"),
        (["Hello", "--draft-adapter", "a=./one", "--draft-adapter", "a=./two"], "with --draft-adapter NAME"),
        (["Hello", "--adapter-dir", "typo"], "not a folder"),
        (["Hello", "--dtype", "int4"], "dtype must be one of"),
        (["Hello", "--top-p", "2"], "top_p"),
        (["Hello", "--logit-bias", "5=1"], "JSON object"),
        (["Hello", "--logit-bias", "[" * 100_000], "JSON object"),
        (["Hello", "--max-tokens", "5000"], "context holds 1024"),
        (["Hello", "--raw", "--system", "Be brief"], "--system"),
        (["Hello", "--output", "no/such/file"], "Cannot write"),
        (["Hello", "--trace", "~nobody-by-this-name/file"], "Cannot write"),
        (["Hello", "--input", "in.jsonl"], "not both"),
        (["--input", "typo.jsonl"], "Cannot read"),
        (["--input", "in.jsonl", "--output", "./in.jsonl"], "would overwrite"),
        ([], "empty"),
    ],
)
def test_a_mistake_gets_one_clear_line(run, model, tmp_path, arguments, message):
    (tmp_path / "in.jsonl").write_text('"Hello"\n')
    result = run("generate", "--model", model, *arguments)
    assert (result.code, result.out, result.err.count("\n")) == (1, "", 1)
    assert message in result.err
    assert (tmp_path / "in.jsonl").read_text() == '"Hello"\n'


@pytest.mark.parametrize("mistake", [("--model", "./missing"), ("--max-tokens", 5000)])
def test_a_refused_command_makes_no_file_and_empties_none(run, model, tmp_path, mistake):
    command = "generate", "Hello", "--model", model, "--max-tokens", 2, "--output", "out", "--trace", "trace"
    assert (run(*command, *mistake).code, list(tmp_path.iterdir())) == (1, [])
    assert run(*command).code == 0
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert (run(*command, "--overwrite", *mistake).code, len(before)) == (1, 2)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_the_trace_has_the_end_of_an_answer_that_nobody_read_on(run, model, tmp_path, monkeypatch):
    monkeypatch.setattr("lorakit.cli.generate.command._print_answer", lambda deltas, max_tokens: next(iter(deltas)))
    assert run("generate", "Hello", "--model", model, "--max-tokens", 50, "--trace", "trace").code == 0
    ends = [event for event in Trace.open(tmp_path / "trace").events if event.kind == "finish"]
    assert [event.finish_reason for event in ends] == ["cancelled"]


def test_output_may_be_standard_output_a_device_or_a_pipe(run, engine, model, tmp_path):
    command, answer = ("generate", "Hello", "--model", model, "--max-tokens", 3), engine.chat("Hello", max_tokens=3)
    assert (run(*command, "--output", "-").out, list(tmp_path.iterdir())) == (f"{answer.text}\n", [])
    assert run(*command, "--output", os.devnull, "--trace", os.devnull).code == 0
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor() as threads:
        received = threads.submit(pipe.read_bytes)
        assert run(*command, "--output", pipe).code == 0
    assert received.result().decode() == f"{answer.text}\n"


def test_a_line_of_a_dataset_may_have_nulls_messages_as_its_prompt_and_its_own_system(run, engine, model):
    user, system = {"role": "user", "content": "Hi"}, {"role": "system", "content": "Mine"}
    lines = [{"prompt": "Hi", "messages": None}, {"prompt": [user]}, {"prompt": None, "messages": [system, user]}]
    flags = "--input", "-", "--system", "Shared", "--max-tokens", 1, "--prompt-logprobs"
    result = run("generate", "--model", model, *flags, stdin="\n".join(map(json.dumps, lines)))
    assert [json.loads(line)["prompt_token_ids"] for line in result.out.splitlines()] == [
        engine.chat("Hi", system=text, max_tokens=1).prompt_token_ids for text in ("Shared", "Shared", "Mine")
    ]


def test_an_empty_file_of_requests_is_remarked_on(run, model):
    result = run("generate", "--model", model, "--input", "-", stdin="\n")
    assert (result.code, result.out, "holds no requests" in result.err) == (0, "", True)


def test_a_schema_is_given_as_text_or_as_a_file(run, model, tmp_path):
    (path := tmp_path / "schema.json").write_text('{"const": {"a": 1}}')
    for schema in (path.read_text(), path):
        assert json.loads(run("generate", "Hello", "--model", model, "--json-schema", schema).out) == {"a": 1}
    assert "a JSON object, or a file" in run("generate", "Hello", "--json-schema", tmp_path / "missing.json").err
