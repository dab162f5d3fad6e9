"""However the same rows are stored, they give the same examples. A bad row is named."""

import csv
import io
import json

import pyarrow
import pytest
from examples_to_score import CHATS, PLAIN, assistant, user
from pyarrow import parquet

from lorakit import LorakitError
from lorakit.evaluation.plan import make_plan

pandas = pytest.importorskip("pandas")
datasets = pytest.importorskip("datasets")


def examples(data, **options):
    return [row.example for row in make_plan(data, None, options).dataset.rows]


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def table(rows, **dialect):
    text = io.StringIO()
    writer = csv.writer(text, **dialect)
    writer.writerow(column.title() for column in rows[0])
    writer.writerows([cell if isinstance(cell, str) else json.dumps(cell) for cell in row.values()] for row in rows)
    return text.getvalue()


SAVERS = {
    "lines.jsonl": lambda rows, path: path.write_text(lines(rows), "utf-8"),
    "powershell.jsonl": lambda rows, path: path.write_text(lines(rows), "utf-16", newline="\r\n"),
    "array.json": lambda rows, path: path.write_text(json.dumps(rows, indent=2), "utf-8-sig"),
    "wrapped.json": lambda rows, path: path.write_text(json.dumps({"version": 1, "data": rows})),
    **{
        f"{orient}.json": lambda rows, path, orient=orient: pandas.DataFrame(rows).to_json(path, orient=orient)
        for orient in ("columns", "index", "split", "table", "records")
    },
    "pandas.csv": lambda rows, path: pandas.DataFrame(rows).to_csv(path),
    "datasets.csv": lambda rows, path: datasets.Dataset.from_list(rows).to_csv(path),
    "excel.csv": lambda rows, path: path.write_bytes(f"sep=;\r\n{table(rows, delimiter=';')};\r\n".encode("utf-8-sig")),
    "titled.CSV": lambda rows, path: path.write_bytes(f"Held out, May\n\n{table(rows)}".encode()),
    "unicode.txt": lambda rows, path: path.write_bytes(table(rows, delimiter="\t").encode("utf-16")),
    "table.parquet": lambda rows, path: parquet.write_table(pyarrow.Table.from_pylist(rows), path),
}
HOLDERS = {
    "frame": pandas.DataFrame,
    "frame of arrays": lambda rows: pyarrow.Table.from_pylist(rows).to_pandas(),
    "arrow": pyarrow.Table.from_pylist,
    "dataset": datasets.Dataset.from_list,
    "numpy dataset": lambda rows: datasets.Dataset.from_list(rows).with_format("numpy"),
    "pandas dataset": lambda rows: datasets.Dataset.from_list(rows).with_format("pandas"),
    "one split": lambda rows: datasets.DatasetDict(test=datasets.Dataset.from_list(rows)),
    "streamed": lambda rows: datasets.Dataset.from_list(rows).to_iterable_dataset(),
    "columns": lambda rows: {column: [row[column] for row in rows] for column in rows[0]},
    "generator": iter,
}


@pytest.mark.parametrize("name", SAVERS)
def test_files(name, tmp_path):
    for rows in PLAIN, CHATS, CHATS[:1]:
        SAVERS[name](rows, tmp_path / name)
        assert examples(tmp_path / name) == examples(rows)


@pytest.mark.parametrize("name", HOLDERS)
def test_objects(name):
    for rows in PLAIN, CHATS:
        assert examples(HOLDERS[name](rows)) == examples(rows)


def test_other_names_for_columns_and_speakers():
    expected = examples([{"prompt": "Sum?", "completion": "42"}])
    columns = {"prompt": "question", "completion": "label"}
    assert examples([{"question": "Sum?", "label": 42, "prompt": "unused"}], columns=columns) == expected
    assert examples([{"prompt": "Sum?", "expected": "42", "text": "Sum? 42"}]) == expected
    shared = [{"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Yo"}]}]
    assert examples(shared) == examples([[user("Hi"), assistant("Yo"), user("Bye")]])
    assert expected[0].answer == "42"


def test_an_answer_in_json_stays_text():
    answer = '[{"value": 1, "unit": "m"}]'
    assert examples([{"prompt": "Length?", "completion": answer}])[0].answer == answer


def test_a_datasets_names_for_its_classes():
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["sad", "glad"]))
    (example,) = examples(datasets.Dataset.from_list([{"text": "Hi", "label": 1}], features))
    assert (example.answer, example.label) == ("glad", 1)


def test_every_bad_row_is_named(engine, tmp_path):
    bad = {
        '{"prompt": "Hi"': "not JSON",
        '{"prompt": "Hi", "completion": null, "text": "Hi"}': "completion is empty",
        '{"prompt": "Hi", "completion": {"a": 1}}': "must be text or a list of messages",
        '{"prompt": "Hi", "completion": "No", "label": false}': "an answer to avoid",
        '{"text": "Hi", "labels": null}': "label is empty",
        '{"chosen": "Yes", "rejected": "No"}': "no prompt",
        '{"question": "Hi"}': "columns are 'question'",
        '"Hi"': "must be an object",
        json.dumps({"messages": [user("Hi")]}): "no turn of the assistant",
        json.dumps({"messages": [{"role": "robot", "content": "Hi"}, assistant("Yo")]}): "role must be one of",
        json.dumps({"prompt": "x" * 2000, "completion": "y"}): "the engine takes 1,024",
    }
    path = tmp_path / "rows.jsonl"
    path.write_text(lines(PLAIN[:1]) + "\n" + "\n".join(bad))
    with pytest.raises(LorakitError, match="has 9 rows that cannot be scored:\n  line 3: It is not JSON"):
        engine.evaluate(path)
    assert engine.stats()["steps"] == 0

    report = engine.evaluate(path, "plain", skip_bad_rows=True)
    assert report.summary() == engine.evaluate(PLAIN[:1], "plain").summary()
    for line, (row, cause) in enumerate(zip(report.skipped, bad.values(), strict=True), 3):
        assert row["place"] == f"line {line}"
        assert cause in row["reason"]
    assert "Left out: 11 rows" in str(report)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", b"question;answer\nHi;Yo\n", "columns are 'question', 'answer'.*--column prompt=question"),
        ("a.csv", b'prompt,completion\n"Two\nlines",a\nHi, you,Yo\n', "line 4: It has 3 cells"),
        ("a.csv", b"prompt,completion\na,b\nHi\n", "line 3: Its completion is empty"),
        ("a.csv", b'prompt,completion\na,b\n"Hi,Yo\nc,d\n', "line 3: the quotes do not pair up"),
        ("a.csv", "prompt,completion\na,b\nGröße,1\n".encode("cp1252"), "line 3: .*wrong encoding"),
        ("a.csv", b"prompt,completion,Prompt\na,b,c\n", "2 columns named 'prompt'"),
        ("a.csv", b"prompt,completion\n", "has no rows"),
        ("a.jsonl", b"\n", "has no rows"),
        ("a.json", b'[{"text": "Hi"}, {"text": []}]', "item 2"),
        ("a.parquet", b"PAR1", "as Parquet"),
        ("a.xlsx", b"PK", "Give a JSON Lines"),
    ],
)
def test_a_bad_file_names_its_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(LorakitError, match=cause):
        examples(tmp_path / name)


def test_bad_objects_and_options():
    split = datasets.Dataset.from_list(PLAIN)
    gap = pandas.DataFrame([PLAIN[0], {"prompt": "Hi"}], index=["a", "b"])
    for data, options, cause in [
        (datasets.DatasetDict(train=split, test=split), {}, "splits train, test"),
        (gap, {}, "row b: Its completion is empty"),
        (None, {}, "not a NoneType"),
        ({"prompt": ["a", "b"], "completion": ["c"]}, {}, "differ in length"),
        (PLAIN, {"columns": {"question": "prompt"}}, "meaning first"),
        (PLAIN, {"columns": {"prompt": "question"}}, "no column 'question'"),
        (PLAIN, {"rank_by": "prefers_chosen"}, "needs rows with chosen"),
        (PLAIN, {"max_token": 1}, "Did you mean 'max_tokens'"),
    ]:
        with pytest.raises(LorakitError, match=cause):
            examples(data, **options)


def test_rows_that_outgrow_memory_come_back_whole():
    rows = [{"prompt": f"{index}" * 100_000, "completion": "Yes"} for index in range(30)]
    spool = make_plan(rows, None, {}).dataset.rows
    pairs = list(zip(spool, spool, strict=True))  # two readers at once
    assert [first.example.prompt for first, _ in pairs] == [row["prompt"] for row in rows]
    assert all(first == second for first, second in pairs)
