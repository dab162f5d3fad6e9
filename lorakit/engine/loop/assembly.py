"""Builds a stepper, with its caches, scheduler and runner."""

from lorakit.base.options import EngineOptions
from lorakit.engine import sizes
from lorakit.engine.cache.manager import CacheManager
from lorakit.engine.images.cache import ImageCache
from lorakit.engine.images.encoder import ImageEncoder
from lorakit.engine.loop.reporter import Reporter
from lorakit.engine.loop.stepper import Stepper
from lorakit.engine.runner import make_runner
from lorakit.engine.scheduler import Scheduler
from lorakit.engine.speculation.assembly import traffic_of
from lorakit.engine.speculation.drafter import Drafter
from lorakit.engine.speculation.speculator import Speculator
from lorakit.lora.memory import AdapterMemory
from lorakit.models.loading import Model


def make_stepper(
    model: Model,
    options: EngineOptions,
    memory_plan: sizes.MemoryPlan,
    adapter_memory: AdapterMemory,
    drafter: Drafter | None,
    reporter: Reporter,
) -> Stepper:
    decoder = model.decoder
    cache_manager = CacheManager(memory_plan.cache, options.prefix_caching, reporter)
    image_cache = ImageCache(memory_plan.image_bytes)
    tiles_per_step = decoder.backend.profile.tiles_per_step
    image_encoder = ImageEncoder(model.vision, image_cache, reporter, tiles_per_step)
    max_batch_tokens = sizes.max_batch_tokens(decoder, options)
    max_prompt_logits = sizes.max_prompt_logits(decoder)
    scheduler = Scheduler(
        cache_manager,
        adapter_memory,
        image_encoder,
        reporter,
        max_batch_tokens,
        max_prompt_logits,
    )
    speculator = None
    if drafter:
        speculator = Speculator(
            drafter,
            cache_manager,
            reporter,
            max_batch_tokens,
            fixed_length=options.speculative_tokens,
            image_token=model.vision.token if model.vision else None,
            traffic=traffic_of(model),
        )
    runner = make_runner(model, memory_plan.cache)
    return Stepper(scheduler, runner, speculator, reporter)
