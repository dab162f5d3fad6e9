"""What the words that a user types for an adapter mean."""

import os
from collections.abc import Collection
from pathlib import Path

from lorakit.base.checks import as_path
from lorakit.base.names import default_name
from lorakit.base.options import EXAMPLE_ADAPTERS
from lorakit.display.wording import BASE

BASE_NAMES = (BASE, "none")


def adapter_named(name: str, known: Collection[str]) -> str | None:
    """None is the base, unless an adapter has taken its name."""
    return None if name in BASE_NAMES and name not in known else name


def names_base(argument: str, folder: Path | None) -> bool:
    """Whether an --adapter is the word "base", with no adapter of that name to load."""
    places = [Path(), folder] if folder else [Path()]
    return argument == BASE and not any(is_adapter_folder(place / BASE) for place in places)


def names_adapter(argument: str, folder: Path | None) -> bool:
    """Whether this surely is an adapter. If not, only its files on the hub can tell it from a model."""
    _, source = parse_adapter(argument, folder)
    if source != argument:  # it has a name of its own, or was found in the folder
        return True
    path = as_path(source)
    return is_adapter_folder(path) if os.path.lexists(path) else argument == BASE


def is_adapter_folder(path: Path) -> bool:
    from lorakit.lora.checkpoints import holds_adapter  # here, so that --help does not wait for it

    return holds_adapter(path) and not any(path.glob("model*.safetensors"))


def parse_adapter(argument: str, folder: Path | None) -> tuple[str, str]:
    """NAME=SOURCE, or a source that is named after its last part. A path may hold "=", as in lr=0.1."""
    name, equals, source = argument.partition("=")
    is_path = os.path.lexists(argument) or name.startswith((".", "/", "~", "adapters/"))
    if not equals or is_path:
        name = default_name(argument)
        source = argument
    is_bare_name = source and "/" not in source and not os.path.lexists(source)
    if folder and is_bare_name and os.path.lexists(folder / source):
        source = str((folder / source).absolute())
    return name, source


def adapter_folder(given: str | Path | None) -> Path | None:
    """The folder in which a bare name is looked up."""
    if given:
        return as_path(given)
    return next((folder for folder in (Path("adapters"), EXAMPLE_ADAPTERS) if folder.is_dir()), None)
