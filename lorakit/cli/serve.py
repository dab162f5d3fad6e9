"""`lorakit serve`."""

import logging
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from types import FrameType
from typing import Annotated, Any

import typer

from lorakit.cli.flags import Flags, _flag_group, engine_flags
from lorakit.cli.opening import Opened, open_engine
from lorakit.cli.terminal import note
from lorakit.cli.trace import TraceFile, recording
from lorakit.server.listening import bind, listen, url_of
from lorakit.server.options import ServerOptions

_MOST_ADAPTERS_LISTED = 20


_SERVER: dict[str, tuple[Any, str]] = {
    "api_key": (list[str], "A key that clients must send. Each has its own part of the prefix cache. Repeats."),
    "admin_key": (list[str], "A key for loading and unloading adapters, and for /trace. Repeats."),
    "allow_host": (list[str], "A name under which the server is reached, as through a proxy. Repeats."),
    "allow_origin": (list[str], "A web origin whose pages may call the server. Repeats."),
    "allow_image_host": (list[str], "HOST or HOST:PORT from which image URLs are fetched. Repeats."),
    "allow_folder": (list[str], "A folder from which admins may load adapters, beside --adapter-dir. Repeats."),
    "allow_hub": (bool, "Let requests load adapters from the hub. Off by default."),
    "max_concurrent_requests": (int, "Answers that may run or wait at once. More get a 429. Default: 512."),
    "drain_seconds": (float, "How long answers get to finish after SIGTERM. Default: 25."),
    "otlp_endpoint": (str, "Send OpenTelemetry spans to this OTLP/HTTP collector."),
}
_ALIASES: dict[str, tuple[Any, str]] = {
    "model_id": (str, "model"),
    "hostname": (str, "host"),
    "max_total_tokens": (int, "max_model_len"),
    "max_batch_prefill_tokens": (int, "max_batch_tokens"),
}
_ALIAS_HELP = {alias: (kind, f"The same as --{name.replace('_', '-')}.") for alias, (kind, name) in _ALIASES.items()}


@_flag_group("aliases", "LoRAX's and TGI's names", _ALIAS_HELP)
@engine_flags
@_flag_group("serving", "Server", _SERVER, with_variables=True)
def serve(
    *,
    host: Annotated[str, typer.Option(envvar="LORAKIT_HOST", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(envvar="LORAKIT_PORT", help="0 takes a free one.")] = 8000,
    trace: TraceFile = None,
    trace_text: Annotated[bool, typer.Option("--trace-text", help="Keep prompts and answers in the trace.")] = False,
    serving: Flags,
    options: Flags,
    aliases: Flags,
) -> None:
    """Serve the model and its adapters to clients of OpenAI, vLLM, LoRAX and TGI."""
    options |= {_ALIASES[alias][1]: value for alias, value in aliases.items()}
    server_options = ServerOptions.parse(serving | {"trace_text": trace_text})
    with bind(options.pop("host", host), port) as listener:
        opened = open_engine(options)
        with opened.engine as engine, recording(engine, trace, trace_text):
            from lorakit.server.running import Server

            server = Server(engine, listener, server_options)
            logging.basicConfig(format="%(asctime)s %(message)s")
            logging.getLogger("lorakit").setLevel(logging.INFO)
            # From the moment that clients can connect, which is before uvicorn takes the signal over.
            with _handling(signal.SIGTERM, server.handle_exit):
                listen(listener)
                note(_describe(opened))
                note(f"Listening on {url_of(listener)}", style="bold")
                server.serve_until_stopped()


@contextmanager
def _handling(number: int, handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, before)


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
