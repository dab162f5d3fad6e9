"""`lorakit serve`."""

import logging
from itertools import islice
from typing import Annotated

import typer

from lorakit.cli.flags import Flags, engine_flags
from lorakit.cli.opening import Opened, open_engine
from lorakit.cli.terminal import note
from lorakit.cli.trace import TraceFile, recording
from lorakit.errors import LorakitError
from lorakit.server.listening import bind, listen, url_of

_MOST_ADAPTERS_LISTED = 20


@engine_flags
def serve(
    *,
    host: Annotated[str, typer.Option(envvar="LORAKIT_HOST", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(envvar="LORAKIT_PORT", help="0 takes a free one.")] = 8000,
    trace: TraceFile = None,
    trace_text: Annotated[bool, typer.Option("--trace-text", help="Keep prompts and answers in the trace.")] = False,
    options: Flags,
) -> None:
    """Serve the model and its adapters over OpenAI's HTTP API."""
    if trace_text and trace is None:
        raise LorakitError("--trace-text needs --trace FILE.")
    with bind(host, port) as listener:
        opened = open_engine(options)
        with opened.engine as engine, recording(engine, trace, trace_text):
            from lorakit.server.running import Server

            server = Server(engine, give_up=engine.close)
            logging.basicConfig(format="%(asctime)s %(message)s")
            for logger in ("lorakit", "uvicorn.access"):
                logging.getLogger(logger).setLevel(logging.INFO)
            listen(listener)
            note(_describe(opened))
            note(f"Listening on {url_of(listener)}", style="bold")
            server.run([listener])


def _describe(opened: Opened) -> str:
    stats, folder = opened.engine.stats(), opened.adapter_dir
    level = f" ({stats['cpu_level']}, {stats['threads']} threads)" if stats["cpu_level"] else ""
    # Listing reads each adapter's header, and start-up must not grow with their number.
    if folder and any(islice(folder.iterdir(), _MOST_ADAPTERS_LISTED, None)):
        names = [*opened.named, f"those in {folder}"]
    else:
        names = opened.engine.adapters
    return (
        f"Model: {stats['model']}, {stats['dtype']}, on the {stats['backend']} backend{level}\n"
        f"Adapters: {', '.join(names) or 'none'}"
    )
