"""What the command says, as plain data."""

from dataclasses import asdict
from typing import Any

from lorakit.base.errors import ModelError
from lorakit.base.hub import Repository
from lorakit.base.options import EngineOptions
from lorakit.engine.cache.costs import CacheCosts
from lorakit.engine.model_choice import choose_model
from lorakit.engine.sizes import costs_of_layout
from lorakit.models.config import find_config
from lorakit.models.outline import catalog
from lorakit.models.outline.outline import outline_model

Record = dict[str, Any]

_USUAL_LENGTHS = (4096, 32768)


def list_families() -> Record:
    return {
        "families": [asdict(entry) for entry in catalog.language_families()],
        "with_images": [asdict(entry) for entry in catalog.vision_families()],
    }


def describe_model(name: str, options: EngineOptions) -> Record:
    source, options, _ = choose_model(name, options)
    repository = Repository(source, ModelError, options.revision)
    find_config(repository)  # a model that is not there is an error, and not a refusal
    try:
        outline = outline_model(repository, options)
    except ModelError as refusal:
        return {"model": repository.name, "path": "refused", "reason": str(refusal)}
    plan = outline.plan
    layout = outline.cache_layout
    return {
        "model": repository.name,
        "path": "slow" if plan.obstacle else "fast",
        "reason": plan.obstacle,
        "model_type": outline.config.model_type,
        "backend": outline.backend.name,
        "dtype": str(outline.backend.dtype).removeprefix("torch."),
        "quantization": plan.quantization,
        "takes_images": plan.obstacle_to_images is None,
        "obstacle_to_images": plan.obstacle_to_images,
        "max_model_len": plan.lengths.context,
        "parameters": outline.parameters,
        "weight_bytes": outline.weight_bytes,
        "cache": _cache(costs_of_layout(layout, outline.backend), plan.lengths.context) if layout else None,
    }


def _cache(costs: CacheCosts, context: int) -> Record:
    lengths = [length for length in _USUAL_LENGTHS if length < context] + [context]
    return {
        "token_bytes": costs.full_token_bytes,
        "window": costs.window,
        "window_token_bytes": costs.window_token_bytes,
        "state_bytes": costs.slot_bytes,
        "sequence_bytes": {str(length): costs.sequence_bytes(length) for length in lengths},
    }
