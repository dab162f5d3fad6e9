"""The model that `lorakit eval` loads, and the type that it computes in."""

from dataclasses import replace

import torch

from lorakit.base.errors import ModelError
from lorakit.base.hub import Repository
from lorakit.base.machine import available_memory
from lorakit.base.options import EngineOptions, Source
from lorakit.engine.model_choice import choose_model
from lorakit.evaluation.sources import Named
from lorakit.models.checkpoint import weight_files
from lorakit.models.config import read_config

# Of the free memory. In float32 the weights take twice as much, and the cache needs room too.
_MOST_SHARE_FOR_FLOAT32 = 0.2


def choose_base(
    model: Source | None, options: EngineOptions, adapters: list[Named]
) -> tuple[Source, EngineOptions, list[Named]]:
    """The adapters say which base to load, but stay out of the options: the evaluation reads each checkpoint itself."""
    sources = {f"{index}=": each.source for index, each in enumerate(adapters)}  # no name can be these
    base, implied, given_as_model = choose_model(model, replace(options, adapters=sources))
    if given_as_model:
        adapters = [Named(given_as_model, implied.adapters[given_as_model]), *adapters]
    options = replace(options, revision=implied.revision, quantize=implied.quantize, adapter_dir=None)
    if _can_afford_float32(base, options):
        options = replace(options, dtype="float32")
    return base, options, adapters


def _can_afford_float32(model: Source, options: EngineOptions) -> bool:
    """bfloat16 moves a loss by about 1e-3, which can be all that lies between two checkpoints."""
    has_gpu = options.backend != "cpu" and torch.cuda.is_available()
    is_on_cpu = options.device == "cpu" or (options.device == "auto" and not has_gpu)
    if options.dtype != "auto" or options.quantize or not is_on_cpu:
        return False
    repository = Repository(model, ModelError, options.revision)
    read_config(repository)  # so that what is no model is refused before its download
    weight_bytes = sum(path.stat().st_size for path in weight_files(repository))
    return weight_bytes <= _MOST_SHARE_FOR_FLOAT32 * available_memory()
