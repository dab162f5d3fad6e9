"""The settings for templates and answers as flags, in files and in the chat, and the ways to name an adapter."""

import json
import shutil

import pytest
import tiny

from lorakit.cli.generate.rows import parse_row
from lorakit.cli.repl.comparing import split_names

ASK = {"role": "user", "content": "Spam?"}
BEGUN = {"role": "assistant", "content": "It is"}
DRAWN = {"temperature": 1.0, "seed": 4, "max_tokens": 4, "regex": "[a-z]{4}"}
DRAWN_FLAGS = [f"--{name.replace('_', '-')}={value}" for name, value in DRAWN.items()]


@pytest.fixture
def templated(model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "templated")
    (folder / "chat_template.jinja").write_text("{{ persona }}{{ mood }}" + tiny.TEMPLATE)
    return folder


@pytest.fixture(params=["own engine", "server"])
def chat(request, run, templated, make_engine):
    def chat(*script, flags=()):
        source = [templated] if request.param == "own engine" else ["--url", make_engine(templated).serve(port=0).url]
        result = run("chat", *source, *flags, stdin="\n".join(script))
        assert result.code == 0, result.err
        return result.out

    return chat


def lines_of(result):
    return [json.loads(line) for line in result.out.splitlines()]


def test_flags_give_several_answers_within_a_constraint(run, engine, model):
    expected = [answer.text for answer in engine.chat("Hi", n=3, **DRAWN)]
    assert run("generate", "Hi", "--model", model, "--n", 3, *DRAWN_FLAGS).out.splitlines() == expected
    for flags in (["--choice", "yes", "--choice", "no"], ["--choice", '["yes", "no"]']):
        assert run("generate", "Hi", "--model", model, *flags).out in ("yes\n", "no\n")


def test_a_rows_settings_join_those_of_the_flags(run, make_engine, templated, tmp_path):
    rows = [
        {"messages": [ASK, BEGUN], "chat_template_kwargs": {"persona": None, "mood": "Glad."}},
        {"messages": [ASK, BEGUN], "continue_final_message": True, "adapter": "base"},
        {"prompt": [ASK, BEGUN], "completion": [{"role": "assistant", "content": " spam."}]},
        {"messages": [ASK, BEGUN], "add_generation_prompt": True},
        {"prompt": "Hi", "n": 2, "choices": ["a", "b"], **DRAWN},
    ]
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    command = ["generate", "--model", templated, "--input", "in.jsonl", "--output", "out.jsonl", "--max-tokens", 1]
    command += ["--prompt-logprobs", "--chat-template-kwargs"]
    assert run(*command, '{"persona": "A cat."}').code == 0
    lines = [json.loads(line) for line in (tmp_path / "out.jsonl").read_text().splitlines()]

    engine = make_engine(templated, chat_template_kwargs={"persona": "A cat."})
    asked = "<s>user\nSpam?</s><s>assistant\n"
    assert [(engine.tokenizer.decode(line["prompt_token_ids"]), line.get("expected")) for line in lines[:4]] == [
        (f"A cat.Glad.{asked}", "It is"),
        (f"A cat.{asked}It is", None),
        (f"A cat.{asked}It is", " spam."),
        (f"A cat.{asked}It is</s><s>assistant\n", None),
    ]
    expected = [answer.text for answer in engine.chat("Hi", n=2, **DRAWN)]
    assert [answer["text"] for answer in lines[4]["answers"]] == expected
    assert (lines[4]["text"], lines[4]["extra"]) == (expected[0], {"choices": ["a", "b"]})

    assert "answers to 5 of" in run(*command, '{"persona": "A cat."}').err
    assert "made with other settings" in run(*command, '{"persona": "A dog."}').err


def test_a_flag_for_the_prompts_end_yields_to_the_row():
    shared = {"continue_final_message": True}
    assert parse_row([ASK, BEGUN], shared, raw=False).prompt == [ASK, BEGUN]
    assert parse_row({"messages": [ASK, BEGUN], "continue_final_message": False}, shared, raw=False).prompt == [ASK]
    assert parse_row("Hi", shared, raw=True).settings == {}


def test_the_chat_shows_its_prompt(chat):
    script = ["/prompt Hi", '/set chat_template_kwargs {"mood": "Glad."}', '/set choice ["Yes"]', "Spam?", "/prompt"]
    shown = chat(*script, flags=["--chat-template-kwargs", '{"persona": "A cat."}'])
    assert shown == "A cat.<s>user\nHi</s><s>assistant\n\nYes\nGlad.<s>user\nSpam?</s><s>assistant\n\n"


def test_the_chat_gives_several_answers_and_goes_on_with_the_last(chat, make_engine, templated):
    engine = make_engine(templated)
    first, second = (answer.text for answer in engine.chat("Spam?", n=2, **DRAWN))
    free = DRAWN | {"regex": None}
    longer = second + engine.chat([ASK, BEGUN | {"content": second}], continue_final_message=True, **free).text
    begun = "It is" + engine.chat([ASK, BEGUN], continue_final_message=True, **DRAWN).text
    script = [*(f"/set {name} {value}" for name, value in DRAWN.items()), "Spam?", "/set n default"]
    script += ["/set regex default", "/continue", f"/set regex {DRAWN['regex']}", "/continue It is"]
    assert chat(*script, flags=["--n", 2]) == f"{first}\n{second}\n{longer}\n{begun}\n"


def test_the_chat_starts_on_a_folder_a_name_or_the_base(run, model, adapters):
    folder = ["--model", model, "--adapter-dir", adapters["wide"].parent]
    starts = [
        ([adapters["wide"]], "* wide"),
        ([f"mine={adapters['wide']}"], "* mine"),
        (["wide", *folder], "* wide"),
        ([model, "--adapter", adapters["plain"]], "* plain"),
        (["base", "--adapter", adapters["wide"]], "* base"),
    ]
    for arguments, marked in starts:
        assert marked in run("chat", *arguments, stdin="/adapter").err


@pytest.mark.filterwarnings("ignore:That is an adapter")
def test_the_flag_base_names_the_base_unless_an_adapter_has_that_name(run, adapters, tmp_path):
    command = ["generate", "Hi", "--model", adapters["wide"], "--adapter", "base", "--logprobs", "--max-tokens", 1]
    assert lines_of(run(*command))[0]["adapter"] is None
    shutil.copytree(adapters["plain"], tmp_path / "adapters" / "base")
    assert lines_of(run(*command))[0]["adapter"] == "base"


@pytest.mark.parametrize(
    ("argument", "hint"),
    [
        ("sql pirate", "/load it first"),
        ("pirate Who are you?", "/load it first"),
        ("pirate sql who are you?", "/load it first"),
        ("sql, run-3 who are you?", "/load it first"),
        ("sqll who are you?", "Did you mean 'sql'?"),
        ("sql who are you?", ""),
        ("am I right?", ""),
        ("Name Paris", ""),
    ],
)
def test_compare_says_when_a_word_looks_like_an_adapter(capsys, argument, hint):
    adapters, question = split_names(argument, ["sql"])
    assert argument.endswith(question)
    assert adapters == (["sql"] if argument.startswith(("sql ", "sql,")) else [])
    said = capsys.readouterr().err
    assert hint in said if hint else not said


def test_compare_refuses_a_folder_that_is_not_loaded(run, model, adapters):
    result = run("chat", model, stdin=f"/compare {adapters['wide']} Hi")
    assert f"not loaded. Load it first: /load {adapters['wide']}" in result.err


def test_the_chat_refuses_what_would_mislead(run, model, scratch_adapter):
    script = [
        '/set choice ["yes", "no"]',
        "Spam?",
        "/continue",
        "/reload base",
        f"/compare {scratch_adapter}",
        f"/load base={scratch_adapter}",
        "/adapter",
    ]
    result = run("chat", scratch_adapter, "--model", model, stdin="\n".join(script))
    assert result.out in ("yes\n", "no\n")
    for words in ("choice would start afresh", "'base' is the base model", "Did you mean 'scratch'", "  none\n* base"):
        assert words in result.err
