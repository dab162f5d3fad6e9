"""Errors that a user can act on. Each message names the cause and, where there is one, the cure."""

import difflib
import logging
import shlex
import sys
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path, PurePath

log = logging.getLogger("lorakit")

CONTEXT_OVERFLOW = "context_length_exceeded"  # OpenAI's code, on which clients trim their history


@dataclass(frozen=True)
class Detail:
    """A part of a message that only this machine's user may read, such as another library's words about a file."""

    text: str
    public: str = "the server's log has the details"

    def __str__(self) -> str:
        return self.text


class LorakitError(Exception):
    """The base of every error that a user can act on.

    Its message is its `args`, joined. A path, a `Detail` or another error is a part of its own and is not formatted
    into a string, so that `public_message` can leave out what a server's clients must not see.
    """

    def __init__(self, *parts: object, field: str | None = None, code: str | None = None) -> None:
        super().__init__(*parts)
        self.field = field  # the setting at fault
        self.code = code  # for programs, such as "context_length_exceeded"
        self.item: int | None = None  # which of a batch it is about

    def __str__(self) -> str:
        return self._place() + "".join(map(str, self.args))

    @property
    def public_message(self) -> str:
        return self._place() + "".join(map(_public, self.args))

    def _place(self) -> str:
        return "" if self.item is None else f"Item {self.item} of the batch: "


def _public(part: object) -> str:
    match part:
        case PurePath():
            return f".../{part.name}"  # with the dots, so that it does not read as the name of an adapter
        case Detail():
            return part.public
        case LorakitError():
            return part.public_message
    return str(part)


class OptionError(LorakitError, ValueError):
    """An engine option that cannot be honoured."""


class ModelError(LorakitError):
    """A base model that cannot be found, read or run."""


class AdapterError(LorakitError):
    """An adapter that cannot be found, read or run."""


class UnknownAdapterError(AdapterError):
    """A name under which the engine has no adapter."""


class RequestError(LorakitError, ValueError):
    """A request that is refused before it runs."""


class ContextOverflowError(RequestError):
    """A prompt and its answer that cannot fit. The numbers let a chat work out how many turns to drop."""

    def __init__(self, *parts: object, prompt_tokens: int = 0, limit: int = 0) -> None:
        super().__init__(*parts, code=CONTEXT_OVERFLOW)
        self.prompt_tokens = prompt_tokens  # an estimate, for a text that is too long to tokenise
        self.limit = limit  # on the prompt and the answer together


class GenerationError(LorakitError):
    """A request that failed while it ran."""


class ClosedError(LorakitError):
    """A call on an engine that has been closed."""


class LorakitWarning(UserWarning):
    """Something works, but not in the way that the user may expect."""


def warn(message: str) -> None:
    warnings.warn(message, LorakitWarning, stacklevel=2)


def suggestion(name: str, known: Iterable[str]) -> str:
    """A sentence to append to an error about `name`, or nothing if no known name is near."""
    nearest = difflib.get_close_matches(name[:200], list(known), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""


def install_command(extra: str) -> str:
    """Names this interpreter. Its pip has lorakit, and any other would look for that name on PyPI."""
    return shlex.join([sys.executable, "-m", "pip", "install", f"lorakit[{extra}]"])


def first_line(error: BaseException) -> str:
    """What another library's error says, short enough to quote in one of ours."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".")[:300] if lines else type(error).__name__


def describe_damage(path: Path, error: BaseException) -> LorakitError:
    """Why a weights file would not open, in terms of what probably happened to it."""
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as unreadable:
        return LorakitError(path, f" cannot be read: {first_line(unreadable)}.")
    if not start:
        return LorakitError(path, " is empty. If it is still being saved, try again when that has ended.")
    if start.startswith(b"version https://git-lfs"):
        return LorakitError(path, " is a Git LFS pointer and not the weights. Run `git lfs pull` in its repository.")
    cause = Detail(f" ({first_line(error)})", public="")
    return LorakitError(path, " is half-written or damaged", cause, ". Save or download it again.")
