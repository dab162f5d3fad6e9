"""Thoughts in the commands and the views."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
from rich.console import Console
from scripting import script_answers

from lorakit.cli.repl.chat_file import read_chat

STORED = Path(__file__).parents[1] / "formats" / "version-2"
TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}\n{{ message.reasoning_content }}{{ message.content }}</s>"
    "{% endfor %}<s>assistant\n<think>\n"
)
THOUGHT = "Is <b>1</b> odd?"


@pytest.fixture
def thinker(model, tmp_path, monkeypatch):
    """A model that thinks `THOUGHT`, and then says "Yes"."""
    folder = shutil.copytree(model, tmp_path / "thinker")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    script = [*tiny.make_tokenizer().encode(f"{THOUGHT}\n</think>\n\nYes"), tiny.END]
    script_answers(monkeypatch, script)
    return folder


@pytest.mark.parametrize("on_server", [False, True])
def test_a_chat_dims_the_thought_sends_it_back_and_saves_it(run, thinker, make_engine, monkeypatch, on_server):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    source = ["--url", make_engine(thinker).serve(port=0).url] if on_server else ["--model", thinker]
    result = run("chat", *source, stdin="One\nTwo\n/save chat.json")
    assert result.out == "Yes\nYes\n"
    assert THOUGHT in result.err.replace("\x1b[0m\x1b[2m", "")
    assert "\x1b[2mI" in result.err

    saved = json.loads(Path("chat.json").read_text())
    assert saved["version"] == 2
    assert saved["messages"][1] == {"role": "assistant", "content": "Yes", "reasoning": THOUGHT, "adapter": None}
    conversation, _ = read_chat(Path("chat.json"))
    assert make_engine(thinker).render(conversation.messages("Three")).count(f"{THOUGHT}Yes") == 2
    assert THOUGHT in run("chat", *source, stdin="/compare base Hi").out.replace("\x1b[0m\x1b[2m", "")


@pytest.mark.parametrize("on_server", [False, True])
def test_a_chat_keeps_a_thought_that_was_cut_off_and_can_go_on_with_it(run, thinker, make_engine, on_server):
    source = ["--url", make_engine(thinker).serve(port=0).url] if on_server else ["--model", thinker]
    run("chat", *source, "--max-tokens", 2, stdin="One\nTwo\n/continue\n/save chat.json")
    conversation, _ = read_chat(Path("chat.json"))
    assert [(turn.reasoning, turn.answer) for turn in conversation.turns] == [("Is", ""), ("IsIs", "")]


def test_continue_keeps_the_thought_or_starts_one(run, thinker):
    run("chat", "--model", thinker, stdin="One\n/continue\n/save on.json\n/continue <think>So. \n/save new.json")
    (continued,) = read_chat(Path("on.json"))[0].turns
    assert continued.reasoning == THOUGHT
    assert continued.answer.startswith("YesIs")
    (started,) = read_chat(Path("new.json"))[0].turns
    assert (started.reasoning, started.answer) == (f"So.{THOUGHT}", "Yes")


def test_generate_keeps_the_thought_apart(run, thinker):
    result = run("generate", "--model", thinker, "One")
    assert (result.out, result.err) == ("Yes\n", f"{THOUGHT}\n\n")
    line = json.loads(run("generate", "--model", thinker, "--input", "-", stdin='"One"').out)
    assert (line["reasoning"], line["text"]) == (THOUGHT, "Yes")


def test_a_notebook_folds_the_thought(thinker, make_engine):
    engine = make_engine(thinker)
    for shown in (engine.chat("One"), engine.compare("One", adapters=[None])):
        before, _, after = shown._repr_html_().partition("</details>")
        assert "Is &lt;b&gt;1&lt;/b&gt; odd?" in before.partition("<details")[2]
        assert "Yes" in after
        segments = Console(width=200).render(shown)
        assert any(THOUGHT in segment.text and segment.style.dim for segment in segments)


def test_a_stored_chat_with_reasoning_opens_whole():
    stored = json.loads((STORED / "chat-reasoning.json").read_text())["messages"][1]
    (turn,) = read_chat(STORED / "chat-reasoning.json")[0].turns
    assert stored["reasoning"]
    assert (turn.reasoning, turn.answer) == (stored["reasoning"], stored["content"])
