"""Errors that a user can act on. Each message names the cause and, where there is one, the cure."""

import difflib
import logging
import shlex
import sys
import warnings
from collections.abc import Iterable
from pathlib import Path

log = logging.getLogger("lorakit")


class LorakitError(Exception):
    """The base of every error that a user can act on."""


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


def describe_damage(path: Path, error: BaseException) -> str:
    """Why a weights file would not open, in terms of what probably happened to it."""
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as unreadable:
        return f"{path} cannot be read: {first_line(unreadable)}."
    if not start:
        return f"{path} is empty. If it is still being saved, try again when that has ended."
    if start.startswith(b"version https://git-lfs"):
        return f"{path} is a Git LFS pointer and not the weights. Run `git lfs pull` in its repository."
    return f"{path} is half-written or damaged ({first_line(error)}). Save or download it again."
