"""What `generate --output` does with a file that exists."""

import fcntl
import json
import shutil
import signal
from pathlib import Path

import pytest
import tiny
from tiny_vision import picture

VERSION_1 = Path(__file__).parents[1] / "formats" / "version-1"
ROWS = [{"id": number, "prompt": f"Question {number}"} for number in range(1, 5)]
IN, OUT = Path("in.jsonl"), Path("out.jsonl")


@pytest.fixture
def generate(run, model, scratch_adapter):
    write_rows(ROWS)
    flags = "--model", model, "--adapter", scratch_adapter, "--max-tokens", 2, "--input", IN, "--output", OUT
    return lambda *more: run("generate", *flags, *more)


@pytest.fixture
def finished(generate):
    """The lines of a whole run. Each holds its times, so one that was made again differs."""
    assert generate().code == 0
    return lines()


def write_rows(rows):
    IN.write_text("".join(json.dumps(row) + "\n" for row in rows))


def lines():
    return OUT.read_bytes().splitlines(keepends=True)


def answers(lines):
    return [(record["line"], record["token_ids"]) for record in map(json.loads, lines)]


def refusal(generate, *flags):
    before = OUT.read_bytes()
    result = generate(*flags)
    assert (result.code, OUT.read_bytes()) == (1, before)
    return result.err


def test_only_what_is_missing_is_answered(generate, finished):
    one, two, three, four = finished
    cases = [
        (one + two + three + four, finished),
        (one + two, [one, two]),
        (one + two.rstrip(), [one, two]),
        (one + two + three[:60], [one, two]),
        (one + two[:4], [one]),
        (one + two[:60] + b"\0" * 99, [one]),
        (one[:60], []),
        (one[:3], []),
        (four + b"\n" + two + two, [two, four]),
        ((one + three).decode().replace("\n", "\r\n").encode("utf-16"), [one, three]),
    ]
    for stored, kept in cases:
        OUT.write_bytes(stored)
        assert generate().code == 0, stored
        assert answers(lines()) == answers(finished)
        assert [line for line in lines() if line in finished] == kept
    assert sorted(path.name for path in Path().iterdir()) == ["in.jsonl", "out.jsonl", "scratch"]


def test_a_run_that_ctrl_c_ended_goes_on(generate, before_forward, monkeypatch):
    signals = [signal.SIGINT]
    monkeypatch.setattr("lorakit.cli.generate.answering._LINES_IN_FLIGHT", 1)
    before_forward(lambda batch: signals and len(lines()) == 2 and signal.raise_signal(signals.pop()))
    assert generate().code == 130
    begun = lines()
    assert 2 <= len(begun) < 4
    assert generate().code == 0
    assert (lines()[: len(begun)], [number for number, _ in answers(lines())]) == (begun, [1, 2, 3, 4])


def test_failed_lines_are_asked_again_and_new_lines_are_added(generate):
    write_rows([ROWS[0], ROWS[1] | {"adapter": "missing"}, ROWS[2]])
    assert generate().code == 1
    one, _, three = lines()
    assert (generate().code, len(lines())) == (1, 3)
    write_rows(ROWS)
    assert generate().code == 0
    assert (lines()[::2], [number for number, _ in answers(lines())]) == ([one, three], [1, 2, 3, 4])


def test_names_speed_and_defaults_do_not_count(generate, finished, model):
    write_rows([dict(reversed(row.items())) for row in ROWS])
    moved = shutil.copytree(model, "moved")
    result = generate("--model", moved, "--temperature", 0, "--kv-cache-tokens", 512, "--speculative", "off")
    assert (result.code, lines()) == (0, finished)


def test_other_settings_or_input_are_refused_until_overwrite(generate, finished):
    for flags in (["--max-tokens", 3], ["--system", "Be brief"], ["--raw"], ["--logprobs"], ["--dtype", "bfloat16"]):
        assert "line 1 was made with other settings" in refusal(generate, *flags)
    write_rows(ROWS[:3])
    assert "line 4, which the input does not have" in refusal(generate)
    write_rows([ROWS[0], ROWS[1] | {"prompt": "Another"}, *ROWS[2:]])
    assert "line 2 is for another request" in refusal(generate)
    assert generate("--overwrite").code == 0
    assert (len(lines()), set(lines()) & set(finished)) == (4, set())


@pytest.mark.parametrize("change", ["weights", "alpha", "template"])
def test_a_changed_adapter_under_the_same_name_is_refused(generate, finished, adapters, scratch_adapter, change):
    if change == "weights":
        shutil.copytree(adapters["wide"], scratch_adapter, dirs_exist_ok=True)
    elif change == "alpha":
        tiny.edit_json(scratch_adapter / "adapter_config.json", lora_alpha=3)
    else:
        (scratch_adapter / "chat_template.jinja").write_text("Say {{ messages[0].content }}")
    assert "another adapter" in refusal(generate)


@pytest.mark.filterwarnings("ignore:.*whose weights differ")
def test_a_changed_model_in_the_same_folder_is_refused(generate, model, draft_model):
    shutil.copytree(model, "mine")
    assert generate("--model", "mine").code == 0
    shutil.copytree(draft_model, "mine", dirs_exist_ok=True)
    assert "another model" in refusal(generate, "--model", "mine")


def test_a_changed_image_under_the_same_name_is_refused(run, tiled):
    def generate():
        return run("generate", "--model", tiled.folder, "--max-tokens", 1, "--input", IN, "--output", OUT)

    question = [{"type": "image_url", "image_url": {"url": "b.png"}}, {"type": "text", "text": "Hi"}]
    write_rows([{"prompt": "Hi", "images": ["a.png"]}, {"messages": [{"role": "user", "content": question}]}])
    for name in ("a.png", "b.png"):
        picture(1).save(name)
    assert generate().code == 0
    for number, name in ((2, "b.png"), (1, "a.png")):
        picture(2).save(name)
        assert f"line {number} is for another request or image" in refusal(generate)


def test_answers_that_cannot_be_judged_are_refused_until_overwrite(generate, finished):
    one, two, *_ = finished
    cases = {
        "an older lorakit": (VERSION_1 / "answers.jsonl").read_bytes(),
        "Upgrade lorakit": one.replace(b'"version": 2', b'"version": 3'),
        "line 2 is not an answer": one + two[:60] + b"\n" + two,
        "two answers to line 1": one + one.replace(b'"text": "', b'"text": "Or '),
        "is not a file of answers": b"The answer to one prompt.\n",
    }
    for message, stored in cases.items():
        OUT.write_bytes(stored)
        assert message in refusal(generate, "--model", "./not-even-loaded")
        assert (generate("--overwrite").code, answers(lines())) == (0, answers(finished))


@pytest.mark.parametrize("work", [["Hello"], ["--input", IN]])
def test_not_even_overwrite_replaces_another_kind_of_file(run, adapters, work):
    write_rows(ROWS)
    others = [adapters["plain"] / name for name in ("adapter_model.safetensors", "adapter_config.json")]
    others += [VERSION_1 / name for name in ("trace.jsonl", "chat.json", "converted/answers.json")]
    for other in [*others, IN]:
        shutil.copy(other, OUT)
        assert "left alone" in refusal(run, "generate", *work, "--output", OUT, "--overwrite")


def test_the_input_is_not_replaced_under_another_name(generate, finished):
    Path("link").hardlink_to(OUT)
    assert "same file as --input" in refusal(generate, "--input", "link", "--overwrite")


@pytest.mark.parametrize("flags", [[], ["--logprobs"], ["--json-schema", '{"const": {}}']])
def test_one_answer_replaces_another_only_on_request(run, model, flags):
    command = "generate", "Hello", "--model", model, "--max-tokens", 4, "--output", OUT, *flags
    assert run(*command, "--logit-bias", '{"40": 100}').code == 0
    assert "--overwrite" in refusal(run, *command)
    OUT.write_bytes(OUT.read_bytes() + b"Older")
    assert (run(*command, "--overwrite").code, b"Older" in OUT.read_bytes()) == (0, False)


def test_a_file_that_another_run_is_writing_is_refused(generate, finished):
    with OUT.open("a") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "Another `lorakit generate`" in refusal(generate, "--overwrite")
