"""Reads lines and handles them until the input ends."""

import sys

from lorakit.base.errors import LorakitError
from lorakit.cli.repl.commands import handle
from lorakit.cli.repl.editor import line_editor
from lorakit.cli.repl.session import Session
from lorakit.cli.terminal import note, report


def run(session: Session, keep_history: bool) -> int:
    """Gives the exit status. A script fails if one of its lines did, and Ctrl-C ends it."""
    is_script = not sys.stdin.isatty()
    failed = False
    if is_script:
        read = _piped_line
    else:
        note(f"Chatting with {session.responder.model}. Type /help for the commands.")
        read = line_editor(session, keep_history)
    while True:
        line = None
        try:
            line = read()
            handle(session, line)
        except KeyboardInterrupt:
            if is_script:
                raise
            note("Ctrl-D or /quit leaves." if line is None else "Stopped.")
        except (LorakitError, UnicodeError) as error:
            report(error)
            failed = True
        except EOFError:
            return 1 if is_script and failed else 0


def _piped_line() -> str:
    # As bytes, so that a bad one fails only the line that it is in.
    if line := sys.stdin.buffer.readline():
        return line.decode("utf-8-sig", "surrogateescape")
    raise EOFError
