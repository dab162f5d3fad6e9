"""Rows of datasets as the input of `generate`."""

import json

import pytest

from lorakit import LorakitError
from lorakit.base.json_rows import read_rows
from lorakit.cli.generate.rows import parse_row

ASK = {"role": "user", "content": "Spam?"}
YES = {"role": "assistant", "content": "Yes."}
CALL = {"type": "function", "function": {"name": "clock", "arguments": {}}}
PADDING = {"tool_calls": None, "name": None}


def parsed(row):
    return parse_row(row, {}, raw=False)


def test_the_right_answer_is_kept_from_the_model_in_every_shape_of_row(run, engine, model):
    in_parts = YES | {"content": [{"type": "text", "text": "Yes.", "image": None}]}
    rows = [
        {"messages": [ASK, YES]},
        {"messages": [ASK | PADDING, YES | PADDING], "prompt": None, "completion": None, "tools": None},
        {"messages": [ASK, in_parts]},
        {"messages": json.dumps([ASK, YES])},
        {"messages": [ASK, YES], "completion": "Yes."},
        {"prompt": [ASK, YES]},
        {"prompt": [ASK], "completion": [YES]},
        {"prompt": "Spam?", "completion": "Yes."},
        {"prompt": "Spam?", "expected": "Yes."},
        {"conversations": [{"from": "human", "value": "Spam?"}, {"from": "gpt", "value": "Yes."}]},
    ]
    text = json.dumps([row | {"label": 1} for row in rows], indent=2)
    result = run("generate", "--model", model, "--input", "-", "--max-tokens", 1, "--prompt-logprobs", stdin=text)
    prompt = engine.chat([ASK], max_tokens=1).prompt_token_ids
    assert [
        (record["line"], record["prompt_token_ids"], record["expected"], record["extra"])
        for record in map(json.loads, result.out.splitlines())
    ] == [(number, prompt, "Yes.", {"label": 1}) for number in range(1, len(rows) + 1)]
    assert ("the model: label." in result.err, "pass --raw" in result.err) == (True, True)


def test_a_failed_line_keeps_what_scoring_needs(run, model, adapters):
    row = {"id": 7, "messages": [ASK, YES], "model": "wide"}
    flags = "--model", model, "--adapter-dir", adapters["wide"].parent, "--input", "-"
    record = json.loads(run("generate", *flags, stdin=json.dumps(row)).out)
    assert 'Write "adapter": "wide"' in record["error"]
    assert (record["id"], record["expected"], record["extra"]) == (7, "Yes.", {"model": "wide"})


def test_earlier_answers_stay_in_the_prompt():
    row = parsed({"messages": [ASK, YES, ASK, YES | {"content": "No."}], "prompt": "Spam?"})
    assert (row.prompt, row.copied) == ([ASK, YES, ASK], {"expected": "No.", "extra": {"prompt": "Spam?"}})
    assert parsed([ASK, YES, ASK]).copied == {}


def test_an_expected_call_is_held_back_too():
    calling = {"role": "assistant", "content": None, "tool_calls": [CALL]}
    expected = {"expected": "", "expected_tool_calls": [CALL]}
    assert parsed({"messages": [ASK, calling]}).copied == expected
    completion = [calling, {"role": "tool", "content": "9:00"}, YES]
    row = parsed({"prompt": [ASK], "completion": completion})
    assert (row.prompt, row.copied) == ([ASK], expected | {"extra": {"completion": completion}})


def test_tools_and_images_as_datasets_saves_them():
    hour = {"type": "integer", "default": None}
    tool = {"function": {"name": "clock", "parameters": {"properties": {"hour": hour}}}}
    padded = {"function": {"name": "clock", "parameters": {"properties": {"hour": hour | {"enum": None}, "x": None}}}}
    for tools in ([padded], json.dumps([tool])):
        assert parsed({"prompt": "Hi", "tools": tools}).settings == {"tools": [tool]}
    image = {"bytes": None, "path": "a.png"}
    for column in ({"images": [image]}, {"image": image}):
        assert parsed({"prompt": "Hi", **column}).settings == {"images": ["a.png"]}


def test_ordinary_columns_are_extra():
    names = "label topic step source post num_tokens prompt_id image_id chosen rejected text category score self"
    columns = dict.fromkeys(names.split(), 1)
    row = parsed({"prompt": "Hi", **columns})
    assert (row.error, row.settings, row.copied) == (None, {}, {"extra": columns})


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"temprature": 1}, "mean 'temperature'"),
        ({"Top-P": 1}, "mean 'top_p'"),
        ({"sede": 1}, "mean 'seed'"),
        ({"adaptor": "sql"}, "mean 'adapter'"),
        ({"max_new_tokens": 1}, "mean 'max_tokens'"),
        ({"system_prompt": "Be brief."}, "mean 'system'"),
        ({"enable_thinking": False}, "mean 'chat_template_kwargs'"),
        ({"messages": [ASK]}, "they differ"),
        ({"prompt": None, "instruction": "Hi"}, "This one has 'instruction'"),
    ],
)
def test_a_row_that_might_be_misread_is_refused(row, message):
    assert message in parsed({"prompt": "Hi"} | row).error


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_rows_may_be_lines_arrays_or_indented(tmp_path, encoding):
    rows = [{"prompt": "Tromsø"}, {"prompt": [5, 6]}, "Three"]
    texts = [
        "\n".join(json.dumps(row, ensure_ascii=False) for row in rows),
        "\n".join(json.dumps(row, indent=2) for row in rows),
        json.dumps(rows, ensure_ascii=False),
        json.dumps(rows, indent=2),
        json.dumps(rows[:2]) + json.dumps(rows[2:]),
    ]
    for text in texts:
        (tmp_path / "rows").write_text(text, encoding, newline="\r\n")
        assert read_rows(tmp_path / "rows") == dict(enumerate(rows, 1))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'[\n {"prompt": "One"},\n {"prompt": "Two"},\n]', "not valid JSON.*line [34]"),
        (b'{\n "prompt": "One"\n "stop": [\n  "END"\n ]\n}', "not valid JSON.*line 3"),
        (b"PAR1\x15\x04\x15\0\0\n\x01", "Parquet"),
        ('"Cut"'.encode("utf-16")[:-1], "not UTF-8 or UTF-16"),
    ],
)
def test_a_file_that_has_no_rows_to_tell_apart_is_refused_whole(tmp_path, content, message):
    (tmp_path / "rows").write_bytes(content)
    with pytest.raises(LorakitError, match=message):
        read_rows(tmp_path / "rows")
