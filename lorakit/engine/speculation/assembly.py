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
from lorakit.models.loading import Model, load_model


def load_draft(model: Model, options: EngineOptions) -> Model | None:
    if options.speculative in ("off", "ngram"):
        return None
    try:
        draft = load_model(options.speculative, replace(options, revision=None, max_model_len=None))
    except ModelError as error:
        raise ModelError('speculative takes "off", "ngram" or a draft model. ', error) from None
    if draft.chat_tokenizer.tokenizer.get_vocab() != model.chat_tokenizer.tokenizer.get_vocab():
        raise ModelError(
            f"{draft.name} cannot draft for {model.name}: ",
            "their tokenizers have different vocabularies.",
        )
    return draft


def make_drafter(
    model: Model,
    draft: Model | None,
    options: EngineOptions,
    memory: sizes.MemoryPlan,
) -> tuple[Drafter | None, DraftAdapters]:
    is_wanted = options.speculative != "off" and options.speculative_tokens != 0
    if draft is None:
        no_adapters = DraftAdapters(None, {}, options.draft_adapters)
        return NgramDrafter() if is_wanted else None, no_adapters

    decoder = draft.decoder
    silent_hooks = Hooks()  # what the draft model caches and loads is in no trace
    tokens = memory.draft_pool_tokens
    drafter = ModelDrafter(
        draft.name,
        make_runner(decoder, tokens, options),
        CacheManager(tokens, options.prefix_caching, Reporter(silent_hooks)),
        decoder.modules.vocabulary_size,
        context=draft.lengths.context,
        max_batch_tokens=sizes.batch_tokens(decoder, options),
        round_cost=decoder.weight_bytes / model.decoder.weight_bytes,
    )
    reader = make_reader(draft, replace(options, adapter_memory=None), silent_hooks)
    adapters = DraftAdapters(reader, drafter.adapters, options.draft_adapters)
    return drafter if is_wanted else None, adapters
