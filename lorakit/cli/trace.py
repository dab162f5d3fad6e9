"""`lorakit trace`, and the `--trace` option that writes what it reads."""

import os
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeAlias

import typer
from rich.console import Console

from lorakit.cli.terminal import note
from lorakit.display.printable import printable
from lorakit.errors import LorakitError
from lorakit.tracing.trace import MAX_EVENTS, Trace
from lorakit.tracing.writer import check_destination

if TYPE_CHECKING:
    from lorakit.engine.engine import Engine


def _writable(path: Path | None) -> Path | None:
    """Checked while the flags are parsed, so that a mistyped path does not wait for the model."""
    if path is not None:
        check_destination(path.expanduser())
    return path


TraceFile: TypeAlias = Annotated[
    Path | None,
    typer.Option(
        "--trace", metavar="FILE", callback=_writable, help="Record events in this file, for `lorakit trace`."
    ),
]


def recording(engine: "Engine", path: Path | None, text: bool = True) -> AbstractContextManager[object]:
    """Only the file will be read, so memory holds as little as it can."""
    return nullcontext() if path is None else engine.trace(path, text, max_events=1)


def refuse_same_file(paths: dict[str, Path | None]) -> None:
    named: dict[str, str] = {}
    for name, path in paths.items():
        if path and (other := named.setdefault(os.path.realpath(path.expanduser()), name)) != name:
            raise LorakitError(f"{name} is the same file as {other}, and would overwrite it.")


def trace(
    file: Annotated[Path, typer.Argument(help="A file that --trace or engine.trace(path) wrote.")],
    *,
    explain: Annotated[
        str | None, typer.Option(metavar="ID", help="Explain a request: its id, the start of that, or 'last'.")
    ] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Write the timeline as a web page.")] = None,
    chrome: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write Chrome's trace format, for Perfetto.")
    ] = None,
    max_events: Annotated[int, typer.Option(help="Keep this many of the newest events.")] = MAX_EVENTS,
) -> None:
    """Summarise a trace, explain one of its requests, or export it."""
    refuse_same_file({"the trace": file, "--html": html, "--chrome": chrome})
    opened = Trace.open(file, max_events=max_events)
    if explain is None:
        Console().print(opened)
    else:
        print(printable(opened.explain(None if explain == "last" else explain)))
        for sentence in opened.notes:
            note(sentence, style="yellow")
    for path, save in ((html, opened.save_html), (chrome, opened.save_chrome)):
        if path:
            save(path)
            note(f"Wrote {path}")
