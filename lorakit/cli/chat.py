"""`lorakit chat`."""

import sys
from contextlib import suppress
from typing import Annotated, Any

import typer

from lorakit.cli.flags import Flags, engine_flags, sampling_flags, sampling_settings
from lorakit.cli.opening import Opened, open_engine, parse_adapter
from lorakit.cli.terminal import note, print_answer, report
from lorakit.errors import LorakitError, suggestion

_BASE_NAMES = ("base", "none")
_HELP = """\
/adapter             list the adapters
/adapter NAME        switch to one, or to "base". The conversation is kept
/load [NAME=]SOURCE  load or replace an adapter from a folder or a hub id, and switch to it
/reset               forget the conversation
/help                show this
/quit                leave, as Ctrl-D does. Ctrl-C only stops an answer"""


@sampling_flags
@engine_flags
def chat(
    *,
    system: Annotated[str | None, typer.Option(help="The system message.")] = None,
    options: Flags,
    sampling: Flags,
) -> None:
    """Talk to the model and its adapters. Starts on the first --adapter."""
    settings = sampling_settings(sampling) | {"system": system}
    opened = open_engine(options)
    with opened.engine:
        _Repl(opened, settings).run()


class _Repl:
    def __init__(self, opened: Opened, settings: dict[str, Any]) -> None:
        self._engine = opened.engine
        self._adapter_dir = opened.adapter_dir
        self._adapter = opened.first_adapter
        self._settings = settings
        self._messages: list[dict[str, str]] = []
        self._commands = {
            "/adapter": self._switch,
            "/load": self._load,
            "/reset": self._reset,
            "/help": lambda _: note(_HELP, style="none"),
            "/quit": self._quit,
            "/exit": self._quit,
        }

    def run(self) -> None:
        interactive = sys.stdin.isatty()
        if interactive:
            with suppress(ImportError):
                import readline  # noqa: F401 (importing it gives input() editing and history)
            note(f"Chatting with {self._engine.model}. Type /help for the commands.")
        while True:
            try:
                self._handle(input(f"{self._adapter or 'base'}> " if interactive else "").strip())
            except KeyboardInterrupt:
                note("\nCtrl-D or /quit leaves.")
            except (LorakitError, UnicodeError) as error:
                report(error)
            except EOFError:
                return

    def _handle(self, line: str) -> None:
        command, _, argument = line.partition(" ")
        if command in self._commands:
            self._commands[command](argument.strip())
        elif command.startswith("/") and command[1:].isalpha():
            hint = suggestion(command, self._commands) or " /help lists them."
            raise LorakitError(f"There is no command {command}.{hint}")
        elif line:
            self._answer(line)

    def _answer(self, question: str) -> None:
        messages = [*self._messages, {"role": "user", "content": question}]
        said: list[str] = []
        try:
            with self._engine.chat(messages, adapter=self._adapter, stream=True, **self._settings) as stream:
                print_answer(stream, self._settings["max_tokens"], said)
        except KeyboardInterrupt:
            note("Stopped.")
        if said:  # what was shown is part of the conversation, even if it was cut short
            self._messages = [*messages, {"role": "assistant", "content": "".join(said)}]

    def _switch(self, name: str) -> None:
        if not name:
            names = ["base", *self._engine.adapters]
            return note("\n".join(f"{'*' if each == (self._adapter or 'base') else ' '} {each}" for each in names))
        if name in _BASE_NAMES and name not in self._engine.adapters:
            self._adapter = None
        else:
            self._engine.render("?", adapter=name)  # loads it now, so that a bad one is refused now
            self._adapter = name
        return note(f"Using {self._adapter or 'the base model'}.")

    def _load(self, argument: str) -> None:
        if not argument:
            raise LorakitError("Say what to load: /load [NAME=]SOURCE")
        first, _, rest = argument.partition(" ")
        if rest and "=" not in first and "/" not in first:  # NAME SOURCE is as clear
            argument = f"{first}={rest.strip()}"
        name, source = parse_adapter(argument, self._adapter_dir)
        self._engine.load_adapter(name, source)
        self._switch(name)

    def _reset(self, _: str) -> None:
        self._messages = []
        note("The conversation is forgotten.")

    def _quit(self, _: str) -> None:
        raise EOFError
