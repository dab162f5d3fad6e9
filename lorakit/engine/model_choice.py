"""Which base model an engine's arguments mean."""

from dataclasses import replace

from lorakit.base.errors import ModelError, OptionError, warn
from lorakit.base.hub import Repository
from lorakit.base.names import default_name
from lorakit.base.options import DEFAULT_MODEL, EngineOptions, Source
from lorakit.lora.source import CONFIG_FILE, holds_adapter, open_source


def choose_model(source: Source | None, options: EngineOptions) -> tuple[Source, EngineOptions, str | None]:
    """If `source` is an adapter, it joins those of the options, and the last result is its name there."""
    name = default_name(source) if source is not None and _is_adapter(source, options) else None
    if name:
        adapter = f"{source}@{options.revision}" if options.revision else source
        source, options = None, replace(options, revision=None, adapters={name: adapter, **options.adapters})
    # Read in any case: a mistyped adapter should be reported before a long download, not after it.
    bases = {open_source(each).config(options.allow_unknown_fields).base_name for each in options.adapters.values()}
    return _implied_model(bases) if source is None else source, options, name


def _is_adapter(source: Source, options: EngineOptions) -> bool:
    repository = Repository(source, ModelError, options.revision)
    if repository.folder is None:
        return not repository.file("config.json") and bool(repository.file(CONFIG_FILE))
    # Some trainers save the base's config beside an adapter, so only weights make a folder a model.
    if not any(repository.folder.glob("model*.safetensors")):
        return holds_adapter(repository.folder)
    if repository.file(CONFIG_FILE):
        warn(f"{source} holds a model and an adapter. Only the model is loaded: give the adapter as one to use it.")
    return False


def _implied_model(bases: set[str | None]) -> str:
    if not bases:
        return DEFAULT_MODEL
    named = sorted(filter(None, bases))
    if len(named) != 1:
        found = f"several: {', '.join(named)}" if named else "none"
        raise OptionError(f"Say which model to load. The adapters must name one base, and they name {found}.")
    return named[0]
