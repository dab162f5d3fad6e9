"""How a model will run, and the memory that it will need."""

from dataclasses import dataclass
from typing import Any

import torch

from lorakit.backends.choice import choose_backend, reference_backend
from lorakit.backends.protocol import Backend, CacheLayout
from lorakit.base.hub import Repository
from lorakit.base.options import EngineOptions
from lorakit.models import towers
from lorakit.models.config import read_config
from lorakit.models.foreign.loading import without_transformers_warnings
from lorakit.models.outline.layout import layout_on_fast_path, layout_on_slow_path
from lorakit.models.outline.weights import estimate_weight_bytes
from lorakit.models.plan import ModelPlan, plan_model


@dataclass(frozen=True)
class Outline:
    config: Any
    plan: ModelPlan
    backend: Backend
    parameters: int
    weight_bytes: int
    cache_layout: CacheLayout | None  # None if only a run can tell


def outline_model(repository: Repository, options: EngineOptions) -> Outline:
    """Raises what loading the model would raise, as far as its config shows."""
    config = read_config(repository)
    plan = plan_model(repository, config, options)
    text_config = config.get_text_config()
    stored_dtype = config.dtype or text_config.dtype or torch.float32
    unused: frozenset[str] = frozenset()
    backend: Backend
    with without_transformers_warnings():
        skeleton = towers.build_skeleton(repository, config)
        if plan.obstacle:
            backend = reference_backend(options, stored_dtype)
            layout = layout_on_slow_path(skeleton, backend.dtype)
        else:
            backend = choose_backend(options, stored_dtype)
            layout = layout_on_fast_path(repository, towers.language_config(config), backend.dtype)
            if plan.obstacle_to_images is None:
                unused = towers.audio_modules(repository, config)
            elif towers.has_towers(config):
                unused = towers.tower_modules(repository, config)
    weight_bytes = estimate_weight_bytes(skeleton, backend, plan.quantization, unused)
    return Outline(config, plan, backend, skeleton.num_parameters(), weight_bytes, layout)
