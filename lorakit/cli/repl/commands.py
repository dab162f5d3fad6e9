"""The slash commands. Each takes the session and the rest of its line."""

import os
import re
import shlex
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Literal

from lorakit.base.checks import Checker, as_path
from lorakit.base.errors import LorakitError, suggestion
from lorakit.cli.naming import BASE_NAMES, adapter_named
from lorakit.cli.repl import settings
from lorakit.cli.repl.attachments import read_attachment
from lorakit.cli.repl.chat_file import OwnFiles, read_chat, save_chat
from lorakit.cli.repl.comparing import split_names
from lorakit.cli.repl.conversation import Turn
from lorakit.cli.repl.prefill import Prefill
from lorakit.cli.repl.session import Session, excerpt
from lorakit.cli.terminal import note, plain_answer
from lorakit.display.wording import adapter_label, counted

_DEFAULT_COLUMNS = 4
_STAND_IN_QUESTION = "(your question)"
_KEYS = """\
Enter sends. Alt-Enter, or a \\ before Enter, starts a new line. Tab completes.
Up recalls, and Ctrl-R searches. Ctrl-C stops an answer, and Ctrl-D leaves."""

_check = Checker(LorakitError)


@dataclass(frozen=True)
class Command:
    run: Callable[[Session, str], None]
    arguments: str
    summary: str
    completes: Literal["adapter", "adapters", "path", "setting"] | None = None


def handle(session: Session, line: str) -> None:
    """Run a command, or ask a question. A line that starts with a path is a question."""
    if not _check.text("The line", line).strip():
        return
    name, argument = _first_word(line)
    if name == "/exit":
        name = "/quit"
    if command := COMMANDS.get(name):
        if argument and not command.arguments:
            raise LorakitError(f"{name} takes nothing after it.")
        command.run(session, argument)
    elif re.fullmatch(r"/[\w?-]*", name):
        hint = suggestion(name, COMMANDS) or " /help lists them."
        raise LorakitError(f"There is no command {name}.{hint}")
    else:
        session.ask(line.strip("\n").rstrip(), session.take_attached())


def _adapter(session: Session, name: str) -> None:
    known = session.responder.adapters()
    if name:
        session.switch(adapter_named(name, known))
        note(f"Using {session.conversation.adapter or 'the base model'}.")
        return
    base_name = next((each for each in BASE_NAMES if each not in known), "(the base model)")
    for each in (None, *known):
        marker = "*" if each == session.conversation.adapter else " "
        note(f"{marker} {each or base_name}", style=None)


def _load(session: Session, argument: str) -> None:
    if not argument:
        raise LorakitError("Say what to load: /load [NAME=]SOURCE")
    first, rest = _first_word(argument)
    if rest and re.fullmatch(r"[\w.-]+", first) and not os.path.lexists(argument):  # NAME SOURCE is as clear
        argument = f"{first}={rest}"
    _adapter(session, session.responder.load(_unquoted(argument)))


def _unload(session: Session, name: str) -> None:
    name = _named_or_current(session, name, "/unload")
    session.responder.unload(name)
    if name in session.responder.adapters():
        note(f"Unloaded {name}. It is in the adapter folder, so using it loads it again.")
    else:
        note(f"Unloaded {name}.")
    if name == session.conversation.adapter:
        session.switch(None)
        note("Using the base model.")


def _reload(session: Session, name: str) -> None:
    name = _named_or_current(session, name, "/reload")
    session.responder.reload(name)
    note(f"Reloaded {name}.")


def _compare(session: Session, argument: str) -> None:
    known = session.responder.adapters()
    adapters, question = split_names(argument, known)
    if question:
        before = replace(session.conversation, images=session.attached)
    else:
        question = _last_turn(session, "compare. Give one after the names").question
        before = session.conversation.before_last_answer()
    if adapters:
        adapters = list(dict.fromkeys([None, *adapters]))
    else:
        candidates = dict.fromkeys([None, before.adapter, *known])
        chatting = (name for name in candidates if name is None or session.responder.generates(name))
        adapters = list(islice(chatting, _DEFAULT_COLUMNS))
    note(f"Comparing {', '.join(map(adapter_label, adapters))} on {excerpt(question)}")
    session.compare(question, before, adapters)


def _prompt(session: Session, question: str) -> None:
    before = replace(session.conversation, images=session.attached)
    if not question and session.conversation.turns:
        question = session.conversation.turns[-1].question
        before = session.conversation.before_last_answer()
    messages = before.messages(question or _STAND_IN_QUESTION)
    with plain_answer() as write:
        write(session.responder.render(messages, before.adapter, settings.of_answer(before.settings, 0)))


def _image(session: Session, argument: str) -> None:
    if argument == "off":
        session.attached = ()
    elif argument:
        path = _path(argument)
        url, (width, height) = read_attachment(path)
        session.attached += (url,)
        note(f"Attached {path.name}, {width} x {height}.")
    count = len(session.attached)
    images = counted(count, "image") if count else "no images"
    note(f"The next question has {images}.")


def _system(session: Session, text: str) -> None:
    if text:
        session.conversation = replace(session.conversation, system=None if text == "off" else text)
    system = session.conversation.system
    note("No system message is set." if system is None else f"System message: {system}", style=None)


def _set(session: Session, assignment: str) -> None:
    names = list(settings.DEFAULTS)
    if assignment:
        changed, name = settings.assign(session.conversation.settings, assignment)
        session.conversation = replace(session.conversation, settings=changed)
        names = [name]
    lines = [settings.describe(session.conversation.settings, name) for name in names]
    note("\n".join(lines), style=None)


def _retry(session: Session, _: str) -> None:
    turn = _last_turn(session, "ask again")
    session.ask(turn.question, session.conversation.before_last_answer())
    chosen = session.conversation.settings
    is_repeatable = not chosen.get("temperature") or "seed" in chosen
    if is_repeatable and session.conversation.turns[-1] == turn:
        note("The answer is the same. For variety, /set temperature 0.8, with no seed.")


def _continue(session: Session, start: str) -> None:
    turn = _last_turn(session, "go on with")
    constraints = settings.sampling_of(session.conversation.settings).constraints
    if constraints and turn.answer and not start:
        raise LorakitError(
            f"{constraints[0]} would start afresh in the middle of this answer. "
            "If it was cut off, /set max_tokens higher and /retry."
        )
    prefill = Prefill(start) if start else Prefill(turn.answer, turn.reasoning)
    session.ask(turn.question, session.conversation.before_last_answer(), prefill)


def _undo(session: Session, _: str) -> None:
    turn = _last_turn(session, "take back")
    session.set_turns(session.conversation.without_last_turn())
    note(f"Took back {excerpt(turn.question)} and its answer.")


def _reset(session: Session, _: str) -> None:
    session.set_turns(replace(session.conversation, turns=(), dropped=0))
    session.attached = ()
    session.files = OwnFiles()  # or a bare /save would replace the old chat with the new
    note("The conversation is forgotten.")


def _why(session: Session, _: str) -> None:
    _last_turn(session, "explain")
    if session.outcome is None:
        raise LorakitError("Only an answer that has just run to its end can be explained. /retry asks again.")
    note(session.responder.explain(session.outcome), style=None)


def _save(session: Session, argument: str) -> None:
    path_text, overwrite = _without_flag(argument, "--overwrite")
    path = _path(path_text) if path_text else session.files.latest
    if path is None:
        raise LorakitError("Say where to save: /save FILE")
    if not overwrite:
        session.files.refuse_another_chat(path)
    save_chat(path, session.conversation, session.responder.model)
    session.files.add(path)
    note(f"Saved {counted(len(session.conversation.turns), 'turn')} to {path}.")


def _open(session: Session, argument: str) -> None:
    if not argument:
        raise LorakitError("Say what to open: /open FILE")
    path = _path(argument)
    saved, model = read_chat(path)
    session.set_turns(replace(saved, adapter=session.conversation.adapter))
    session.files = OwnFiles()
    session.files.add(path)
    last = f" The last is {excerpt(saved.turns[-1].question)}" if saved.turns else ""
    note(f"Opened {path}: {counted(len(session.conversation.turns), 'turn')}.{last}")
    if model not in (None, session.responder.model):
        note(f"It was saved with {model}, and this is {session.responder.model}.", style="yellow")
    try:
        session.switch(saved.adapter)
    except LorakitError as error:
        note(f"{error} Staying on {session.conversation.adapter or 'the base model'}.", style="yellow")


def _help(session: Session, _: str) -> None:
    usages = {f"{name} {command.arguments}": command.summary for name, command in COMMANDS.items()}
    width = max(map(len, usages))
    lines = [f"{usage:{width}}  {summary}" for usage, summary in usages.items()]
    note("\n".join([*lines, "", _KEYS]), style=None)


def _quit(session: Session, _: str) -> None:
    raise EOFError


def _first_word(text: str) -> tuple[str, str]:
    """And the rest. Either may be empty."""
    words = text.strip().split(maxsplit=1)
    if len(words) < 2:
        return "".join(words), ""
    return words[0], words[1]


def _without_flag(argument: str, flag: str) -> tuple[str, bool]:
    """The rest of the argument, and whether the flag stood at its start or end."""
    words = argument.split()
    if words[:1] == [flag]:
        return argument.removeprefix(flag).strip(), True
    if words[-1:] == [flag]:
        return argument.removesuffix(flag).strip(), True
    return argument, False


def _named_or_current(session: Session, name: str, command: str) -> str:
    if name and adapter_named(name, session.responder.adapters()) is None:
        raise LorakitError(f"{name!r} is the base model, and {command} is for adapters.")
    if chosen := name or session.conversation.adapter:
        return chosen
    raise LorakitError(f"No adapter is in use, so name one: {command} NAME")


def _last_turn(session: Session, purpose: str) -> Turn:
    if not session.conversation.turns:
        raise LorakitError(f"There is no question to {purpose}.")
    return session.conversation.turns[-1]


def _path(argument: str) -> Path:
    if "\0" in argument:
        raise _check.refuse("A file's name", "free of NUL characters", argument)
    return as_path(_unquoted(argument))


def _unquoted(argument: str) -> str:
    """A terminal quotes a file that is dragged into it, or escapes its spaces."""
    if re.search(r"""(^|=)['"]|\\""", argument):
        with suppress(ValueError):  # it is not one word of a shell's
            (argument,) = shlex.split(argument)
    return argument


COMMANDS = {
    "/adapter": Command(_adapter, "[NAME]", 'List the adapters, or switch to one or "base"', "adapter"),
    "/load": Command(_load, "[NAME=]SOURCE", "Load from a folder or a hub id, and switch", "path"),
    "/unload": Command(_unload, "[NAME]", "Free an adapter", "adapter"),
    "/reload": Command(_reload, "[NAME]", "Read an adapter's files again", "adapter"),
    "/compare": Command(_compare, "[NAME ...] [QUESTION]", "Answer side by side, by default the last turn", "adapters"),
    "/image": Command(_image, "[FILE | off]", "Attach an image to the next question", "path"),
    "/system": Command(_system, "[TEXT | off]", "Show, set or remove the system message"),
    "/set": Command(_set, "[NAME [VALUE | default]]", "Show or change settings", "setting"),
    "/prompt": Command(_prompt, "[QUESTION]", "Show the prompt that the model gets, by default the last turn's"),
    "/retry": Command(_retry, "", "Answer the last question again"),
    "/continue": Command(_continue, "[TEXT]", "Go on with the last answer, or with TEXT in its place"),
    "/undo": Command(_undo, "", "Take back the last question and its answer"),
    "/reset": Command(_reset, "", "Forget the conversation"),
    "/why": Command(_why, "", "Explain the last turn's time and cache use"),
    "/save": Command(_save, "[--overwrite] [FILE]", "Save the chat", "path"),
    "/open": Command(_open, "FILE", "Replace the chat with a saved one", "path"),
    "/help": Command(_help, "", "Show this"),
    "/quit": Command(_quit, "", "Leave"),
}
