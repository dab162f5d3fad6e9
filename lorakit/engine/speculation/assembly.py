"""Builds the drafter that an engine's options ask for."""

from dataclasses import replace

from lorakit.base.batch import blocks_for
from lorakit.base.errors import ModelError
from lorakit.base.hooks import Hooks
from lorakit.base.options import EngineOptions
from lorakit.engine import sizes
from lorakit.engine.adapter_reading import make_reader
from lorakit.engine.cache.blocks import BlockPool
from lorakit.engine.cache.manager import CacheManager
from lorakit.engine.loop.reporter import Reporter
from lorakit.engine.runner import make_runner
from lorakit.engine.speculation.draft_model import ModelDrafter
from lorakit.engine.speculation.drafter import Drafter
from lorakit.engine.speculation.ngram import NgramDrafter
from lorakit.engine.speculation.partners import Partners
from lorakit.models.loading import Model, load_model


def load_draft(model: Model, options: EngineOptions) -> Model | None:
    if options.speculative in ("off", "ngram"):
        return None
    try:
        draft = load_model(options.speculative, replace(options, revision=None, max_model_len=None))
    except ModelError as error:
        raise ModelError(f'speculative takes "off", "ngram" or a draft model. {error}') from None
    if draft.chat_tokenizer.tokenizer.get_vocab() != model.chat_tokenizer.tokenizer.get_vocab():
        raise ModelError(f"{draft.name} cannot draft for {model.name}: their tokenizers have different vocabularies.")
    return draft


def make_drafter(
    model: Model, draft: Model | None, options: EngineOptions, memory: sizes.MemoryPlan
) -> tuple[Drafter | None, Partners]:
    if draft is None:
        wanted = options.speculative == "ngram" and options.speculative_tokens != 0
        return NgramDrafter() if wanted else None, Partners(None, {}, options.draft_adapters)
    decoder, unheard = draft.decoder, Hooks()
    tokens = memory.draft_pool_tokens
    drafter = ModelDrafter(
        draft.name,
        make_runner(decoder, tokens, options),
        CacheManager(BlockPool(blocks_for(tokens)), Reporter(unheard), options.prefix_caching),
        decoder.modules.vocabulary_size,
        context=draft.lengths.context,
        chunk=sizes.batch_tokens(decoder, options),
        round_cost=decoder.weight_bytes / model.decoder.weight_bytes,
    )
    partners = Partners(
        make_reader(draft, replace(options, adapter_memory=None), unheard), drafter.partners, options.draft_adapters
    )
    return drafter if options.speculative_tokens != 0 else None, partners
