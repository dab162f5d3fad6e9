"""Answers go to standard output, and everything else to standard error."""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def console(stderr: bool = False) -> Console:
    """One that reads no markup in what it prints."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def say(text: str, style: str | None = None, stderr: bool = False) -> None:
    console(stderr).print(harmless(text), style=style, soft_wrap=True)


def note(text: str, style: str | None = "dim") -> None:
    say(text, style, stderr=True)


def report(error: Exception) -> None:
    note(f"Error: {error}", style="red")


def note_cut(new_tokens: int, max_tokens: int, cure: str | None) -> None:
    """Say which limit ended an answer. Without a `cure`, `max_tokens` goes without saying."""
    if new_tokens < max_tokens:
        note("Stopped at the end of the context.")
    elif cure:
        note(f"Stopped at {max_tokens} new tokens. {cure}")


@contextmanager
def plain_answer() -> Iterator[Callable[[str], None]]:
    """Gives a function that prints the pieces of an answer as they come, and ends the line after them."""

    def write(text: str) -> None:
        shown = harmless(text) if sys.stdout.isatty() else text
        print(shown, end="", flush=True)

    try:
        yield write
    finally:
        print(flush=True)


class ThoughtPrinter:
    """Prints a thought dimmed, as it comes. A pipe or a file gets only the answer."""

    def __init__(self) -> None:
        self._console = console(stderr=not sys.stdout.isatty())
        self._is_open = False

    def write(self, text: str) -> None:
        if text:
            self._is_open = True
            self._console.out(harmless(text), style="dim", end="")

    def close(self) -> None:
        """Leave a blank line after the thought, if there was one."""
        if self._is_open:
            self._is_open = False
            self._console.out("\n")


@contextmanager
def progress_bar(label: str, total: int, done: int = 0, hidden: bool = False) -> Iterator[Callable[[], None]]:
    """Gives a function that counts one more as done."""
    progress = Progress(
        *Progress.get_default_columns(),
        MofNCompleteColumn(),
        console=console(stderr=True),
        redirect_stdout=False,
        refresh_per_second=2,  # seldom, since drawing takes time from the engine
        disable=hidden,
    )
    with progress:
        task = progress.add_task(label, total=total, completed=done)
        yield lambda: progress.advance(task)


def harmless(text: str) -> str:
    """A model, or a file's name, must not be able to send escape codes to the terminal."""
    return _CONTROL_CHARACTERS.sub("", text)
