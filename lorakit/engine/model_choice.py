"""Which base model an engine's arguments mean."""

from dataclasses import replace

from lorakit.base.errors import ModelError, OptionError, warn
from lorakit.base.hub import ModelIdentity, Repository, is_path
from lorakit.base.names import default_name
from lorakit.base.options import DEFAULT_MODEL, EngineOptions, Source
from lorakit.lora import quantization
from lorakit.lora.checkpoints import holds_adapter
from lorakit.lora.config import CONFIG_FILE, AdapterConfig
from lorakit.lora.source import is_run_without_checkpoint, open_source

_MODEL_WEIGHTS = ("model.safetensors.index.json", "model.safetensors")


def choose_model(source: Source | None, options: EngineOptions) -> tuple[Source, EngineOptions, str | None]:
    """If `source` is an adapter, it joins those of the options, and the last result is its name there."""
    default_adapter = None
    if source is not None and _is_adapter(source, options):
        default_adapter = default_name(source)
        adapter = f"{source}@{options.revision}" if options.revision else source
        options = replace(options, revision=None, adapters={default_adapter: adapter, **options.adapters})
        source = None
    # Read in any case: a mistyped adapter should be reported before a long download, not after it.
    configs = _read_configs(options)
    if source is not None:
        return source, options, None
    if not options.adapters:
        return DEFAULT_MODEL, options, None
    model = _implied_model(configs)
    if options.revision is None and not is_path(model):
        options = replace(options, revision=_implied_revision(configs))
    if options.quantize is None:
        options = replace(options, quantize=implied_quantize(configs, model, options.revision))
    return model, options, default_adapter


def implied_quantize(configs: list[AdapterConfig], model: str, revision: str | None) -> str | None:
    """Where every adapter is known to have been trained on this model after bitsandbytes quantised it."""
    kinds = {config.base_quantization for config in configs}
    is_qlora = kinds <= {quantization.NF4, quantization.NF4_AS_UNSLOTH}
    if not is_qlora or quantization.name_of_files(ModelIdentity.of(model, revision)):
        return None
    # On most models the two are the same. On the others, an adapter that wants the other gets a warning.
    return kinds.pop() if len(kinds) == 1 else quantization.NF4


def _is_adapter(source: Source, options: EngineOptions) -> bool:
    repository = Repository(source, ModelError, options.revision)
    if repository.folder is None:
        if repository.first_of("config.json", CONFIG_FILE) == CONFIG_FILE:
            return True
        # A classifier has its labels in a config.json, so that file alone does not make a model.
        return bool(repository.file(CONFIG_FILE)) and not any(map(repository.file, _MODEL_WEIGHTS))
    # Some trainers save the base's config beside an adapter, so only weights make a folder a model.
    if not any(repository.folder.glob("model*.safetensors")):
        is_awaited = options.watch and not repository.file("config.json")
        return is_awaited or holds_adapter(repository.folder)
    if repository.file(CONFIG_FILE):
        warn(f"{source} holds a model and an adapter. Only the model is loaded: give the adapter as one to use it.")
    return False


def _read_configs(options: EngineOptions) -> list[AdapterConfig]:
    configs = []
    for source in options.adapters.values():
        if not (options.watch and is_run_without_checkpoint(source)):
            configs.append(open_source(source).config(options.allow_unknown_fields))
    return configs


def _implied_model(configs: list[AdapterConfig]) -> str:
    if not configs:
        raise OptionError("Say which model to load. The run has no checkpoint yet that would name its base.")
    names = sorted({config.base_name for config in configs if config.base_name})
    if len(names) != 1:
        found = f"several: {', '.join(names)}" if names else "none"
        raise OptionError(f"Say which model to load. The adapters must name one base, and they name {found}.")
    return names[0]


def _implied_revision(configs: list[AdapterConfig]) -> str | None:
    revisions = sorted({config.base_revision or "main" for config in configs if config.base_name})
    if len(revisions) > 1:
        raise OptionError(
            f"Say which revision of the model to load. The adapters were trained on several: {', '.join(revisions)}."
        )
    return None if revisions == ["main"] else revisions[0]
