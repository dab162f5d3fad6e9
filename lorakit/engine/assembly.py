"""Builds the parts of an engine."""

from dataclasses import replace
from functools import partial

from lorakit.backends.choice import with_fallback
from lorakit.base.errors import OptionError, warn
from lorakit.base.hooks import Hooks
from lorakit.base.options import EngineOptions, Source
from lorakit.engine import sizes
from lorakit.engine.adapter_reading import make_reader
from lorakit.engine.core import EngineCore
from lorakit.engine.images.placing import ImagePlacer
from lorakit.engine.intake.adapter_selection import AdapterSelection
from lorakit.engine.intake.intake import Intake
from lorakit.engine.intake.limits import LengthLimits
from lorakit.engine.loop.assembly import make_stepper
from lorakit.engine.loop.driver import Driver
from lorakit.engine.loop.forks import ForkGuard
from lorakit.engine.loop.reporter import Reporter
from lorakit.engine.model_choice import choose_model
from lorakit.engine.speculation.assembly import load_draft_model, make_drafter
from lorakit.lora.directory import AdapterDirectory
from lorakit.lora.registry import AdapterRegistry
from lorakit.lora.watcher import Watcher
from lorakit.models.loading import Model, load_model
from lorakit.text.template_variables import refuse_reserved


def assemble(source: Source | None, options: EngineOptions) -> EngineCore:
    return with_fallback(partial(_assemble, source), options)


def _assemble(source: Source | None, options: EngineOptions) -> EngineCore:
    folder = options.adapter_dir
    directory = None if folder is None else AdapterDirectory(folder, options.allow_unknown_fields)
    source, options, default_adapter = choose_model(source, options)
    model = load_model(source, options)
    if model.has_own_cache:
        options = _without_shared_cache(model, options)
    refuse_reserved(options.chat_template_kwargs, model.chat_tokenizer.tokenizer, OptionError)
    if default_adapter:
        warn(f"That is an adapter, so its base {model.name} is loaded. Requests use {default_adapter!r} by default.")

    reporter = Reporter(Hooks())
    reader = make_reader(model, options, reporter.hooks)
    registry = AdapterRegistry(reader, directory, reporter.hooks, is_watched=options.watch)
    for name, adapter in options.adapters.items():
        registry.load(name, adapter)
    draft_model = load_draft_model(model, options)
    memory_plan = sizes.plan_memory(model, draft_model, options, registry)
    registry.memory.limit = memory_plan.adapter_bytes
    drafter, draft_adapters = make_drafter(model, draft_model, options, memory_plan)
    for name in options.draft_adapters:
        registry.require_known(name)
    stepper = make_stepper(model, options, memory_plan, registry.memory, drafter, reporter)
    driver = Driver(stepper, ForkGuard(holds_gpu=not model.decoder.backend.profile.survives_fork))

    no_adapter = AdapterSelection(
        None, None, model.chat_tokenizer, model.modules.vocabulary_size, {None: model.capabilities}
    )
    placer = ImagePlacer(model.vision) if model.vision else None
    limits = LengthLimits(model.lengths, memory_plan.kv_cache_tokens)
    intake = Intake(
        registry, no_adapter, default_adapter, limits, placer, model.obstacle_to_images, options.chat_template_kwargs
    )
    watcher = Watcher(registry, driver.flush)
    if options.watch:
        watcher.start()
    return EngineCore(model, registry, intake, driver, watcher, draft_adapters)


def _without_shared_cache(model: Model, options: EngineOptions) -> EngineOptions:
    """The defaults give way, as the model's warning says. Speculation that was asked for is refused."""
    has_draft_model = options.speculative not in ("off", "ngram")
    if has_draft_model or (options.speculative_tokens and options.speculative != "off"):
        option = "speculative" if has_draft_model else "speculative_tokens"
        raise OptionError(
            f"{option} cannot be used: {model.name} runs on transformers' own cache, "
            "which cannot take back a wrong guess. Leave it out.",
            field=option,
        )
    return replace(options, prefix_caching=False, speculative="off")
