"""`lorakit trace`."""

from pathlib import Path
from typing import Annotated

import typer

from lorakit.cli.destinations import refuse_same_file
from lorakit.cli.terminal import console, note
from lorakit.display.printable import printable
from lorakit.tracing.trace import MAX_EVENTS, Trace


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
        console().print(opened)
    else:
        request = None if explain == "last" else explain
        print(printable(opened.explain(request)))
        for sentence in opened.notes:
            note(sentence, style="yellow")
    for path, save in ((html, opened.save_html), (chrome, opened.save_chrome)):
        if path:
            save(path)
            note(f"Wrote {path}")
