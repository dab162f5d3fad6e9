"""Builds the drafter that an engine's options ask for."""

from dataclasses import replace

from lorakit.base.errors import ModelError
from lorakit.base.hooks import Hooks
from lorakit.base.options import EngineOptions
from lorakit.engine import sizes
from lorakit.engine.adapter_reading import make_reader
from lorakit.engine.cache.manager import CacheManager
from lorakit.engine.loop.reporter import Reporter
from lorakit.engine.runner import make_runner
from lorakit.engine.speculation.draft_adapters import DraftAdapters
from lorakit.engine.speculation.draft_model import ModelDrafter
from lorakit.engine.speculation.drafter import Drafter
from lorakit.engine.speculation.ngram import NgramDrafter
from lorakit.models.decoder import Decoder
from lorakit.models.loading import Model, load_model
from lorakit.models.traffic import WeightTraffic


def traffic_of(model: Model) -> WeightTraffic:
    """transformers' own layers count as dense."""
    decoder = model.decoder
    return decoder.traffic if isinstance(decoder, Decoder) else WeightTraffic(decoder.weight_bytes)


def load_draft_model(model: Model, options: EngineOptions) -> Model | None:
    if options.speculative in ("off", "ngram"):
        return None
    draft_options = replace(options, revision=None, max_model_len=None)
    try:
        draft_model = load_model(options.speculative, draft_options, is_draft=True)
    except ModelError as error:
        raise ModelError('speculative takes "off", "ngram" or a draft model. ', error) from None
    if "generate" not in draft_model.capabilities.tasks:
        raise ModelError(f"{draft_model.name} is {draft_model.capabilities.noun}, so it cannot draft.")
    if draft_model.has_own_cache:
        raise ModelError(
            f"{draft_model.name} cannot draft: it runs on transformers' own cache, ",
            "which cannot take back a wrong guess.",
        )
    if draft_model.chat_tokenizer.tokenizer.get_vocab() != model.chat_tokenizer.tokenizer.get_vocab():
        raise ModelError(
            f"{draft_model.name} cannot draft for {model.name}: ",
            "their tokenizers have different vocabularies.",
        )
    return draft_model


def make_drafter(
    model: Model,
    draft_model: Model | None,
    options: EngineOptions,
    memory_plan: sizes.MemoryPlan,
) -> tuple[Drafter | None, DraftAdapters]:
    is_wanted = options.speculative != "off" and options.speculative_tokens != 0
    if draft_model is None:
        no_adapters = DraftAdapters(None, {}, options.draft_adapters)
        return (NgramDrafter() if is_wanted else None), no_adapters

    decoder = draft_model.decoder
    silent_hooks = Hooks()  # what the draft model caches and loads is in no trace
    cache_plan = memory_plan.draft_cache
    assert cache_plan is not None
    drafter = ModelDrafter(
        draft_model.name,
        make_runner(draft_model, cache_plan),
        CacheManager(cache_plan, options.prefix_caching, Reporter(silent_hooks)),
        decoder.modules.vocabulary_size,
        context=draft_model.lengths.context,
        max_batch_tokens=sizes.max_batch_tokens(decoder, options),
        round_cost=traffic_of(draft_model).step_bytes(1) / traffic_of(model).step_bytes(1),
    )
    reader = make_reader(draft_model, replace(options, adapter_memory=None), silent_hooks)
    adapters = DraftAdapters(reader, drafter.adapters, options.draft_adapters)
    return (drafter if is_wanted else None), adapters
