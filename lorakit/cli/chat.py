"""`lorakit chat`."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Annotated

import typer

from lorakit.base.checks import Checker
from lorakit.base.errors import OptionError
from lorakit.cli.destinations import TraceFile
from lorakit.cli.flags import Flags, answer_flags, engine_flags, sampling_flags, sampling_settings
from lorakit.cli.keys import AdminKey, ApiKey
from lorakit.cli.naming import adapter_folder, adapter_named, names_adapter
from lorakit.cli.opening import note_ignored, open_engine
from lorakit.cli.repl.conversation import Conversation
from lorakit.cli.repl.local import LocalResponder
from lorakit.cli.repl.responder import Responder
from lorakit.display.wording import BASE


@answer_flags
@sampling_flags
@engine_flags
def chat(
    source: Annotated[
        str | None, typer.Argument(help="The adapter to start on, or a model: a folder, a hub id or a name.")
    ] = None,
    *,
    system: Annotated[str | None, typer.Option(help="The system message.")] = None,
    url: Annotated[str | None, typer.Option(help="Talk to the lorakit server there, and load no model.")] = None,
    api_key: ApiKey = None,
    admin_key: AdminKey = None,
    history: Annotated[bool, typer.Option(help="Keep what is typed, for Up and Ctrl-R in later chats.")] = True,
    trace: TraceFile = None,
    options: Flags,
    sampling: Flags,
    answers: Flags,
) -> None:
    """Talk to the model and its adapters. Starts on SOURCE, or on the first --adapter."""
    # Imported here, so that --help does not wait for prompt_toolkit.
    from lorakit.cli.repl.loop import run
    from lorakit.cli.repl.session import Session
    from lorakit.cli.repl.settings import checked

    if system is not None:
        Checker(OptionError).text("--system", system)
    given = sampling | answers
    if "chat_template_kwargs" in options:  # as the chat's own, /set shows them and a server gets them
        given["chat_template_kwargs"] = options.pop("chat_template_kwargs")
    chosen = checked({name: value for name, value in sampling_settings(given).items() if name in given})
    if source is not None:
        options = _with_source(options, source, has_model=url is not None or "model" in options)
    if url is None:  # noqa: SIM108
        connection = _own_engine(options, trace)
    else:
        connection = _server(url, api_key, admin_key, options, trace)
    with connection as (responder, adapter):
        session = Session(responder, Conversation(system=system, settings=chosen))
        if adapter == BASE:
            adapter = adapter_named(adapter, responder.adapters())
        session.switch(adapter)
        raise typer.Exit(run(session, keep_history=history))


def _with_source(options: Flags, source: str, has_model: bool) -> Flags:
    """In the model's place, the engine finds out for itself whether a hub id is an adapter."""
    if has_model or names_adapter(source, adapter_folder(options.get("adapter_dir"))):
        return options | {"adapter": [source, *options.get("adapter", [])]}
    return options | {"model": source}


@contextmanager
def _own_engine(options: Flags, trace_file: Path | None) -> Iterator[tuple[Responder, str | None]]:
    opened = open_engine(options)
    # /why reads the trace, so one is recorded even without a file.
    with opened.engine as engine, engine.trace(trace_file) as trace:
        yield LocalResponder(opened, trace), next(iter(opened.names), None)


@contextmanager
def _server(
    url: str, api_key: str | None, admin_key: str | None, options: Flags, trace_file: Path | None
) -> Iterator[tuple[Responder, str | None]]:
    from lorakit.cli.repl.remote import RemoteResponder
    from lorakit.cli.server_client import ServerClient

    if trace_file:
        raise OptionError("--trace records an engine, and with --url that is the server's. Pass it to `lorakit serve`.")
    note_ignored(options, used=("adapter",))
    with closing(ServerClient(url, api_key, admin_key)) as server:
        first_adapter = next(iter(options.get("adapter", [])), None)
        yield RemoteResponder(server), first_adapter
