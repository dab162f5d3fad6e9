import errno
import io
import json
from pathlib import Path

import pytest
import tiny
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from rich.console import Console

from lorakit import LorakitError, Trace

VERSION_1 = Path(__file__).parents[1] / "formats" / "version-1" / "trace.jsonl"
LINES = VERSION_1.read_text().splitlines(keepends=True)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "trace.jsonl"


def edited(number, **changes):
    return "".join([*LINES[: number - 1], json.dumps(json.loads(LINES[number - 1]) | changes) + "\n", *LINES[number:]])


def first_line_of(kind):
    return next(number for number, line in enumerate(LINES, start=1) if json.loads(line).get("kind") == kind)


def test_each_event_is_in_the_file_before_the_next_step(engine, path):
    agreed = []
    with engine.trace(path) as trace, engine.on("*", lambda event: agreed.append(Trace.open(path).events[-1] == event)):
        engine.generate(tiny.TEXT, max_tokens=3, ignore_eos=True)
    assert agreed == [True] * 5
    assert Trace.open(path).events == trace.events


def test_a_file_that_a_crash_cut_short_gives_its_whole_lines(path):
    path.write_text("".join(LINES)[:-20])
    trace = Trace.open(path)
    assert trace.events == Trace.open(VERSION_1).events[:-1]
    assert "ends in the middle of a line" in trace.notes[0]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ('{"prompt": "Hello"}\n', "is not a lorakit trace"),
        (edited(1, version=4), "has trace format 4, and this lorakit reads up to 3. Upgrade"),
        (edited(1, version="one"), "damaged at line 1"),
        (LINES[0][:40], r"damaged at line 1 \(it is not JSON"),
        ("".join([*LINES[:3], "\0\0\0\n", *LINES[3:]]), r"damaged at line 4 \(it is not JSON\). Delete that line"),
        ("".join([LINES[0], "[1]\n"]), "line 2 .it is not a JSON object"),
        (edited(first_line_of("decode"), step="x"), r"damaged at line \d+ \(step: "),
        (edited(first_line_of("decode"), time=float("nan")), "time is out of range"),
    ],
    ids=lambda value: value[:12],
)
def test_a_damaged_or_newer_file_gets_a_clear_message(path, content, message):
    path.write_text(content)
    with pytest.raises(LorakitError, match=message):
        Trace.open(path)


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data())
def test_any_wrong_value_is_refused_or_can_be_drawn_and_explained(path, data):
    number = data.draw(
        st.sampled_from([1, *map(first_line_of, ("admit", "prefill", "draft", "preempt", "evict", "finish"))])
    )
    name = data.draw(st.sampled_from(sorted(json.loads(LINES[number - 1]))))
    value = data.draw(st.sampled_from([None, 0, -1, -1e17, 1e17, "", "nan", "1e400", "\ud800", [], [-1], {}, True]))
    path.write_text(edited(number, **{name: value}))
    try:
        trace = Trace.open(path)
    except LorakitError as error:
        refusal = str(error)
    else:
        trace.save_html(path.with_suffix(".html"))
        trace.save_chrome(path.with_suffix(".json"))
        Console(file=io.StringIO()).print(trace)
        refusal = None
    assert refusal is None or refusal.startswith(str(path))


def test_new_fields_and_kinds_need_no_new_version(path):
    path.write_text(edited(first_line_of("admit"), mood="calm") + '{"kind": "dream"}\n')
    trace = Trace.open(path)
    assert trace.events == Trace.open(VERSION_1).events
    assert "Skipped 1 event of the kind 'dream'" in trace.notes[0]


def test_only_an_older_trace_is_overwritten(engine, path):
    path.write_text("A thesis")
    with pytest.raises(LorakitError, match="exists and is not a trace"):
        engine.trace(path)
    assert path.read_text() == "A thesis"
    path.write_text("".join(LINES))
    engine.trace(path).close()
    assert Trace.open(path).events == []


OTHER_FILES = {
    "weights": b"\x10\0\0\0\0\0\0\0{}",
    "answers": b'{"prompt": "lorakit-trace", "text": "A format"}\n',
    "a page": b'<!doctype html>\n<html lang="en"><head><title>Trace of an idea</title>',
    "a profile": b'{"traceEvents": [{"ph": "X", "name": "aten::mm"}]}',
}


@pytest.mark.parametrize("method", ["save", "save_html", "save_chrome"])
def test_saving_replaces_a_file_of_its_own_kind_and_no_other(tmp_path, method):
    trace = Trace.open(VERSION_1)
    contents = dict(OTHER_FILES)
    for each in ("save", "save_html", "save_chrome"):
        getattr(trace, each)(tmp_path / each)
        contents[each] = (tmp_path / each).read_bytes()
    own = contents.pop(method)

    save = getattr(Trace.open(VERSION_1, max_events=3), method)
    (tmp_path / "link").symlink_to(tmp_path / "other")
    for content in contents.values():
        (tmp_path / "other").write_bytes(content)
        for name in ("other", "link"):
            with pytest.raises(LorakitError, match="so it is left alone"):
                save(tmp_path / name)
        assert (tmp_path / "other").read_bytes() == content
    save(tmp_path / method)
    assert 0 < len((tmp_path / method).read_bytes()) < len(own)


def test_a_trace_is_not_saved_over_its_own_file(engine, path):
    with engine.trace(path, max_events=1) as trace:
        engine.generate("Hello", max_tokens=1)
    for save in (trace.save, trace.save_html, Trace.open(path).save_chrome):
        with pytest.raises(LorakitError, match="own file"):
            save(path)
    assert len(Trace.open(path).events) == 3


def test_paths_that_cannot_be_used(engine, tmp_path):
    for unusable in (tmp_path, tmp_path / "missing" / "trace.jsonl"):
        with pytest.raises(LorakitError, match="Cannot write"):
            engine.trace(unusable)
        with pytest.raises(LorakitError, match="Cannot read"):
            Trace.open(unusable)


def test_a_full_disk_is_reported_once_and_the_trace_goes_on_in_memory(engine, path, monkeypatch, caplog):
    def refuse(text):
        raise OSError(errno.ENOSPC, "No space left on device")

    with engine.trace(path) as trace:
        monkeypatch.setattr(trace._writer._file, "write", refuse)
        engine.generate("Hello", max_tokens=3, ignore_eos=True)
    assert (len(trace.events), len(caplog.records)) == (5, 1)
    assert "No space left on device. The file ends at step 0" in trace.notes[0]
