"""What a report concludes, how it is drawn, and its files."""

import json
import pickle
import shutil
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from examples_to_score import CHATS, PLAIN

from lorakit import LorakitError, Report
from lorakit.evaluation.results import RowResults
from lorakit.evaluation.statistics import Table

SAMPLE = Path(__file__).parents[1] / "formats" / "version-2" / "evaluation.json"
HOSTILE = "<script>alert(1)</script> [bold]&amp; \x1b[2J"


def p_value(first, second, tokens=None):
    tokens = np.ones(len(first)) if tokens is None else tokens
    columns = {("a", "loss"): np.array(first, float), ("b", "loss"): np.array(second, float)}
    return Table(columns | {("a", "tokens"): tokens, ("b", "tokens"): tokens}, 0).p_value("a", "b", "loss")


def test_a_few_rows_prove_little():
    assert p_value([1] * 5, [2] * 5) == 2 / 2**5
    assert p_value([1] * 6, [2] * 6) == 2 / 2**6
    assert p_value([1, 2] * 20, [1, 2] * 20) == 1
    assert p_value([1] * 40, [99] + [1] * 39) == 1  # one row, however far off


def test_noise_is_rarely_taken_for_a_lead_and_a_small_steady_lead_is_found():
    generator = np.random.default_rng(0)
    difficulty = generator.exponential(2, (400, 10))
    noisy = difficulty + generator.normal(0, 0.1, difficulty.shape)
    tokens = generator.integers(1, 50, 10).astype(float)
    alarms = np.mean([p_value(first, second, tokens) < 0.05 for first, second in zip(difficulty, noisy, strict=True)])
    assert 0.02 < alarms < 0.08
    assert p_value(difficulty.ravel()[:200], noisy.ravel()[:200]) > 0.05
    assert p_value(difficulty.ravel()[:200], noisy.ravel()[:200] + 0.05) < 0.001


def test_a_wrong_answer_is_worse_than_a_higher_loss():
    def setback(before, after):
        sides = [dict(zip(("exact", "loss"), side, strict=True)) for side in (before, after)]
        row = RowResults(0, "row 0", None, "", "", dict(zip("ab", sides, strict=True)))
        return row.setback("b", "a", ["loss", "exact"])

    assert setback((True, 1), (False, 0.5)) > setback((False, 1), (False, 9)) > setback((True, 1), (True, 2))
    assert setback((False, 1), (True, 2)) is None
    assert setback((True, 1), (True, 1.00001)) is None


@pytest.fixture
def report(engine, adapters, tmp_path):
    for step, source in enumerate(adapters.values(), 1):
        shutil.copytree(source, tmp_path / "run" / f"checkpoint-{step}00")
    rows = [{"prompt": f"{HOSTILE} {index}", "completion": HOSTILE[index:], "id": HOSTILE} for index in range(30)]
    return engine.evaluate(rows, tmp_path / "run", max_tokens=5)


def test_the_worse_rows_have_both_answers(engine, report):
    subject = next(line for line in report.summary() if line["name"] != "base")
    pairs = zip(report.rows("base"), report.rows(subject["name"]), strict=True)
    rises = {before["row"]: after["loss"] - before["loss"] for before, after in pairs}
    worse = report.worse()
    assert [row["row"] for row in worse] == sorted(
        (row for row in rises if rises[row] > 1e-3), key=lambda row: -rises[row]
    )
    assert len(worse) == subject["worse_rows"] > 0
    assert report.to_dict()["worse"] == worse[:10]
    engine.load_adapter("subject", subject["source"])
    for side, adapter in ("before", None), ("after", "subject"):
        assert worse[0][side]["output"] == engine.generate(worse[0]["prompt"], adapter=adapter, max_tokens=5).text
    assert not {row["row"] for row in report.worse("base", than=subject["name"])} & {row["row"] for row in worse}


def test_the_verdict(engine):
    twins = engine.evaluate(PLAIN, {"one": "wide", "two": "wide"}, rank_by="drift")
    assert "No adapter beats the base" in str(twins)
    assert twins.is_significant  # on all six rows
    assert "more than noise (p = 0.031)" in str(twins)
    few = engine.evaluate(PLAIN[:3], "wide")
    assert not few.is_significant
    assert "within the noise" in str(few)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags = []
        self.text = ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


def test_text_stays_text_and_the_steps_are_plotted(engine, report, tmp_path):
    report.save(tmp_path / "report.html")
    named = engine.evaluate(CHATS[:1], {HOSTILE: "plain"}, {HOSTILE: lambda output, expected: 1}, max_tokens=1)
    for html in (tmp_path / "report.html").read_text(), report._repr_html_(), named._repr_html_():
        page = Page(html)
        assert not {"script", "link", "img"} & set(page.tags)
        assert "<script>alert(1)</script> [bold]&amp;" in page.text
    assert Page(report._repr_html_()).tags.count("polyline") == 3
    for text in str(report), str(named):
        assert "[bold]" in text
        assert "\x1b" not in text
    assert "loss by step" in str(report)


def test_saving_and_opening(report, tmp_path):
    for _ in range(2):
        report.save(tmp_path / "report.json")
    for again in Report.open(tmp_path / "report.json"), pickle.loads(pickle.dumps(report)):
        assert (again.rows(), again.to_dict(), str(again)) == (report.rows(), report.to_dict(), str(report))

    data = tmp_path / "data.json"
    data.write_text(json.dumps(PLAIN))
    with pytest.raises(LorakitError, match="is not an evaluation"):
        report.save(data)
    with pytest.raises(LorakitError, match="is not an evaluation"):
        Report.open(data)
    assert json.loads(data.read_text()) == PLAIN
    data.write_text(json.dumps(report.to_dict() | {"version": 2}))
    with pytest.raises(LorakitError, match="Upgrade"):
        Report.open(data)


def test_the_stored_sample_opens_whole():
    stored = json.loads(SAMPLE.read_text())
    report = Report.open(SAMPLE)
    rows = stored.pop("rows")
    assert report.to_dict() == stored
    assert [row["loss"] for row in report.rows("base")] == [row["by_adapter"]["base"]["loss"] for row in rows]
    assert report.worse() == stored["worse"] != []
    assert report.best in str(report)


def test_a_tie_is_not_called_a_lead(engine):
    report = engine.evaluate([{"prompt": "One", "completion": " two"}], "plain", rank_by="exact")
    assert f"It ties with {report.summary()[1]['name']}" in str(report)
