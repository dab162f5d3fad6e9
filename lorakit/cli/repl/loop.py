"""Reads lines and handles them until the input ends."""

import sys

from lorakit.cli.repl.commands import handle
from lorakit.cli.repl.editor import line_editor
from lorakit.cli.repl.session import Session
from lorakit.cli.terminal import note, report
from lorakit.errors import LorakitError


def run(session: Session, keep_history: bool) -> None:
    read = _piped_line
    if sys.stdin.isatty():
        note(f"Chatting with {session.responder.model}. Type /help for the commands.")
        read = line_editor(session, keep_history)
    while True:
        line = None
        try:
            line = read()
            handle(session, line)
        except KeyboardInterrupt:
            note("Ctrl-D or /quit leaves." if line is None else "Stopped.")
        except (LorakitError, UnicodeError) as error:
            report(error)
        except EOFError:
            return


def _piped_line() -> str:
    # As bytes, so that a bad one fails only the line that it is in.
    if line := sys.stdin.buffer.readline():
        return line.decode("utf-8-sig", "surrogateescape")
    raise EOFError
