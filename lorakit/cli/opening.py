"""From the engine flags to an open engine."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import lorakit
from lorakit.base.errors import OptionError
from lorakit.base.options import EngineOptions
from lorakit.cli.flags import Flags, flag_name
from lorakit.cli.naming import adapter_folder, names_base, parse_adapter
from lorakit.cli.terminal import note
from lorakit.display.wording import BASE

if TYPE_CHECKING:
    from lorakit.api import Engine


@dataclass(frozen=True)
class Opened:
    engine: Engine
    sources: dict[str, str]  # of the adapters that the flags name, in order
    draft_sources: dict[str, str]  # by the name of the adapter that each guesses for
    adapter_dir: Path | None
    names: list[str]  # as `adapter_names` gives them


def open_engine(flags: Flags) -> Opened:
    model, options = engine_arguments(flags)
    engine = lorakit.Engine(model, **options)
    sources = options["adapters"]
    if engine.default_adapter:  # it was given as --model
        revision = options.get("revision")
        source = f"{model}@{revision}" if revision else model
        sources = {engine.default_adapter: source} | sources
    names = adapter_names(flags, engine.default_adapter)
    return Opened(engine, sources, options["draft_adapters"], options["adapter_dir"], names)


def adapter_names(flags: Flags, given_as_model: str | None) -> list[str]:
    """Those that the flags name, "base" included. A command that uses one takes the first."""
    folder = adapter_folder(flags.get("adapter_dir"))
    names = [parse_adapter(argument, folder)[0] for argument in flags.get("adapter", [])]
    if given_as_model:  # which comes first, unless the base is asked for in its place
        names.insert(1 if names[:1] == [BASE] else 0, given_as_model)
    return list(dict.fromkeys(names))


def engine_arguments(flags: Flags) -> tuple[str | None, Flags]:
    """The model and the options."""
    options = dict(flags)
    model = options.pop("model", None)
    folder = adapter_folder(options.get("adapter_dir"))
    to_load = [argument for argument in options.pop("adapter", []) if not names_base(argument, folder)]
    options |= {
        "adapters": _sources("--adapter", to_load, folder),
        "draft_adapters": _sources("--draft-adapter", options.pop("draft_adapter", []), None),
        "adapter_dir": folder,
    }
    EngineOptions.parse(options)  # before torch takes its seconds to import
    return model, options


def _sources(flag: str, arguments: list[str], folder: Path | None) -> dict[str, str]:
    sources: dict[str, str] = {}
    for argument in arguments:
        name, source = parse_adapter(argument, folder)
        if sources.setdefault(name, source) != source:
            raise OptionError(f"Two adapters are named {name!r}. Name them apart with {flag} NAME=SOURCE.")
    return sources


def note_ignored(flags: Flags, used: tuple[str, ...]) -> None:
    """With --url. Not an error, since they may come from LORAKIT_* variables that are meant for the server."""
    ignored = [flag_name(name) for name in flags if name not in used]
    if ignored:
        note(f"Ignoring {', '.join(ignored)}: with --url, the server's own options hold.", style="yellow")
