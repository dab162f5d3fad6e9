"""The files that commands write. Each is checked before the model loads, and touched only once there is work."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeAlias

import typer

from lorakit.base.checks import as_path
from lorakit.base.errors import LorakitError, first_line
from lorakit.tracing.files import TRACE_FILE

if TYPE_CHECKING:
    from lorakit.engine.core import EngineCore


def _checked_output(path: Path | None) -> Path | None:
    if path is None or str(path) == "-":
        return None
    return writable(path)


def _checked_trace(path: Path | None) -> Path | None:
    if path is None:
        return None
    path = writable(path)
    TRACE_FILE.check_replaceable(path)
    return path


OutputFile: TypeAlias = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE",
        callback=_checked_output,
        help="Write here, not to standard output. With --input, an unfinished file is resumed.",
    ),
]
TraceFile: TypeAlias = Annotated[
    Path | None,
    typer.Option(metavar="FILE", callback=_checked_trace, help="Record events in this file, for `lorakit trace`."),
]


def refuse_same_file(paths: dict[str, Path | None]) -> None:
    """`paths` has each file under the name by which the user knows it, such as "--input"."""
    names: dict[object, str] = {}
    for name, path in paths.items():
        if path is None:
            continue
        first_name = names.setdefault(_identity(as_path(path)), name)
        if first_name != name:
            raise LorakitError(f"{name} is the same file as {first_name}, and would overwrite it.")


def recording(core: "EngineCore", path: Path | None, text: bool = True) -> AbstractContextManager[object]:
    if path is None:
        return nullcontext()
    # Only the file will be read, so memory holds as little as it can.
    return core.trace(path, text=text, max_events=1)


@contextmanager
def printing_to(path: Path | None) -> Iterator[None]:
    if path is None:
        yield
        return
    with writing(path), path.open("w", encoding="utf-8") as file, redirect_stdout(file):
        yield


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise LorakitError("Cannot write ", path, f": {first_line(error)}.") from None


def writable(path: Path) -> Path:
    """Neither makes the file nor empties it."""
    path = as_path(path)
    with writing(path):
        if not path.exists():
            tempfile.TemporaryFile(dir=path.resolve().parent).close()
        elif not path.is_fifo():  # its reader would take the closing for the end
            path.open("ab").close()
    return path


def _identity(path: Path) -> object:
    if not path.exists():
        return os.path.realpath(path)
    if not path.is_file():  # a terminal or /dev/null has no content to lose
        return object()
    status = path.stat()
    return status.st_dev, status.st_ino
