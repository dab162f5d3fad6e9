import json
import shutil
from pathlib import Path

import pytest
import tiny
import torch
from examples_to_score import PLAIN

from lorakit import Report


@pytest.fixture
def training_folder(run, adapters):
    for step, name in (5, "plain"), (10, "wide"):
        shutil.copytree(adapters[name], f"lr=0.1/checkpoint-{step}")
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in PLAIN))
    return "lr=0.1"


def test_a_training_folder_as_json(run, training_folder, engine):
    result = run("eval", training_folder, "--data", "rows.jsonl", "--json")
    assert result.code == 0
    printed = json.loads(result.out)
    expected = engine.evaluate(PLAIN, {"checkpoint-5": "plain", "checkpoint-10": "wide"})
    assert printed["best"] == expected.best
    for found, line in zip(printed["adapters"], expected.summary(), strict=True):
        assert [found[key] for key in ("name", "loss", "exact")] == [line[key] for key in ("name", "loss", "exact")]


def test_columns_metrics_and_saved_reports(run, training_folder, adapters):
    Path("rows.csv").write_text("Question;Answer\nWho jumps?;The fox\n")
    Path("mine.py").write_text("def length(output, expected):\n    print('noise')\n    return len(expected)\n")
    flags = "--column", "prompt=question", "--column", "completion=answer", "--chat", "--max-tokens", 2
    flags += "--metric", "mine.py:length", "--metric", "contains", "--output", "r.html", "--output", "r.json"
    result = run("eval", f"other={adapters['narrow']}", "--model", training_folder, "--data", "rows.csv", *flags)
    assert result.code == 0
    assert "loss by step" in result.out
    assert "noise\n" not in result.out.replace("in noise", "")
    summary = Report.open("r.json").summary()
    assert {line["name"]: line["length"] for line in summary} == dict.fromkeys(
        ["base", "other", "checkpoint-5", "checkpoint-10"], 7
    )
    assert "<svg" in Path("r.html").read_text()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--data", "missing.jsonl"], "Cannot read missing.jsonl"),
        (["--column", "prompt"], "MEANING=NAME"),
        (["--metric", "missing.py:score"], "Cannot load --metric"),
        (["--metric", "operator:eq", "--metric", "_operator:eq"], "Two metrics are named 'eq'"),
        (["--column", "prompt=a", "--column", "prompt=b"], "--column gives 'prompt' twice"),
        (["--rank-by", "exakt"], "rank_by must be one of"),
        (["--output", "rows.jsonl"], "must end in .html or .json"),
        (["--output", "lr=0.1/checkpoint-5/adapter_config.json"], "left alone"),
        (["--output", "nowhere/r.html"], "Cannot write"),
        (["./missing"], "missing"),
    ],
)
def test_a_mistake_is_named_before_the_model_loads(run, training_folder, monkeypatch, flags, cause):
    monkeypatch.setattr("lorakit.engine.assembly.assemble", None)
    result = run("eval", training_folder, "--data", "rows.jsonl", *flags)
    assert (result.code, result.out) == (1, "")
    assert cause in result.err


def test_a_small_model_is_computed_in_float32(run, training_folder, tmp_path, monkeypatch):
    narrow = tiny.make_model(tmp_path / "narrow", dtype=torch.bfloat16)

    def base_line(*flags):
        printed = json.loads(run("eval", "--model", narrow, "--data", "rows.jsonl", "--json", *flags).out)
        return printed["adapters"][0]["loss"], "bfloat16" in str(printed["notes"])

    precise = base_line()
    assert precise == base_line("--dtype", "float32")
    assert not precise[1]
    monkeypatch.setattr("lorakit.evaluation.base_model.available_memory", lambda: 1000)
    assert base_line()[1]
