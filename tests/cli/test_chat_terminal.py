"""The REPL in a pseudo-terminal, whose screen an emulator draws."""

import json
import os
import re
import time
from contextlib import suppress

import pexpect
import pyte
import pytest
import tiny

from lorakit.text.stream import TextStream

ROWS, COLUMNS = 24, 100
UP, ALT_ENTER, CTRL_R = "\x1b[A", "\x1b\r", "\x12"


class Terminal:
    def __init__(self, command, folder, variables):
        inherited = {name: value for name, value in os.environ.items() if not re.search("COLOR|COLUMNS|LINES", name)}
        # The caches of the real home are not needed, and its history must not be touched.
        own = {"TERM": "xterm-256color", "HOME": str(folder), "XDG_STATE_HOME": str(folder / "state")}
        self.child = pexpect.spawn(
            command[0], command[1:], cwd=folder, env=inherited | own | variables, dimensions=(ROWS, COLUMNS)
        )
        self.child.delaybeforesend = None
        self.raw = b""
        self._screen = pyte.HistoryScreen(COLUMNS, ROWS, history=100_000)
        self._screen.write_process_input = self.child.send  # it reports the cursor's position
        self._stream = pyte.ByteStream(self._screen)

    @property
    def text(self):
        """The scrollback and the screen."""
        rows = [*self._screen.history.top, *(self._screen.buffer[row] for row in range(ROWS))]
        return "\n".join("".join(row[column].data for column in range(COLUMNS)).rstrip() for row in rows).rstrip()

    def wait_for(self, pattern):
        deadline = time.monotonic() + 100
        while not re.search(pattern, self.text):
            assert time.monotonic() < deadline, self.text
            with suppress(pexpect.TIMEOUT):
                data = self.child.read_nonblocking(65536, timeout=1)
                self.raw += data
                self._stream.feed(data)

    def enter(self, keys, reply):
        """Send a line, and wait for the reply and the next prompt."""
        self.child.send(keys + "\r")
        self.wait_for(reply + r".*\n\w+>\Z")

    def leave(self):
        self.child.sendeof()
        self.child.expect(pexpect.EOF)
        self.child.close()
        assert self.child.exitstatus == 0


@pytest.fixture
def start(tmp_path):
    terminals = []

    def start(*flags, redirect="", **variables):
        command = ["/bin/sh", "-c", f'exec "$@" {redirect}', "sh", tiny.COMMAND, "chat", *map(str, flags)]
        terminals.append(Terminal(command, tmp_path, variables))
        terminals[-1].wait_for(r"base>\Z")
        return terminals[-1]

    yield start
    for terminal in terminals:
        terminal.child.close(force=True)


@pytest.fixture
def answering(engine, monkeypatch):
    """Gives the flags for a server whose answer is this text, a few characters a token."""

    def flags(text):
        start = TextStream.__init__

        def dictate(self, *arguments):
            start(self, *arguments)
            pieces = iter(re.findall(r"(?s).{1,5}", text))
            self._detokenizer.push = lambda token: next(pieces, "")

        monkeypatch.setattr(TextStream, "__init__", dictate)
        return "--url", engine.serve(port=0).url, "--ignore-eos", "--max-tokens", len(text) // 5 + 1

    return flags


def questions(path):
    return [message["content"] for message in json.loads(path.read_bytes())["messages"] if message["role"] == "user"]


@pytest.mark.parametrize("on_server", [False, True])
def test_ctrl_c_stops_the_answer_and_not_the_program(start, tmp_path, make_engine, eventually, on_server):
    model = tiny.make_model(tmp_path / "model", max_position_embeddings=100_000)
    engine = make_engine(model)
    source = ["--url", engine.serve(port=0).url] if on_server else ["--model", model]
    letter = tiny.make_tokenizer().convert_tokens_to_ids("Z")
    terminal = start(*source, "--max-tokens", 50_000, "--logit-bias", json.dumps({letter: 100}))
    for question in ("One", "Two"):
        terminal.child.send(f"{question}\r")
        terminal.wait_for(f"{question}\nZZZZZ")
        terminal.child.sendintr()
        terminal.wait_for(rf"{question}\n[Z\n]+Stopped.\nbase>\Z")
    eventually(lambda: engine.stats()["requests_running"] == 0)
    assert engine.stats()["steps"] < 50_000
    terminal.child.send("never sent\x03")
    terminal.wait_for(r"Ctrl-D or /quit leaves.\nbase>\Z")
    terminal.enter("/save chat.json", "Saved 2 turns")
    terminal.leave()
    assert questions(tmp_path / "chat.json") == ["One", "Two"]


def test_a_thought_is_dimmed_above_the_answer(start, answering):
    terminal = start(*answering("<think>\nOne *line*.\nAnother.\n</think>\n\n**Fine.**"))
    terminal.enter("Hi", r"Hi\nOne \*line\*.\nAnother.\n\nFine.\n.*\nbase: ")
    assert b"\x1b[2mOn" in terminal.raw
    assert b"\x1b[1mFine." in terminal.raw


def test_lines_can_be_continued_and_pasted(start, answering, tmp_path):
    terminal = start(*answering("Fine."))
    for keys in (f"a{ALT_ENTER}b1", "c\\\rd2", "\x1b[200~e\r\n/quit\r\n  f3\x1b[201~"):
        terminal.enter(keys, re.search(r"[bdf]\d", keys)[0] + r"\nFine.\n.*\nbase: 2 tokens")
    terminal.enter("/save chat.json", "Saved 3 turns")
    assert questions(tmp_path / "chat.json") == ["a\nb1", "c\nd2", "e\n/quit\n  f3"]


def test_tab_completes_commands_adapters_settings_and_paths(start, answering, tmp_path):
    (tmp_path / "somewhere.json").touch()
    terminal = start(*answering("Fine."))
    for steps, reply in [
        ({"/ada": "/adapter", " na": "/adapter narrow"}, "Using narrow"),
        ({"/set temp": "/set temperature"}, "temperature = 0.0"),
        ({"/save some": "/save somewhere.json"}, "Saved 0 turns"),
        ({"/compare plain wi": "/compare plain wide"}, "no question to compare"),
    ]:
        for keys, completed in steps.items():
            terminal.child.send(f"{keys}\t")
            terminal.wait_for(f"> {completed}")
        terminal.enter("", reply)
    assert questions(tmp_path / "somewhere.json") == []


def test_history_outlasts_the_program_and_is_private(start, answering, tmp_path):
    flags = answering("Fine.")
    for extra, text in (([], "first"), ([], "second"), (["--no-history"], "secret")):
        terminal = start(*flags, *extra)
        terminal.enter(f"/system {text}", f"System message: {text}")
        terminal.leave()
    terminal = start(*flags)
    terminal.child.send(UP)
    terminal.wait_for("> /system second")
    terminal.child.send(f"{CTRL_R}fir")
    terminal.wait_for("/system first")
    terminal.enter("\r", "System message: first")
    (history,) = tmp_path.rglob("history")
    assert (history.stat().st_mode & 0o777, "secret" in history.read_text()) == (0o600, False)


def test_markdown_taller_than_the_screen_is_shown_once(start, answering):
    code = [f"line_{number} = {number}" for number in range(3 * ROWS)]
    answer = "Some **bold** text\nand verse.\n\n1. one\n2. two\n\n```python\n" + "\n".join(code) + "\n```\n\n42."
    terminal = start(*answering(answer))
    terminal.enter("Go", "prompt tokens cached")
    shown = [line.strip() for line in terminal.text.partition("> Go\n")[2].partition("\nStopped")[0].splitlines()]
    assert shown == ["Some bold text", "and verse.", "", "1 one", "2 two", "", *code, "", "42."]
    assert b"\x1b[1mbold" in terminal.raw


@pytest.mark.parametrize("variables", [{}, {"TERM": "dumb"}])
def test_an_answer_sends_no_escapes_and_loses_no_text(start, answering, variables):
    literal = "[red]a[/red] [/oops] :smile: <b>c</b> &#27;[5m [d](e.html) 2*3*4 __init__"
    terminal = start(*answering(f"\x1b]0;title\x07\x1b[2J\x9b5m\r\x08 {literal}\n\n<div>f</div>"), **variables)
    terminal.enter("Go", "prompt tokens cached")
    assert f"]0;title[2J5m {literal}\n\n<div>f</div>" in terminal.text
    terminal.enter("/compare wide", "(?s:Comparing.*oops.*)")
    for sequence in (b"\x1b]", b"\x07", b"\x1b[2J", b"\xc2\x9b", b"\x1b[5m"):
        assert sequence not in terminal.raw


@pytest.mark.parametrize("no_color", ["", "1"])
def test_no_color_leaves_out_every_colour(start, answering, no_color):
    terminal = start(*answering("A `word`.\n\n```python\nimport os\n```"), NO_COLOR=no_color)
    terminal.enter("Go", "prompt tokens cached")
    terminal.enter("/oops", "There is no command")
    codes = {int(code) for codes in re.findall(rb"\x1b\[([\d;]+)m", terminal.raw) for code in codes.split(b";")}
    assert any(code >= 30 for code in codes) == (not no_color)


def test_redirected_output_holds_only_the_answers(start, answering, tmp_path):
    terminal = start(*answering("Some **bold** text."), redirect="> answers.txt")
    terminal.enter("Go", "prompt tokens cached")
    terminal.leave()
    assert (tmp_path / "answers.txt").read_text() == "Some **bold** text.\n"
