"""`lorakit serve`."""

import os
import signal
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from itertools import islice
from pathlib import Path
from socket import socket
from types import FrameType
from typing import TYPE_CHECKING, Annotated

import typer

from lorakit.base.checks import Checker
from lorakit.base.errors import OptionError
from lorakit.base.options import EngineOptions
from lorakit.cli.destinations import TraceFile, recording
from lorakit.cli.flags import Flag, Flags, engine_flags, flag_group, flag_name, flag_of
from lorakit.cli.opening import engine_arguments
from lorakit.cli.terminal import note
from lorakit.replicas.cluster import deployed
from lorakit.replicas.plan import Plan
from lorakit.server.http.listening import bind, listen, url_of
from lorakit.server.options import ServerOptions
from lorakit.server.service.protocol import Service

if TYPE_CHECKING:
    from lorakit.engine.core import EngineCore

_DEFAULT_PORT = 8000
_MOST_ADAPTERS_LISTED = 20

# --trace-text stands beside --trace instead.
_SERVER = {name: flag_of(option) for name, option in ServerOptions.declared().items() if name != "trace_text"}
_CLUSTER = {
    "replicas": Flag(int, "Run this many engines on Ray Serve. Needs the ray extra."),
    "ray_address": Flag(str, "HOST:PORT of the Ray cluster to run them on, or auto. Default: start a local Ray."),
}
_ALIASES = {
    "model_id": "model",
    "hostname": "host",
    "max_total_tokens": "max_model_len",
    "max_batch_prefill_tokens": "max_batch_tokens",
}
_ALIAS_FLAGS = {alias: Flag(str, f"The same as {flag_name(name)}.") for alias, name in _ALIASES.items()}


def _port(given: str | int) -> int:
    # Kubernetes sets LORAKIT_PORT=tcp://ADDRESS in every pod, once there is a Service named lorakit.
    if str(given).startswith("tcp://") and given == os.environ.get("LORAKIT_PORT"):
        return _DEFAULT_PORT
    if not str(given).isdecimal():
        raise Checker(OptionError).refuse("--port", "a whole number", given)
    return int(given)


@flag_group("aliases", "LoRAX's and TGI's names", _ALIAS_FLAGS)
@engine_flags
@flag_group("cluster", "Replicas", _CLUSTER, with_variables=True)
@flag_group("serving", "Server", _SERVER, with_variables=True)
def serve(
    *,
    source: Annotated[
        str | None,
        typer.Argument(metavar="[MODEL]", help="A model or an adapter. The same as --model.", show_default=False),
    ] = None,
    host: Annotated[str, typer.Option(envvar="LORAKIT_HOST", help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(envvar="LORAKIT_PORT", parser=_port, metavar="PORT", help="0 takes a free one.")
    ] = _DEFAULT_PORT,
    trace: TraceFile = None,
    trace_text: Annotated[bool, typer.Option("--trace-text", help="Keep prompts and answers in the trace.")] = False,
    serving: Flags,
    cluster: Flags,
    options: Flags,
    aliases: Flags,
) -> None:
    """Serve the model and its adapters to clients of OpenAI, Anthropic, vLLM, LoRAX and TGI."""
    options |= {_ALIASES[alias]: value for alias, value in aliases.items()}
    if source is not None:
        if options.get("model") not in (None, source, os.environ.get("LORAKIT_MODEL")):
            raise OptionError("The model is given twice, as an argument and as --model. Keep one.")
        options["model"] = source
    server_options = ServerOptions.parse(serving | {"trace_text": trace_text})
    if cluster and trace:
        raise OptionError("--trace records one engine. With replicas, read the /trace route.")
    with bind(options.pop("host", host), port) as listener:
        if cluster:
            plan = _plan(cluster, options, server_options)
            about = f"Replicas: {plan.replicas}, on {cluster.get('ray_address', 'a local Ray')}"
            with deployed(plan, cluster.get("ray_address")) as service:
                _run(nullcontext(service), listener, server_options, about)
            return
        _serve_one_engine(options, listener, server_options, trace)


def _serve_one_engine(flags: Flags, listener: socket, server_options: ServerOptions, trace: Path | None) -> None:
    model, arguments = engine_arguments(flags)
    options = EngineOptions.parse(arguments)
    # Only now, so that a mistyped flag does not wait for torch.
    from lorakit.engine.assembly import assemble
    from lorakit.server.service.engine_service import EngineService

    with closing(assemble(model, options)) as core, recording(core, trace, server_options.trace_text):
        _run(closing(EngineService(core, server_options)), listener, server_options, _describe(core))


def _plan(cluster: Flags, flags: Flags, server_options: ServerOptions) -> Plan:
    model, options = engine_arguments(flags)
    if "ray_address" in cluster and "adapter_dir" not in flags:  # the default is a folder of this machine
        options["adapter_dir"] = None
    return Plan(cluster.get("replicas", 1), model, options, server_options)


def _run(service: AbstractContextManager[Service], listener: socket, options: ServerOptions, about: str) -> None:
    from lorakit.server.monitoring.request_log import show_log
    from lorakit.server.running import Server

    server = Server(service, listener, options)
    show_log()
    # From the moment that clients can connect, which is before uvicorn takes the signal over.
    with _handling(signal.SIGTERM, server.handle_exit):
        listen(listener)
        note(about)
        note(f"Listening on {url_of(listener)}", style="bold")
        server.serve_until_stopped()


@contextmanager
def _handling(number: int, handler: Callable[[int, FrameType | None], None]) -> Iterator[None]:
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, before)


def _describe(core: "EngineCore") -> str:
    stats = core.stats()
    folder = core.registry.served_folder
    level = f" ({stats['cpu_level']}, {stats['threads']} threads)" if stats["cpu_level"] else ""
    # Listing reads each adapter's header, and start-up must not grow with their number.
    if folder and any(islice(folder.iterdir(), _MOST_ADAPTERS_LISTED, None)):
        names = [*core.registry.entries, f"those in {folder}"]
        refusals = {}
    else:
        names = core.registry.names()
        refusals = core.registry.refusals()
    quantized = f", quantised ({stats['quantization']})" if stats["quantization"] else ""
    lines = [
        f"Model: {stats['model']}{quantized}, {stats['dtype']}, on the {stats['backend']} backend{level}",
        f"Adapters: {', '.join(names) or 'none'}",
        *(f"Left out {name}: {reason}" for name, reason in refusals.items()),
    ]
    return "\n".join(lines)
