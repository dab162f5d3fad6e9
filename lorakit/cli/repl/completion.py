"""Completes commands, and the adapters, settings and paths that they take."""

from collections.abc import Callable, Iterable, Iterator

from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document

from lorakit.base.errors import LorakitError
from lorakit.cli.repl.commands import COMMANDS
from lorakit.cli.repl.settings import DEFAULTS
from lorakit.display.wording import BASE


class CommandCompleter(Completer):
    def __init__(self, adapters: Callable[[], list[str]]) -> None:
        self._adapters = adapters

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        name, space, argument = document.text_before_cursor.partition(" ")
        if name.startswith("/") and not space:
            for each, command in COMMANDS.items():
                if each.startswith(name):
                    yield Completion(each, -len(name), display_meta=command.summary)
        elif name in COMMANDS:
            match COMMANDS[name].completes:
                case "adapter":
                    yield from _starting_with(argument, self._adapter_names())
                case "adapters":
                    yield from _starting_with(argument.rpartition(" ")[2], self._adapter_names())
                case "setting":
                    yield from _starting_with(argument, DEFAULTS)
                case "path":
                    path = Document(argument.partition("=")[2] or argument)
                    yield from PathCompleter(expanduser=True).get_completions(path, complete_event)

    def _adapter_names(self) -> list[str]:
        try:
            return [BASE, *self._adapters()]
        except LorakitError:  # the server has gone, which the command will say
            return []


def _starting_with(start: str, words: Iterable[str]) -> list[Completion]:
    return [Completion(word, -len(start)) for word in words if word.startswith(start)]
