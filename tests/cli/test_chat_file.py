import json
import os
from pathlib import Path

import pytest

from lorakit import LorakitError
from lorakit.cli.repl.chat_file import read_chat, save_chat
from lorakit.cli.repl.conversation import Conversation, Turn

VERSION_1 = Path(__file__).with_name("fixtures") / "chat-version-1.json"
DOCUMENT = json.loads(VERSION_1.read_bytes())
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONVERSATION = Conversation(
    adapter="plain",
    system="Be brief.",
    settings={"max_tokens": 5, "stop": ["END"]},
    turns=(Turn("Customers in Tromsø?", "SELECT *\nFROM customers;", "plain"), Turn("Thanks 🙂", "不客气", None)),
)


def test_version_1_is_read_and_written(tmp_path):
    assert read_chat(VERSION_1) == (CONVERSATION, MODEL)
    save_chat(tmp_path / "chat.json", CONVERSATION, MODEL)
    assert (tmp_path / "chat.json").read_bytes() == VERSION_1.read_bytes()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_windows_saved_again_is_read(tmp_path, encoding):
    (tmp_path / "chat.json").write_text(VERSION_1.read_text("utf-8"), encoding, newline="\r\n")
    assert read_chat(tmp_path / "chat.json") == (CONVERSATION, MODEL)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "damaged"),
        (VERSION_1.read_bytes()[:200], "damaged"),
        (b"[" * 100_000, "damaged"),
        (b'{"a": "Troms\xf8"}', "UTF-8"),
        (b"[]", "not a saved chat"),
        ({"version": 3, "more": 1}, "version 3.*Upgrade"),
        ({"version": "1"}, "version must be a whole number"),
        ({"setings": {}}, "mean 'settings'"),
        ({"settings": {"temperature": -1}}, "temperature must be"),
        ({"settings": []}, "settings must be an object"),
        ({"adapter": 3}, "adapter must be a string"),
        ({"messages": None}, "messages must be a list"),
        ({"messages": ["Hello"]}, r"messages\[0\] must be an object"),
        ({"messages": DOCUMENT["messages"][:2]}, r"messages\[1\] has no answer"),
        ({"messages": DOCUMENT["messages"][2:]}, r"messages\[0\].role must be 'user'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_with_its_fault(tmp_path, content, message):
    path = tmp_path / "chat.json"
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(DOCUMENT | content).encode())
    with pytest.raises(LorakitError, match=f"Cannot open .*chat.json: .*{message}"):
        read_chat(path)


@pytest.mark.parametrize("content", ["notes", '{"r": 8}', json.dumps(DOCUMENT | {"version": 3})])
def test_saving_replaces_no_other_kind_of_file(tmp_path, content):
    (tmp_path / "other").write_text(content)
    with pytest.raises(LorakitError, match="Choose another name"):
        save_chat(tmp_path / "other", CONVERSATION, MODEL)
    assert (tmp_path / "other").read_text() == content


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    path = tmp_path / "chat.json"
    save_chat(path, CONVERSATION, MODEL)
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(LorakitError, match="No space left"):
        save_chat(path, Conversation(), MODEL)
    assert (read_chat(path)[0], list(tmp_path.iterdir())) == (CONVERSATION, [path])


def test_saving_again_keeps_a_link_and_the_permissions(tmp_path):
    path, link = tmp_path / "chat.json", tmp_path / "link.json"
    path.touch(mode=0o600)
    link.symlink_to(path)
    save_chat(link, CONVERSATION, MODEL)
    assert (link.is_symlink(), path.stat().st_mode & 0o777, read_chat(path)[0]) == (True, 0o600, CONVERSATION)
