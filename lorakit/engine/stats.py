"""An engine's counters and memory, as plain data."""

from dataclasses import asdict
from typing import Any

from lorakit.engine.cache.costs import CacheCosts
from lorakit.engine.cache.records import CacheUsage
from lorakit.engine.images.encoder import ImageEncoder
from lorakit.engine.intake.limits import LengthLimits
from lorakit.engine.loop.stepper import Stepper
from lorakit.engine.sizes import cache_costs
from lorakit.engine.speculation.speculator import Speculator
from lorakit.lora.registry import AdapterRegistry
from lorakit.models.loading import Model


def gather_stats(
    model: Model,
    registry: AdapterRegistry,
    limits: LengthLimits,
    stepper: Stepper,
) -> dict[str, Any]:
    """Does not wait for a running step, so figures that are read during one may be a step apart."""
    backend = model.decoder.backend
    scheduler = stepper.scheduler
    vision_bytes = model.vision.weight_bytes if model.vision else 0
    return {
        "model": model.name,
        "task": model.capabilities.main_task,
        "backend": backend.name,
        "cpu_level": getattr(backend, "level", None),
        "threads": getattr(backend, "threads", None),
        "device": str(backend.device),
        "dtype": str(backend.dtype).removeprefix("torch."),
        "quantization": model.quantization,
        "max_model_len": limits.lengths.context,
        "requests_running": len(scheduler.running),
        "requests_waiting": len(scheduler.waiting),
        "steps": stepper.hooks.step,
        **asdict(stepper.counters),
        "preemptions": scheduler.preemptions,
        **_speculation_stats(stepper.speculator),
        "weight_bytes": model.decoder.weight_bytes + vision_bytes,
        "kv_cache_tokens": limits.kv_cache_tokens,
        **_cache_stats(scheduler.cache_manager.usage(), cache_costs(model.decoder)),
        **_image_stats(scheduler.image_encoder),
        **_adapter_stats(registry, stepper),
    }


def _cache_stats(usage: CacheUsage, costs: CacheCosts) -> dict[str, Any]:
    blocks, window_blocks, state_slots = usage
    return {
        "kv_blocks_in_use": blocks.in_use,
        "kv_blocks_cached": blocks.cached,
        "kv_blocks_evicted": blocks.evicted,
        "kv_bytes": costs.kv_bytes(blocks.held, window_blocks.held),
        "window_blocks": window_blocks.total,
        "window_blocks_in_use": window_blocks.in_use,
        "window_blocks_cached": window_blocks.cached,
        "window_blocks_evicted": window_blocks.evicted,
        "state_slots": state_slots.total,
        "state_slots_in_use": state_slots.in_use,
        "state_slots_cached": state_slots.cached,
        "state_slots_evicted": state_slots.evicted,
        "state_bytes": state_slots.held * costs.slot_bytes,
    }


def _speculation_stats(speculator: Speculator | None) -> dict[str, Any]:
    if speculator is None:
        return {"speculative": "off", "drafts": {}}
    totals = speculator.totals.copy()  # a step may be adding to them
    return {
        "speculative": speculator.drafter.name,
        "drafts": {name: dict(counts) for name, counts in totals.items()},
    }


def _image_stats(encoder: ImageEncoder) -> dict[str, Any]:
    return {
        "image_tiles_encoded": encoder.tiles_encoded,
        "image_tiles_pinned": encoder.cache.pinned,
        "image_tiles_evicted": encoder.cache.evictions,
        "image_cache_memory": encoder.cache.limit,
        "image_bytes": encoder.cache.nbytes,
    }


def _adapter_stats(registry: AdapterRegistry, stepper: Stepper) -> dict[str, Any]:
    resident = registry.resident()
    # Each lease is read once, since a step may end its sequence meanwhile.
    leases = filter(None, [sequence.lease for sequence in stepper.sequences()])
    pinned = {weights for lease in leases for weights, _ in lease.terms}
    return {
        "adapters_resident": len(resident),
        "adapters_pinned": len(pinned),
        "adapters_evicted": stepper.scheduler.adapter_memory.evictions,
        "adapter_memory": stepper.scheduler.adapter_memory.limit,
        "adapter_bytes": sum(weights.nbytes for weights in resident),
    }
