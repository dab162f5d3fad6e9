"""Reads messages from a terminal, with editing, history and completion."""

import sys
from collections.abc import Callable
from contextlib import suppress

from platformdirs import user_state_path
from prompt_toolkit import PromptSession
from prompt_toolkit.filters import is_searching
from prompt_toolkit.formatted_text import StyleAndTextTuples
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output

from lorakit.base.errors import first_line
from lorakit.cli.repl.completion import CommandCompleter
from lorakit.cli.repl.session import Session
from lorakit.cli.terminal import harmless, note
from lorakit.display.wording import adapter_label


def line_editor(session: Session, keep_history: bool) -> Callable[[], str]:
    def prompt() -> StyleAndTextTuples:
        adapter = harmless(adapter_label(session.conversation.adapter))
        return [("bold ansicyan", f"{adapter}> ")]

    editor: PromptSession[str] = PromptSession(
        message=prompt,
        prompt_continuation=lambda width, *_: " " * width,
        multiline=True,
        key_bindings=_keys(),
        history=_stored_history() if keep_history else InMemoryHistory(),
        completer=CommandCompleter(session.responder.adapters),
        complete_while_typing=False,  # listing adapters reads files, or asks a server
        enable_suspend=True,
        output=create_output(sys.stdout if sys.stdout.isatty() else sys.stderr),
    )
    return editor.prompt


def _keys() -> KeyBindings:
    keys = KeyBindings()

    @keys.add("enter", filter=~is_searching)
    def send(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if buffer.document.is_cursor_at_the_end and buffer.text.endswith("\\"):
            buffer.delete_before_cursor()
            buffer.insert_text("\n")
        else:
            buffer.validate_and_handle()

    @keys.add("escape", "enter")
    def break_line(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\n")

    return keys


def _stored_history() -> History:
    path = user_state_path("lorakit") / "history"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(mode=0o600)  # questions may be private
    except OSError as error:
        note(f"History is not kept, since {path} cannot be written: {first_line(error)}.", style="yellow")
        return InMemoryHistory()
    return _ForgivingHistory(path)


class _ForgivingHistory(FileHistory):
    def store_string(self, string: str) -> None:
        # A full disk must not cost the message, nor may bytes that are not text.
        with suppress(OSError, UnicodeError):
            super().store_string(string)
