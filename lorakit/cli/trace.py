"""`lorakit trace`, and the `--trace` option that writes what it reads."""

from pathlib import Path
from typing import Annotated, TypeAlias

import typer

from lorakit.tracing.writer import check_destination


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
