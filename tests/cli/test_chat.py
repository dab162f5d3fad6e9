"""The REPL with its input and output piped. test_chat_terminal.py has it on a terminal."""

import json
import re
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import tiny

from lorakit import Request
from lorakit.engine.intake.intake import Intake
from lorakit.engine.speculation.draft_adapters import DraftAdapters

VERSION_1 = Path(__file__).with_name("fixtures") / "chat-version-1.json"
LETTER = tiny.make_tokenizer().convert_tokens_to_ids("Z")


@pytest.fixture(params=["own engine", "server"])
def chat(request, run, model, adapters, make_engine):
    """Runs a script of lines, on the base model, with three adapters to hand."""

    def chat(*script, flags=("--max-tokens", 5), **options):
        if request.param == "server":
            source = ["--url", make_engine(**options).serve(port=0).url]
        else:
            source = ["--model", model, "--adapter-dir", adapters["plain"].parent]
            source += [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
        result = run("chat", *source, *flags, stdin="\n".join(script))
        assert result.code == (1 if "Error: " in result.err else 0)
        return result

    return chat


@pytest.fixture
def sent(monkeypatch):
    """The contents of the messages of each conversation that an engine accepted."""
    conversations, prepare = [], Intake.prepare

    def record(self, messages, *more, **named):
        call = prepare(self, messages, *more, **named)
        if isinstance(messages, list) and len(messages) == 1 and isinstance(messages[0], Request):  # from a server
            messages = messages[0].prompt
        if isinstance(messages, list) and isinstance(messages[0], dict):
            conversations.append([message["content"] for message in messages])
        return call

    monkeypatch.setattr(Intake, "prepare", record)
    return conversations


def always_z(max_tokens=None):
    return ["--logit-bias", json.dumps({LETTER: 100}), *(["--max-tokens", max_tokens] if max_tokens else [])]


def saved(name):
    return json.loads(Path(name).read_bytes())


def test_a_session_keeps_its_conversation_across_adapters_until_reset(run, engine, adapters):
    script = ["One", f"/load other={adapters['wide']}", "Two", "/reset", "/adapter base", "Three", "/quit", "Four"]
    result = run("chat", "--adapter", adapters["plain"], "--max-tokens", 6, stdin="\n".join(script))
    first = engine.chat("One", adapter="plain", max_tokens=6).text
    turns = [("user", "One"), ("assistant", first), ("user", "Two")]
    second = engine.chat([{"role": role, "content": text} for role, text in turns], adapter="wide", max_tokens=6).text
    assert (result.code, result.out) == (0, f"{first}\n{second}\n{engine.chat('Three', max_tokens=6).text}\n")


def test_mistakes_leave_the_session_running(run, engine, adapters):
    script = ["/adapter plian", "/load ./typo", "/load", "/rest", "x" * 2000, "/help", "/adapter", "Hello"]
    result = run("chat", "--adapter", adapters["plain"], "--max-tokens", 4, stdin="\n".join(script))
    for message in ("mean 'plain'", "does not exist", "Say what to load", "mean '/reset'", "context", "* plain"):
        assert message in result.err
    assert (result.code, result.out) == (1, engine.chat("Hello", adapter="plain", max_tokens=4).text + "\n")


def test_ctrl_c_ends_a_script(run, model, before_forward):
    before_forward(lambda batch: signal.raise_signal(signal.SIGINT))
    assert run("chat", "--model", model, stdin="One\n/save chat.json").code == 130
    assert not Path("chat.json").exists()


def test_a_path_may_be_quoted_or_escaped_as_a_terminal_does_it(run, model, adapters):
    shutil.copytree(adapters["plain"], "my run")
    script = ["/load my run", r"/load my\ run", "/load a='my run'", '/load b "my run"', r"/save my\ chat", "/save it's"]
    result = run("chat", "--model", model, stdin="\n".join(script))
    assert re.findall("Using (.*).", result.err) == ["my run", "my run", "a", "b"]
    assert (result.code, saved("my chat")) == (0, saved("it's"))


def test_a_chat_too_long_to_tokenise_is_cut_to_fit(chat, sent):
    turns = [{"role": "user", "content": "x" * 40}, {"role": "assistant", "content": "y"}] * 60
    Path("long.json").write_text(json.dumps({"format": "lorakit-chat", "version": 1, "messages": turns}))
    result = chat("/open long.json", "/set max_tokens 2", "More", max_model_len=160)
    assert (result.code, sent) == (0, [["x" * 40, "y"] * 2 + ["More"]])


def test_commands_with_nothing_to_work_on_say_so(chat):
    expected = {
        "/retry": "no question to ask again",
        "/undo": "no question to take back",
        "/undo 2": "takes nothing",
        "/why": "no question to explain",
        "/compare": "no question to compare",
        "/compare plian": "mean 'plain'",
        "/adapter wdie": "mean 'wide'",
        "/unload": "name one",
        "/reload": "name one",
        "/save": "where to save",
        "/save missing/chat.json": "No such file",
        "/save ~nobody-by-this-name/chat.json": "No such file",
        "/open": "what to open",
        "/open missing.json": "No such file",
        "/set temprature 1": "mean 'temperature'",
        "/set temperature warm": "must be a number",
        "/set top_p=2": "from 0 to 1",
        "/set logprobs true": "not supported",
        "/": "/help lists them",
    }
    result = chat(*expected)
    errors = [line for line in result.err.splitlines() if line.startswith("Error: ")]
    assert result.out == ""
    for error, message in zip(errors, expected.values(), strict=True):
        assert message in error


def test_settings_and_the_system_message_reach_the_model(chat, engine):
    script = ["/system Be brief.", "/set temperature .9", "/set seed=7", "/set max-tokens 9", "/adapter wide", "One"]
    script += ["/reset", "/system off", "/set temperature default", "/usr/bin is what?", "/set"]
    result = chat(*script)
    first = engine.chat("One", system="Be brief.", adapter="wide", temperature=0.9, seed=7, max_tokens=9)
    assert result.out == f"{first.text}\n{engine.chat('/usr/bin is what?', adapter='wide', max_tokens=9).text}\n"
    assert "max_tokens = 9\nmin_tokens = 0 (default)\ntemperature = 0.0 (default)\n" in result.err


def test_retry_and_undo_rewrite_the_end_of_the_conversation(chat, sent):
    script = ["One", "Two", "/undo", "/why", "Three", "/adapter plain", "/set max_tokens 3", "/retry"]
    script += ["/set max_tokens 5000", "/retry", "/save chat.json"]  # this one is refused, and must lose nothing
    result = chat(*script, flags=always_z(2))
    assert sent == [["One"], ["One", "ZZ", "Two"], ["One", "ZZ", "Three"], ["One", "ZZ", "Three"]]
    assert saved("chat.json")["messages"][2:] == [
        {"role": "user", "content": "Three"},
        {"role": "assistant", "content": "ZZZ", "adapter": "plain"},
    ]
    assert "can be explained" in result.err
    assert "max_tokens=5000" in result.err


def test_the_status_line_counts_cached_tokens(chat, engine):
    result = chat(tiny.TEXT, "/retry", flags=always_z(3))
    cold, warm = (engine.chat(tiny.TEXT, max_tokens=1) for _ in range(2))
    first, second = (line for line in result.err.splitlines() if line.startswith("base: 3 tokens, "))
    assert warm.cached_tokens > 0
    assert first.endswith(f" 0 of {cold.prompt_tokens} prompt tokens cached")
    assert second.endswith(f" {warm.cached_tokens} of {cold.prompt_tokens} prompt tokens cached")
    assert "The answer is the same" in result.err


def test_compare_answers_side_by_side_and_leaves_the_conversation(chat):
    script = ["One", "/compare wide plain", "/compare narrow Two words", "/compare", "/save chat.json"]
    result = chat(*script, flags=always_z(7))
    assert result.out.count("ZZZZZZZ") == 1 + 3 + 2 + 4
    for adapters in ('wide, plain on "One"', 'narrow on "Two words"', 'narrow, plain, wide on "One"'):
        assert f"Comparing base, {adapters}" in result.err
    assert [message["content"] for message in saved("chat.json")["messages"]] == ["One", "ZZZZZZZ"]


@pytest.mark.parametrize("limit", ["max_model_len", "kv_cache_tokens"])
def test_a_chat_that_outgrows_the_context_says_what_it_drops(chat, sent, limit):
    questions = [f"Question {number}" for number in range(1, 9)]
    script = ["/system Hi", *questions[:-1], "x" * 500, questions[-1], "/save chat.json"]
    result = chat(*script, flags=always_z(4), **{limit: 160})
    assert result.out == "ZZZZ\n" * 8
    assert result.err.count("Error: ") == 1
    system, *kept = sent[-1]
    dropped = questions[: -len(kept[::2])]
    assert (system, dropped + kept[::2]) == ("Hi", questions)
    assert 0 < len(dropped) < 7
    listed = [line.strip() for line in result.err.splitlines() if line.startswith("  turn ")]
    assert listed == [f'turn {number}: "{question}"' for number, question in enumerate(dropped, 1)]
    assert len(saved("chat.json")["messages"]) == 1 + 2 * 8


def test_the_default_limit_shrinks_to_a_small_context_and_keeps_room_for_an_answer(chat):
    result = chat("One", "Two", flags=always_z(), max_model_len=160)
    assert [len(answer) > 160 // 4 for answer in result.out.split()] == [True, True]
    assert result.err.count("Stopped at the end of the context") == 2
    assert 'turn 1: "One"' in result.err


def test_an_opened_chat_goes_on_where_it_was_saved(chat, engine):
    shutil.copy(VERSION_1, "my chat.json")
    result = chat("/open 'my chat.json'", "/open missing.json", "More", "/save", "/reset", "/save", flags=())
    messages = [*saved(VERSION_1)["messages"], {"role": "user", "content": "More"}]
    answer = engine.chat(messages, adapter="plain", max_tokens=5).text
    assert result.out == f"{answer}\n"
    assert "It was saved with HuggingFaceTB" in result.err
    assert saved("my chat.json")["messages"] == [
        *messages,
        {"role": "assistant", "content": answer, "adapter": "plain"},
    ]


def test_save_replaces_another_chat_only_on_request(run, model, monkeypatch):
    def script():
        yield from ("One", "/save old.json", "/save mine.json", "/save also.json", "Two", "/save ./mine.json")
        yield from ("/reset", "/save mine.json", "/open also.json", "/save old.json", "/save")
        shutil.copy(VERSION_1, "also.json")
        yield from ("/save", "/save --overwrite forced.json", "/save notes --overwrite", "/quit")

    for name in ("old.json", "forced.json"):
        shutil.copy(VERSION_1, name)
    Path("notes").write_text("Mine")
    monkeypatch.setattr("lorakit.cli.repl.loop._piped_line", script().__next__)
    result = run("chat", "--model", model, *always_z(2))
    assert re.findall(r"Error: (\S+ \w+)", result.err) == [
        *("old.json holds", "mine.json holds", "old.json holds", "also.json has", "notes exists")
    ]
    assert saved("old.json") == saved("also.json") == saved(VERSION_1)
    assert [len(saved(name)["messages"]) for name in ("mine.json", "forced.json")] == [4, 2]
    assert Path("notes").read_text() == "Mine"


def test_a_chat_opens_though_its_adapter_is_gone(chat, sent):
    Path("chat.json").write_text(json.dumps(saved(VERSION_1) | {"adapter": "gone"}))
    result = chat("/adapter wide", "/open chat.json", "More")
    assert "Staying on wide" in result.err
    assert [len(messages) for messages in sent] == [6]


@pytest.mark.parametrize("way", ["flag", "command", "folder"])
def test_reload_reads_new_files_and_survives_damaged_ones(
    run, engine, model, adapters, scratch_adapter, monkeypatch, way
):
    def script():
        yield f"/load {scratch_adapter}" if way == "command" else "/adapter scratch"
        (scratch_adapter / "adapter_model.safetensors").write_bytes(b"")
        yield from ("/reload", "One")
        shutil.copytree(adapters["wide"], scratch_adapter, dirs_exist_ok=True)
        yield from ("/retry", "/reload scratch", "/retry", "/unload", "/retry", "/quit")

    monkeypatch.setattr("lorakit.cli.repl.loop._piped_line", script().__next__)
    flags = {"flag": ["--adapter", scratch_adapter], "command": [], "folder": ["--adapter-dir", scratch_adapter.parent]}
    result = run("chat", "--model", model, "--max-tokens", 8, *flags[way])
    answers = [engine.chat("One", adapter=name, max_tokens=8).text for name in ("plain", "plain", "wide", None)]
    assert len(set(answers)) == 3
    assert result.out == "".join(f"{answer}\n" for answer in answers)
    assert "is empty" in result.err


def test_reload_keeps_the_draft_adapter_and_another_source_does_not(run, model, adapters, monkeypatch):
    has_draft, pair = [], DraftAdapters.pair

    def watched(self, name, version):
        has_draft.append(version is not None)
        pair(self, name, version)

    monkeypatch.setattr(DraftAdapters, "pair", watched)
    flags = "--speculative", model, "--adapter", adapters["wide"], "--draft-adapter", f"wide={adapters['wide']}"
    result = run("chat", "--model", model, *flags, stdin=f"/reload\n/load wide={adapters['plain']}\n/reload")
    assert result.code == 0
    assert has_draft[-4:] == [True, True, False, False]


@pytest.mark.filterwarnings("ignore:That is an adapter")
def test_an_adapter_given_as_the_model_can_be_reloaded_and_left(run, engine, adapters):
    script = ["/reload", "One", "/adapter base", "/retry"]
    result = run("chat", "--model", adapters["wide"], "--max-tokens", 8, stdin="\n".join(script))
    assert "Reloaded wide." in result.err
    assert result.out == "".join(f"{engine.chat('One', adapter=name, max_tokens=8).text}\n" for name in ("wide", None))


def test_why_names_the_cause_of_a_miss_and_the_trace_is_written(run, model, adapters):
    script = [tiny.TEXT, f"/load {adapters['wide']}", "/retry", "/why"]
    result = run("chat", "--model", model, "--max-tokens", 3, "--trace", "chat.jsonl", stdin="\n".join(script))
    assert "another adapter" in result.err
    assert [json.loads(line).get("kind") for line in Path("chat.jsonl").read_text().splitlines()].count("finish") == 2


def test_a_server_chat_imports_no_torch(engine, tmp_path):
    flags = ["--url", f"{engine.serve(port=0).url}/v1/", "--adapter", "wide", "--max-tokens", "4", "--threads", "1"]
    script = b"\xef\xbb\xbf/load x\r\n/reload\r\nbad \xff\r\nOne\r\n/why\r\n"
    command = [sys.executable, "-X", "importtime", tiny.COMMAND, "chat", *flags]
    result = subprocess.run(command, input=script, capture_output=True, check=False, cwd=tmp_path)
    errors = result.stderr.decode()
    assert result.stdout.decode() == engine.chat("One", adapter="wide", max_tokens=4).text + "\n"
    for message in ("adapter folders", "Reloaded wide", "Where the time went", "Ignoring --", "Unicode"):
        assert message in errors
    imported = {line.rpartition("|")[2].strip() for line in errors.splitlines()}
    assert (result.returncode, "httpx2" in imported) == (1, True)
    assert not imported & {"torch", "transformers", "fastapi"}


def test_a_wrong_url_is_explained(run, engine):
    url = engine.serve(port=0).url
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        cases = {
            "Is its server running": ["--url", f"127.0.0.1:{silent.getsockname()[1]}"],
            "is not a URL": ["--url", "http://127.0.0.1:port"],
            "answered 404": ["--url", f"{url}/elsewhere"],
            "mean 'plain'": ["--url", url, "--adapter", "plian"],
            "Pass it to `lorakit serve`": ["--url", url, "--trace", "chat.jsonl"],
        }
        for message, flags in cases.items():
            result = run("chat", *flags)
            assert (result.code, message in result.err) == (1, True), result.err


def test_the_chat_can_be_saved_after_its_server_has_gone(run, engine, monkeypatch):
    server = engine.serve(port=0)

    def script():
        yield "One"
        server.close()
        yield from ("Two", "/save chat.json", "/quit")

    monkeypatch.setattr("lorakit.cli.repl.loop._piped_line", script().__next__)
    result = run("chat", "--url", server.url, *always_z(2))
    assert "Is its server running" in result.err
    assert [message["content"] for message in saved("chat.json")["messages"]] == ["One", "ZZ"]
