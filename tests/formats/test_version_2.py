"""Answer files whose lines say what they were made from. Every later release must resume this one."""

import json
import shutil
from pathlib import Path

import tiny
from typer.testing import CliRunner

from lorakit import Trace
from lorakit.cli.main import app

KEPT = Path(__file__).with_name("version-2")
MODELS = Path(__file__).with_name("version-1")


def test_an_answer_file_is_resumed(tmp_path):
    """If this fails, a digest has changed, and users' unfinished files would be refused."""
    output = shutil.copy(KEPT / "answers.jsonl", tmp_path)
    flags = ["--model", MODELS / "base", "--adapter-dir", MODELS / "converted", "--device", "cpu", "--max-tokens", 3]
    flags += ["--input", KEPT / "requests.jsonl", "--output", output]
    result = CliRunner().invoke(app, ["generate", *map(str, flags)])
    *kept, failed = (KEPT / "answers.jsonl").read_text().splitlines()
    assert f"has answers to {len(kept)} of" in result.stderr, result.exception
    *answers, again = Path(output).read_text().splitlines()
    assert answers == kept
    assert json.loads(again).keys() >= json.loads(failed).keys()
    fields = {name for line in kept for name in json.loads(line)}
    assert fields >= {"version", "digests", "expected", "expected_tool_calls", "extra", "answers"}


def test_an_answer_file_with_reasoning_is_resumed(tmp_path):
    kept = KEPT / "answers-reasoning.jsonl"
    output = shutil.copy(kept, tmp_path)
    model = shutil.copytree(MODELS / "base", tmp_path / "thinker")
    (model / "chat_template.jinja").write_text(tiny.TEMPLATE + "<think>")
    flags = ["--model", model, "--device", "cpu", "--max-tokens", 40, "--json-schema", '{"const": 7}']
    flags += ["--logit-bias", '{"266": 4, "1": 3}', "--frequency-penalty", 1, "--input", "-", "--output", output]
    result = CliRunner().invoke(app, ["generate", *map(str, flags)], input='"3 + 4?"\n"5 + 2?"\n')
    assert result.exit_code == 0, result.exception
    old, new = Path(output).read_text().splitlines()
    assert old == kept.read_text().rstrip()
    assert json.loads(new).keys() >= json.loads(old).keys()


def test_a_trace_explains_requests_that_classify_or_embed():
    trace = Trace.open(KEPT / "trace-tasks.jsonl")
    classified, _, last, mean = (trace.explain(event.request_id) for event in trace.events if event.kind == "finish")
    assert "to classify" in classified
    assert "to embed" in last
    assert "That is a full hit" in last
    assert "It pools by the mean" in mean
