"""Files that the first release wrote. Every later one must open them whole, so they are never written again."""

import base64
import io
import json
from collections import defaultdict
from dataclasses import fields, replace
from pathlib import Path
from typing import Literal, get_args, get_origin

import pytest
from PIL import Image
from typer.testing import CliRunner

from lorakit import Engine, Trace
from lorakit.base.events import EVENT_TYPES
from lorakit.cli.main import app
from lorakit.cli.repl.chat_file import read_chat, save_chat
from lorakit.cli.repl.settings import DEFAULTS
from lorakit.tracing.redaction import RedactedAdmitEvent, RedactedFinishEvent

KEPT = Path(__file__).with_name("version-1")
TRACES = ["trace", "trace-no-text", "trace-images", "trace-images-no-text", "trace-tiles", "trace-partial"]


def records(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def holds(whole, part):
    """A later version may add fields."""
    return {name: whole[name] for name in part} == part


@pytest.fixture(scope="module")
def kept_engine():
    with Engine(KEPT / "base", device="cpu", adapter_dir=KEPT / "converted") as engine:
        yield engine


def test_the_kept_traces_have_every_kind_field_and_choice():
    """If this fails, events have gained something: keep a new folder of files that have it."""
    seen = defaultdict(list)
    for path in Path(__file__).parent.glob("*/trace*.jsonl"):
        for record in records(path):
            for name, value in record.items():
                seen[record.get("kind"), name].append(value)
    for shape in [*EVENT_TYPES.values(), RedactedAdmitEvent, RedactedFinishEvent]:
        for field in fields(shape):
            if field.name == "public_error":  # which is never stored
                continue
            values = seen[shape.kind, field.name]
            assert any(values), field.name
            if field.type is bool or get_origin(field.type) is Literal:
                assert set(values) == set(get_args(field.type) or (True, False)), field.name


@pytest.mark.parametrize("name", TRACES)
def test_a_trace_opens_whole_and_loses_nothing_when_saved_again(name, tmp_path):
    trace, stored = Trace.open(KEPT / f"{name}.jsonl"), records(KEPT / f"{name}.jsonl")
    events = [record for record in stored if "kind" in record]
    assert all(holds(*pair) for pair in zip(json.loads(json.dumps(trace.rows())), events, strict=True))
    trace.save(tmp_path / "again")
    del stored[0]["version"]
    assert all(holds(*pair) for pair in zip(records(tmp_path / "again"), stored, strict=True))
    trace.save_html(tmp_path / "page")
    trace.save_chrome(tmp_path / "chrome")
    for request in {event.request_id[:8] for event in trace.events if event.kind == "finish"}:
        assert request in (tmp_path / "page").read_text("utf-8")
        assert request in (tmp_path / "chrome").read_text("utf-8")


STORIES = {
    2: ["'1*one + 0.5*two'", "prompt_logprobs"],
    3: ["for 5 new tokens", "(ngram): 3 of 3 drafted"],
    5: ["preempted at step 7", "17 tokens to resume"],
    6: ["for 59 new tokens", "'stop'", "11 of 204 drafted"],
    7: ["'error'", "NaN or infinite"],
    8: ["'cancelled'"],
}
IMAGE_STORIES = {
    0: ["1 tile encoded"],
    1: ["1 tile within the prefix hit", "16 of 30"],
    2: ["1 tile from the image cache"],
    3: ["from token 3 on depends on another image"],
    4: ["evicted at step 3"],
}
EXPLANATIONS = {
    "trace": STORIES | {1: ["16 of 69", "at token 29", "' lazy dog and the' then ' cat."]},
    "trace-no-text": STORIES | {1: ["16 of 69", "between tokens 16 and 31"]},
    "trace-images": IMAGE_STORIES,
    "trace-images-no-text": IMAGE_STORIES,
    "trace-tiles": {0: ["5 tiles encoded"]},
    "trace-partial": {0: ["2 tiles encoded", "cross-attention encoded", "Prefix caching is off"]},
}


@pytest.mark.parametrize("name", TRACES)
def test_a_trace_still_explains_its_requests(name):
    trace = Trace.open(KEPT / f"{name}.jsonl")
    requests = [event.request_id for event in trace.events if event.kind == "finish"]
    for index, facts in EXPLANATIONS[name].items():
        for fact in facts:
            assert fact in trace.explain(requests[index])
    assert (trace.dropped, len(trace.notes)) == ((3, 1) if name == "trace-partial" else (0, 0))


def test_a_chat_opens_whole_and_loses_nothing_when_saved_again(tmp_path):
    chat, model = read_chat(KEPT / "chat.json")
    stored = json.loads((KEPT / "chat.json").read_bytes())
    assert (model, chat.adapter, chat.system, chat.settings) == ("tiled", "photos", "Be brief.", stored["settings"])
    turns = [(turn.question, turn.answer, turn.adapter, len(turn.images)) for turn in chat.turns]
    assert turns == [("Tromsø?", '"Fjord"', "photos", 2), ("Thanks 🙂", '"不客气"', None, 0)]
    images = [Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))) for url in chat.turns[0].images]
    assert [(image.format, image.size) for image in images] == [("PNG", (8, 6)), ("JPEG", (4, 4))]
    save_chat(tmp_path / "again", chat, model)
    del stored["version"]
    assert holds(json.loads((tmp_path / "again").read_bytes()), stored)


def test_a_chat_needs_version_2_for_just_the_settings_that_version_1_lacks(tmp_path):
    chat, model = read_chat(KEPT / "chat.json")
    first_settings = set(chat.settings)
    for name, value in DEFAULTS.items():
        save_chat(tmp_path / name, replace(chat, settings={name: value}), model)
        assert json.loads((tmp_path / name).read_bytes())["version"] == (1 if name in first_settings else 2)


def test_the_kept_chats_have_every_setting():
    paths = Path(__file__).parent.glob("*/chat*.json")
    assert {name for path in paths for name in read_chat(path)[0].settings} == set(DEFAULTS)


@pytest.mark.parametrize("name", ["pickle", "run", "mlx"])
def test_a_converted_adapter_gives_the_answer_that_peft_gave(kept_engine, name):
    expected = json.loads((KEPT / "converted" / "answers.json").read_bytes())[name]
    tuned, base = (
        kept_engine.generate("The lazy dog", adapter=each, max_tokens=4, logprobs=True) for each in (name, None)
    )
    assert tuned.token_ids == expected["token_ids"]
    assert tuned.logprobs == pytest.approx(expected["logprobs"], abs=1e-4)
    assert base.logprobs != pytest.approx(expected["logprobs"], abs=0.05)
    assert (kept_engine.render("Hi", adapter=name) == "Q: Hi A:") == (name == "pickle")


def test_a_file_of_requests_gets_the_same_answers():
    flags = ["--model", KEPT / "base", "--adapter-dir", KEPT / "converted", "--device", "cpu", "--max-tokens", 3]
    result = CliRunner().invoke(app, ["generate", *map(str, flags), "--input", str(KEPT / "requests.jsonl")])
    assert result.exit_code == 1
    answers = [json.loads(line) for line in result.stdout.splitlines()]
    for answer, kept in zip(answers, records(KEPT / "answers.jsonl"), strict=True):
        assert answer.keys() >= kept.keys()
        assert leaves(answer, kept) == pytest.approx(leaves(kept, kept), abs=1e-4)
    assert json.loads(answers[3]["tool_calls"][0]["function"]["arguments"]) == {}


def leaves(answer, kept):
    """What `kept` has that is the same in every run. A call's white space is the grammar's choice."""
    varying = {"first_token_seconds", "total_seconds", "cached_tokens", "error"}
    if "tool_calls" in kept:
        return [answer["finish_reason"], answer["prompt_tokens"], answer["tool_calls"][0]["function"]["name"]]
    return list(flattened({name: answer[name] for name in kept if name not in varying}))


def flattened(value):
    if isinstance(value, dict | list | tuple):
        for part in value.items() if isinstance(value, dict) else value:
            yield from flattened(part)
    else:
        yield value
