"""What is in an adapter, told without its base model."""

import math
import re
from collections import defaultdict
from typing import Any

from lorakit.base.errors import AdapterError
from lorakit.base.hub import hub_id_of
from lorakit.lora.base import is_another_model
from lorakit.lora.config import AdapterConfig
from lorakit.lora.files import Tensors
from lorakit.lora.keys import SavedModule, kinds_of, sort_keys
from lorakit.lora.source import AdapterSource, blaming
from lorakit.lora.updates import checked_bits
from lorakit.text.loading import TEXT_FILES

Description = dict[str, Any]

_LAYER = re.compile(r"\.(\d+)\.")


def outline(source: AdapterSource, model: str | None, allow_unknown_fields: bool) -> Description:
    """From the config and the header alone."""
    config, shapes = source.config(allow_unknown_fields), source.shapes()
    with blaming(source.weights_path):
        modules = sort_keys(shapes, config)
    adapted = [module for module in modules if module.has_lora]
    is_foreign = model is not None and is_another_model(hub_id_of(model), config.base_name)
    return {
        "path": str(source.weights_path),
        "kind": ["rsLoRA" if config.rank_stabilised else "LoRA", *kinds_of(modules, config)],
        "base": config.base_name,
        "ranks": sorted({config.rank_of(module.name) for module in adapted}),
        "targets": sorted({module.name.rpartition(".")[2] for module in adapted}),
        "parameters": sum(math.prod(shape) for shape in shapes.values()),
        "bytes": source.weights_path.stat().st_size if source.weights_path else None,
        "suspicious": [f"It was trained on {config.base_name}, not on {model}."] if is_foreign else [],
    }


def describe(source: AdapterSource, model: str | None, allow_unknown_fields: bool) -> Description:
    """The outline, and what only the tensors show."""
    description = outline(source, model, allow_unknown_fields)
    config, tensors = source.config(allow_unknown_fields), source.tensors()
    with blaming(source.weights_path):
        for key, tensor in tensors.items():
            checked_bits(key, tensor)
        adapted = [module for module in sort_keys(tensors, config) if module.has_lora]
        sizes = {module.name: _update_size(module, tensors, config) for module in adapted}
    by_layer: dict[str, dict[str, float]] = defaultdict(dict)
    for name in sorted(sizes, key=lambda name: (int(match[1]) if (match := _LAYER.search(name)) else -1, name)):
        layer = _LAYER.search(name)
        by_layer[layer[1] if layer else "outside"][name[layer.end() :] if layer else name] = sizes[name]
    if idle := [name for name, size in sizes.items() if size == 0]:
        where = "every module" if len(idle) == len(sizes) else f"{len(idle)} of {len(sizes)} modules, such as {idle[0]}"
        description["suspicious"].append(f"The update is all zero in {where}, as it is before lora_B is trained.")
    if not config.base_name:
        description["suspicious"].append("It names no base model.")
    own_files = [name for name in TEXT_FILES if source.repository and source.repository.file(name)]
    scales = sorted({config.scale_of(name) for name in sizes})
    return description | {"scales": scales, "own_files": own_files, "update_norms": dict(by_layer)}


def _update_size(module: SavedModule, tensors: Tensors, config: AdapterConfig) -> float:
    """The Frobenius norm of sBA, from two rank x rank products instead of BA itself."""
    keys = module.keys
    down, up = (keys["down"], keys["up"]) if "down" in keys else (keys["table_down"], keys["table_up"])
    a, b = tensors[down].double(), tensors[up].double()
    if a.ndim != 2 or b.ndim != 2 or not len(a) == b.shape[1] == config.rank_of(module.name):
        raise AdapterError(f"{down} and {up} are not a pair of the config's rank. Is the config from another run?")
    return abs(config.scale_of(module.name)) * math.sqrt(max(0.0, float(((a @ a.T) * (b.T @ b)).sum())))
