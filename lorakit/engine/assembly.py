"""Builds the parts of an engine."""

import weakref
from dataclasses import replace

from lorakit.batch import blocks_for
from lorakit.config import EngineOptions, Source
from lorakit.engine import sizes
from lorakit.engine.binding import Binding
from lorakit.engine.blocks import BlockPool
from lorakit.engine.device_runner import start_runner
from lorakit.engine.driver import Driver
from lorakit.engine.images.cache import ImageCache
from lorakit.engine.images.encoder import ImageEncoder
from lorakit.engine.images.placing import ImagePlacer
from lorakit.engine.intake import Intake
from lorakit.engine.model_choice import choose_model
from lorakit.engine.paging import Paging
from lorakit.engine.parts import Parts
from lorakit.engine.reporter import Reporter
from lorakit.engine.room import Room
from lorakit.engine.runner import Runner
from lorakit.engine.scheduler import Scheduler
from lorakit.engine.speculation.draft_model import ModelDrafter
from lorakit.engine.speculation.drafter import Drafter
from lorakit.engine.speculation.ngram import NgramDrafter
from lorakit.engine.speculation.partners import Partners
from lorakit.engine.speculation.speculator import Speculator
from lorakit.engine.stepper import Stepper
from lorakit.errors import ModelError, warn
from lorakit.hooks import Hooks
from lorakit.hub import hub_id_of
from lorakit.lora.base import Base
from lorakit.lora.directory import AdapterDirectory
from lorakit.lora.language import LanguageReader
from lorakit.lora.memory import AdapterMemory
from lorakit.lora.reader import VersionReader
from lorakit.lora.registry import AdapterRegistry
from lorakit.lora.watcher import Watcher
from lorakit.models.decoder import Decoder
from lorakit.models.loading import AnyDecoder, Model, load_model


def assemble(source: Source | None, options: EngineOptions) -> Parts:
    folder = options.adapter_dir
    directory = None if folder is None else AdapterDirectory(folder, options.allow_unknown_fields)
    source, options, default_adapter = choose_model(source, options)
    model = load_model(source, options)
    if default_adapter:
        warn(f"That is an adapter, so its base {model.name} is loaded. Requests use {default_adapter!r} by default.")

    reporter = Reporter(Hooks())
    registry = AdapterRegistry(_make_reader(model, options, reporter.hooks), directory, reporter.hooks)
    for name, adapter in options.adapters.items():
        registry.load(name, adapter)
    draft = _load_draft(model, options)
    decoders = [each.decoder for each in (model, draft) if each]
    pool_tokens = options.kv_cache_tokens or sizes.default_pool_tokens(decoders, model.lengths.context)
    drafter, partners = _make_drafter(model, draft, options, pool_tokens)
    for name in options.draft_adapters:
        registry.require_known(name)
    driver = Driver(_make_stepper(model, options, pool_tokens, registry.memory, drafter, reporter))

    base = Binding(None, None, model.language, model.modules.vocabulary_size)
    placer = ImagePlacer(model.vision) if model.vision else None
    intake = Intake(registry, base, default_adapter, Room(model.lengths, pool_tokens), placer)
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
    decoder, vision = model.decoder, model.vision
    paging = Paging(BlockPool(blocks_for(pool_tokens)), reporter, options.prefix_caching)
    images = ImageCache(options.image_cache_memory or sizes.default_image_bytes(model))
    encoder = ImageEncoder(vision, images, reporter, sizes.tiles_per_step(decoder))
    batch_tokens = sizes.batch_tokens(decoder, options)
    scheduler = Scheduler(paging, adapters, encoder, reporter, batch_tokens, sizes.scored_tokens(decoder))
    speculator = None
    if drafter:
        image_token = vision.token if vision else None
        speculator = Speculator(drafter, paging, reporter, batch_tokens, options.speculative_tokens, image_token)
    return Stepper(scheduler, _make_runner(decoder, pool_tokens, options), speculator, reporter)


def _make_runner(decoder: AnyDecoder, pool_tokens: int, options: EngineOptions) -> Runner:
    sizes.require_room(decoder, pool_tokens)
    backend, blocks = decoder.backend, blocks_for(pool_tokens)
    if isinstance(decoder, Decoder) and "cuda" in (backend.name, backend.device.type):
        return start_runner(decoder, blocks, sizes.batch_tokens(decoder, options), options)
    return Runner(decoder, backend.allocate_cache(decoder.cache_shape, blocks))


def _make_reader(model: Model, options: EngineOptions, hooks: Hooks) -> VersionReader:
    backend = model.decoder.backend
    limit = options.adapter_memory or sizes.default_adapter_bytes(model.decoder)
    return VersionReader(
        backend,
        Base(model.name, hub_id_of(model.name), model.modules, backend.dtype),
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
    tokens = min(pool_tokens, sizes.default_pool_tokens([decoder], model.lengths.context))
    drafter = ModelDrafter(
        draft.name,
        _make_runner(decoder, tokens, options),
        Paging(BlockPool(blocks_for(tokens)), Reporter(unheard), options.prefix_caching),
        decoder.modules.vocabulary_size,
        context=draft.lengths.context,
        chunk=sizes.batch_tokens(decoder, options),
        round_cost=decoder.weight_bytes / model.decoder.weight_bytes,
    )
    partners = Partners(
        _make_reader(draft, replace(options, adapter_memory=None), unheard), drafter.partners, options.draft_adapters
    )
    return drafter if options.speculative_tokens != 0 else None, partners
