"""Answers go to standard output, and everything else to standard error."""

import re
import sys
from collections.abc import Iterable

from rich.console import Console

from lorakit.request import Completion, DefaultLimit, Delta

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

messages = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)


def note(text: str, style: str = "dim") -> None:
    messages.print(harmless(text), style=style)


def report(error: Exception) -> None:
    note(f"Error: {error}", style="red")


def print_answer(deltas: Iterable[Delta], max_tokens: int, said: list[str]) -> Completion | None:
    """Print an answer as it comes. Its text also goes to `said`, where it outlasts a Ctrl-C."""
    completion = None
    try:
        for delta in deltas:
            said.append(delta.text)
            print(harmless(delta.text) if sys.stdout.isatty() else delta.text, end="", flush=True)
            completion = delta.completion
    finally:
        print(flush=True)
    if completion and completion.finish_reason == "length":
        if len(completion.token_ids) < max_tokens:
            note("Stopped at the end of the context.")
        elif isinstance(max_tokens, DefaultLimit):
            note(f"Stopped at {max_tokens} new tokens. Pass --max-tokens for more.")
    return completion


def harmless(text: str) -> str:
    """A model, or a file's name, must not be able to send escape codes to the terminal."""
    return _CONTROL_CHARACTERS.sub("", text)
