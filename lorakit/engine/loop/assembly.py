"""Builds a stepper, with its cache, scheduler and runner."""

from lorakit.base.batch import blocks_for
from lorakit.base.options import EngineOptions
from lorakit.engine import sizes
from lorakit.engine.cache.blocks import BlockPool
from lorakit.engine.cache.manager import CacheManager
from lorakit.engine.images.cache import ImageCache
from lorakit.engine.images.encoder import ImageEncoder
from lorakit.engine.loop.reporter import Reporter
from lorakit.engine.loop.stepper import Stepper
from lorakit.engine.runner import make_runner
from lorakit.engine.scheduler import Scheduler
from lorakit.engine.speculation.drafter import Drafter
from lorakit.engine.speculation.speculator import Speculator
from lorakit.lora.memory import AdapterMemory
from lorakit.models.loading import Model


def make_stepper(
    model: Model,
    options: EngineOptions,
    memory: sizes.MemoryPlan,
    adapters: AdapterMemory,
    drafter: Drafter | None,
    reporter: Reporter,
) -> Stepper:
    decoder, vision = model.decoder, model.vision
    paging = CacheManager(BlockPool(blocks_for(memory.pool_tokens)), reporter, options.prefix_caching)
    images = ImageCache(memory.image_bytes)
    encoder = ImageEncoder(vision, images, reporter, decoder.backend.profile.tiles_per_step)
    batch_tokens = sizes.batch_tokens(decoder, options)
    scheduler = Scheduler(paging, adapters, encoder, reporter, batch_tokens, sizes.scored_tokens(decoder))
    speculator = None
    if drafter:
        image_token = vision.token if vision else None
        speculator = Speculator(drafter, paging, reporter, batch_tokens, options.speculative_tokens, image_token)
    return Stepper(scheduler, make_runner(decoder, memory.pool_tokens, options), speculator, reporter)
