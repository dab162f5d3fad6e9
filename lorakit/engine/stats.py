"""An engine's counters and memory, as plain data."""

from dataclasses import asdict
from typing import Any

from lorakit.base.batch import BLOCK_TOKENS
from lorakit.engine.intake.limits import LengthLimits
from lorakit.engine.loop.stepper import Stepper
from lorakit.engine.sizes import token_bytes
from lorakit.lora.registry import AdapterRegistry
from lorakit.models.loading import Model


def gather_stats(model: Model, registry: AdapterRegistry, limits: LengthLimits, stepper: Stepper) -> dict[str, Any]:
    """Takes no turn, so it answers at once, but figures read during a step may be a step apart."""
    decoder = model.decoder
    backend, scheduler, pool = decoder.backend, stepper.scheduler, stepper.scheduler.pool
    block_bytes = BLOCK_TOKENS * token_bytes(decoder)
    resident = registry.resident()
    leases = [sequence.lease for sequence in stepper.sequences()]
    speculator, images, vision = stepper.speculator, scheduler.images, model.vision
    return {
        "model": model.name,
        "backend": backend.name,
        "cpu_level": getattr(backend, "level", None),
        "threads": getattr(backend, "threads", None),
        "device": str(backend.device),
        "dtype": str(backend.dtype).removeprefix("torch."),
        "max_model_len": limits.lengths.context,
        "requests_running": len(scheduler.running),
        "requests_waiting": len(scheduler.waiting),
        "steps": stepper.hooks.step,
        **asdict(stepper.counters),
        "preemptions": scheduler.preemptions,
        "speculative": speculator.drafter.name if speculator else "off",
        "drafts": {name: dict(totals) for name, totals in list(speculator.totals.items())} if speculator else {},
        "weight_bytes": decoder.weight_bytes + (vision.weight_bytes if vision else 0),
        "kv_cache_tokens": limits.pool_tokens,
        "kv_blocks_in_use": pool.in_use,
        "kv_blocks_cached": pool.idle,
        "kv_blocks_evicted": pool.evictions,
        "kv_bytes": (pool.in_use + pool.idle) * block_bytes,
        "image_tiles_encoded": images.tiles_encoded,
        "image_tiles_pinned": images.cache.pinned,
        "image_tiles_evicted": images.cache.evictions,
        "image_cache_memory": images.cache.limit,
        "image_bytes": images.cache.nbytes,
        "adapters_resident": len(resident),
        "adapters_pinned": len({weights for lease in leases if lease for weights, _ in lease.terms}),
        "adapters_evicted": scheduler.adapters.evictions,
        "adapter_memory": scheduler.adapters.limit,
        "adapter_bytes": sum(weights.nbytes for weights in resident),
    }
