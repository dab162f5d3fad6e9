"""The files that commands write. Each is checked before the model loads, and touched only once there is work."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeAlias

import typer

from lorakit.base.errors import LorakitError, first_line
from lorakit.tracing.trace import checked_path
from lorakit.tracing.writer import refuse_other_file

if TYPE_CHECKING:
    from lorakit.api import Engine


def _checked_output(path: Path | None) -> Path | None:
    return None if path is None or str(path) == "-" else _writable(path)


def _checked_trace(path: Path | None) -> Path | None:
    if path is not None:
        refuse_other_file(path := _writable(path))
    return path


OutputFile: TypeAlias = Annotated[
    Path | None, typer.Option(metavar="FILE", callback=_checked_output, help="Write here, not to standard output.")
]
TraceFile: TypeAlias = Annotated[
    Path | None,
    typer.Option(metavar="FILE", callback=_checked_trace, help="Record events in this file, for `lorakit trace`."),
]


def refuse_same_file(paths: dict[str, Path | None]) -> None:
    named: dict[object, str] = {}
    for name, path in paths.items():
        if path and (other := named.setdefault(_identity(checked_path(path)), name)) != name:
            raise LorakitError(f"{name} is the same file as {other}, and would overwrite it.")


def recording(engine: "Engine", path: Path | None, text: bool = True) -> AbstractContextManager[object]:
    """Only the file will be read, so memory holds as little as it can."""
    return nullcontext() if path is None else engine.trace(path, text=text, max_events=1)


@contextmanager
def printing_to(path: Path | None) -> Iterator[None]:
    if path is None:
        yield
        return
    with _writing(path), path.open("w", encoding="utf-8") as file, redirect_stdout(file):
        yield


def _writable(path: Path) -> Path:
    """Neither makes the file nor empties it."""
    path = checked_path(path)
    with _writing(path):
        if not path.exists():
            tempfile.TemporaryFile(dir=path.resolve().parent).close()
        elif not path.is_fifo():  # its reader would take the closing for the end
            path.open("ab").close()
    return path


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LorakitError(f"Cannot write {path}: {first_line(error)}.") from None


def _identity(path: Path) -> object:
    if not path.exists():
        return os.path.realpath(path)
    status = path.stat()
    # A terminal or /dev/null has no content to lose.
    return (status.st_dev, status.st_ino) if path.is_file() else object()
