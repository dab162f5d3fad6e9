"""Builds the parts of an engine, with the sizes that its options leave open fitted to the machine."""

import weakref
from dataclasses import replace

from lorakit.batch import BLOCK_TOKENS, blocks_for
from lorakit.config import DEFAULT_MODEL, EngineOptions, Source
from lorakit.engine.binding import Binding
from lorakit.engine.blocks import BlockPool
from lorakit.engine.device_runner import start_runner
from lorakit.engine.driver import Driver
from lorakit.engine.images.cache import ImageCache
from lorakit.engine.images.encoder import ImageEncoder
from lorakit.engine.images.placing import ImagePlacer
from lorakit.engine.intake import Intake
from lorakit.engine.paging import Paging
from lorakit.engine.parts import Parts as Parts
from lorakit.engine.pool_size import default_pool_tokens, free_memory, require_room
from lorakit.engine.reporter import Reporter
from lorakit.engine.runner import Runner
from lorakit.engine.scheduler import Scheduler
from lorakit.engine.speculation.draft_model import ModelDrafter
from lorakit.engine.speculation.drafter import Drafter
from lorakit.engine.speculation.ngram import NgramDrafter
from lorakit.engine.speculation.partners import Partners
from lorakit.engine.speculation.speculator import Speculator
from lorakit.engine.stepper import Stepper
from lorakit.errors import ModelError, OptionError, warn
from lorakit.hooks import Hooks
from lorakit.hub import Repository
from lorakit.lora.base import Base
from lorakit.lora.directory import AdapterDirectory
from lorakit.lora.language import LanguageReader
from lorakit.lora.memory import AdapterMemory
from lorakit.lora.reader import VersionReader
from lorakit.lora.registry import AdapterRegistry
from lorakit.lora.source import CONFIG_FILE, holds_adapter, open_source
from lorakit.lora.watcher import Watcher
from lorakit.models.decoder import Decoder
from lorakit.models.loading import AnyDecoder, Model, load_model
from lorakit.names import default_name

_ADAPTER_SHARE_OF_FREE_MEMORY = 0.25
_IMAGE_SHARE_OF_FREE_MEMORY = 0.1
_IMAGE_CACHE_BYTES = 256 * 2**20
_TILES_A_STEP_ON_A_CARD = 8
_SCORED_LOGIT_BYTES, _SCORED_LOGIT_BYTES_ON_A_CARD = 16 * 2**20, 128 * 2**20


def assemble(source: Source | None, options: EngineOptions) -> Parts:
    default_adapter = default_name(source) if source is not None and _is_adapter(source, options) else None
    if default_adapter:
        adapter = f"{source}@{options.revision}" if options.revision else source
        source, options = None, replace(options, revision=None, adapters={default_adapter: adapter, **options.adapters})
    # A mistyped adapter should be reported before a long download, not after it.
    directory = (
        None if options.adapter_dir is None else AdapterDirectory(options.adapter_dir, options.allow_unknown_fields)
    )
    bases = {open_source(each).config(options.allow_unknown_fields).base_name for each in options.adapters.values()}
    model = load_model(_implied_model(bases) if source is None else source, options)
    if default_adapter:
        warn(f"That is an adapter, so its base {model.name} is loaded. Requests use {default_adapter!r} by default.")

    reporter = Reporter(Hooks())
    registry = AdapterRegistry(_make_reader(model, options, reporter.hooks), directory, reporter.hooks)
    for name, adapter in options.adapters.items():
        registry.load(name, adapter)
    draft = _load_draft(model, options)
    decoders = [each.decoder for each in (model, draft) if each]
    pool_tokens = options.kv_cache_tokens or default_pool_tokens(decoders, model.lengths.context)
    drafter, partners = _make_drafter(model, draft, options, pool_tokens)
    driver = Driver(_make_stepper(model, options, pool_tokens, registry.memory, drafter, reporter))
    base = Binding(None, None, model.language, model.modules.vocabulary_size)
    placer = ImagePlacer(model.vision) if model.vision else None
    intake = Intake(registry, base, default_adapter, model.lengths, pool_tokens, placer)
    watcher = Watcher(registry, driver.flush)
    if options.watch:
        watcher.start()
    return Parts(model, registry, intake, driver, watcher, partners)


def _make_stepper(
    model: Model,
    options: EngineOptions,
    pool_tokens: int,
    adapters: AdapterMemory,
    drafter: Drafter | None,
    reporter: Reporter,
) -> Stepper:
    paging = Paging(BlockPool(blocks_for(pool_tokens)), reporter, options.prefix_caching)
    decoder, batch_tokens = model.decoder, _batch_tokens(model, options)
    logit_bytes = _SCORED_LOGIT_BYTES_ON_A_CARD if decoder.backend.device.type == "cuda" else _SCORED_LOGIT_BYTES
    scored_tokens = max(BLOCK_TOKENS, logit_bytes // (4 * decoder.modules.vocabulary_size))
    scheduler = Scheduler(
        paging, adapters, _make_encoder(model, options, reporter), reporter, batch_tokens, scored_tokens
    )
    image_token = model.vision.token if model.vision else None
    speculator = (
        Speculator(drafter, paging, reporter, batch_tokens, options.speculative_tokens, image_token)
        if drafter
        else None
    )
    return Stepper(scheduler, _make_runner(decoder, pool_tokens, batch_tokens, options), speculator, reporter)


def _make_runner(decoder: AnyDecoder, pool_tokens: int, batch_tokens: int, options: EngineOptions) -> Runner:
    require_room(decoder, pool_tokens)
    backend, blocks = decoder.backend, blocks_for(pool_tokens)
    if isinstance(decoder, Decoder) and "cuda" in (backend.name, backend.device.type):
        return start_runner(decoder, blocks, batch_tokens, options)
    return Runner(decoder, backend.allocate_cache(decoder.cache_shape, blocks))


def _batch_tokens(model: Model, options: EngineOptions) -> int:
    """Enough rows for the device's full multiply rate. More would keep decoding neighbours waiting longer."""
    return options.max_batch_tokens or (2048 if model.decoder.backend.device.type == "cuda" else 256)


def _make_encoder(model: Model, options: EngineOptions, reporter: Reporter) -> ImageEncoder:
    device, vision = model.decoder.backend.device, model.vision
    affordable = int(_IMAGE_SHARE_OF_FREE_MEMORY * free_memory(device)) if vision else 0
    # Cross-attention holds its images for a whole answer, so there the limit also decides how many run.
    default = affordable if vision and vision.memory_bytes else min(affordable, _IMAGE_CACHE_BYTES)
    cache = ImageCache(options.image_cache_memory or default)
    return ImageEncoder(vision, cache, reporter, tiles_per_step=1 if device.type == "cpu" else _TILES_A_STEP_ON_A_CARD)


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


def _make_reader(model: Model, options: EngineOptions, hooks: Hooks) -> VersionReader:
    backend = model.decoder.backend
    limit = options.adapter_memory or int(_ADAPTER_SHARE_OF_FREE_MEMORY * free_memory(backend.device))
    return VersionReader(
        backend,
        Base(model.name, model.modules, backend.dtype),
        LanguageReader(model.language, model.config),
        AdapterMemory(limit, hooks),
        evicts_named=options.adapter_memory is not None,
        allow_unknown_fields=options.allow_unknown_fields,
        known=weakref.WeakValueDictionary(),
    )


def _load_draft(model: Model, options: EngineOptions) -> Model | None:
    if options.speculative in ("off", "ngram"):
        return None
    try:
        draft = load_model(options.speculative, replace(options, revision=None, max_model_len=None))
    except ModelError as error:
        raise ModelError(f'speculative takes "off", "ngram" or a draft model. {error}') from None
    if draft.language.tokenizer.get_vocab() != model.language.tokenizer.get_vocab():
        raise ModelError(f"{draft.name} cannot draft for {model.name}: their tokenizers have different vocabularies.")
    return draft


def _make_drafter(
    model: Model, draft: Model | None, options: EngineOptions, pool_tokens: int
) -> tuple[Drafter | None, Partners]:
    if draft is None:
        wanted = options.speculative == "ngram" and options.speculative_tokens != 0
        return NgramDrafter() if wanted else None, Partners(None, {}, options.draft_adapters)
    decoder, unheard = draft.decoder, Hooks()
    tokens = min(pool_tokens, default_pool_tokens([decoder], model.lengths.context))
    drafter = ModelDrafter(
        draft.name,
        _make_runner(decoder, tokens, _batch_tokens(model, options), options),
        Paging(BlockPool(blocks_for(tokens)), Reporter(unheard), options.prefix_caching),
        decoder.modules.vocabulary_size,
        context=draft.lengths.context,
        chunk=_batch_tokens(model, options),
        round_cost=decoder.weight_bytes / model.decoder.weight_bytes,
    )
    partners = Partners(
        _make_reader(draft, replace(options, adapter_memory=None), unheard), drafter.partners, options.draft_adapters
    )
    return drafter if options.speculative_tokens != 0 else None, partners


def _implied_model(bases: set[str | None]) -> str:
    if not bases:
        return DEFAULT_MODEL
    named = sorted(filter(None, bases))
    if len(named) != 1:
        found = f"several: {', '.join(named)}" if named else "none"
        raise OptionError(f"Say which model to load. The adapters must name one base, and they name {found}.")
    return named[0]
