"""From the engine flags to an open engine."""

from __future__ import annotations

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import lorakit
from lorakit.cli.flags import Flags
from lorakit.config import EngineOptions
from lorakit.errors import OptionError
from lorakit.names import default_name

if TYPE_CHECKING:
    from lorakit.engine.engine import Engine


@dataclass(frozen=True)
class Opened:
    engine: Engine
    named: list[str]  # by --adapter, in order
    adapter_dir: Path | None

    @property
    def first_adapter(self) -> str | None:
        return self.named[0] if self.named else None


def open_engine(flags: Flags) -> Opened:
    model, options = engine_arguments(flags)
    engine = lorakit.Engine(model, **options)
    return Opened(engine, [*filter(None, [engine.default_adapter]), *options["adapters"]], options["adapter_dir"])


def engine_arguments(flags: Flags) -> tuple[str | None, Flags]:
    """The model and the options."""
    options = dict(flags)
    model = options.pop("model", None)
    folder = Path(options["adapter_dir"]).expanduser() if "adapter_dir" in options else default_folder()
    sources: dict[str, str] = {}
    for argument in options.pop("adapter", []):
        name, source = parse_adapter(argument, folder)
        if sources.setdefault(name, source) != source:
            raise OptionError(f"Two adapters are named {name!r}. Name them apart with --adapter NAME=SOURCE.")
    options["draft_adapters"] = dict(parse_adapter(each, None) for each in options.pop("draft_adapter", []))
    options |= {"adapters": sources, "adapter_dir": folder}
    EngineOptions.parse(options)  # before torch takes its seconds to import
    return model, options


def parse_adapter(argument: str, folder: Path | None) -> tuple[str, str]:
    """NAME=SOURCE, or a source that is named after its last part. A path may hold "=", as in lr=0.1."""
    name, equals, source = argument.partition("=")
    if not equals or os.path.lexists(argument) or name.startswith((".", "/", "~", "adapters/")):
        name, source = default_name(argument), argument
    if folder and source and "/" not in source and not os.path.lexists(source) and os.path.lexists(folder / source):
        source = str((folder / source).absolute())
    return name, source


def default_folder() -> Path | None:
    package = Path(lorakit.__file__).parent
    # A wheel has the adapters inside the package. An editable install has them in its checkout.
    candidates = Path("adapters"), package / "bundled_adapters", package.parent / "adapters"
    return next((folder for folder in candidates if folder.is_dir()), None)
