"""What is in an adapter, told without loading its base model."""

import math
import re
from collections import defaultdict
from typing import Any

import torch

from lorakit.base.errors import AdapterError
from lorakit.base.events import TaskName
from lorakit.base.hub import ModelIdentity
from lorakit.lora.config import ANOTHER_CONFIG, AdapterConfig
from lorakit.lora.experts.pairs import by_expert
from lorakit.lora.experts.wrappers import sort_without_base
from lorakit.lora.files import Tensors, shapes_of
from lorakit.lora.keys import SavedModule, kinds_of, sort_keys, split_classifier_head
from lorakit.lora.source import AdapterSource, errors_about, text_files
from lorakit.lora.tasks.classifier import ClassifierConfig, labels_for
from lorakit.lora.tasks.files import TASK_FILES
from lorakit.lora.tasks.pooling import has_pooling_files, read_pooling
from lorakit.lora.tasks.reading import model_fields
from lorakit.lora.updates import checked_bits
from lorakit.lora.wrong_base import describe_wrong_base

Description = dict[str, Any]

_LAYER = re.compile(r"\.(\d+)\.")
_NO_LAYER = -1
_EXPERT = re.compile(r"(?<=\.experts)\.\d+(?=\.)")


def summarize(source: AdapterSource, model: str | None, allow_unknown_fields: bool) -> Description:
    """From the config and the header alone."""
    config = source.config(allow_unknown_fields)
    shapes = source.shapes()
    with errors_about(source.weights_path):
        modules = sort_without_base(shapes, config)
    adapted = [module for module in modules if module.has_lora]
    wrong_base = describe_wrong_base(config, ModelIdentity.of(model)) if model else None
    return {
        "path": str(source.weights_path),
        "task": task_of(source, config, modules),
        "kind": ["rsLoRA" if config.rank_stabilised else "LoRA", *kinds_of(modules, config)],
        "base": config.base_name,
        "ranks": sorted({config.rank_of(module.pattern_name) for module in adapted}),
        "targets": sorted({_label(module).rpartition(".")[2] for module in adapted}),
        "parameters": sum(math.prod(shape) for shape in shapes.values()),
        "bytes": source.weights_path.stat().st_size if source.weights_path else None,
        "suspicious": [wrong_base] if wrong_base else [],
    }


def describe(source: AdapterSource, model: str | None, allow_unknown_fields: bool) -> Description:
    """The summary, and what only the tensors show."""
    description = summarize(source, model, allow_unknown_fields)
    config = source.config(allow_unknown_fields)
    tensors = source.tensors()
    with errors_about(source.weights_path):
        for key, tensor in tensors.items():
            checked_bits(key, tensor)
        adapted = [module for module in sort_without_base(shapes_of(tensors), config) if module.has_lora]
        squares: dict[str, float] = defaultdict(float)
        for module in adapted:
            squares[_label(module)] += _update_norm(module, tensors, config) ** 2
    norms = {name: math.sqrt(square) for name, square in squares.items()}
    description["suspicious"] += _suspicions(norms, config)
    description["scales"] = sorted({config.scale_of(module.pattern_name) for module in adapted})
    description["own_files"] = list(text_files(source.repository))
    description["update_norms"] = _by_layer(norms)
    if description["task"] != "generate":
        _describe_task(description, source, config, tensors)
    return description


def _label(module: SavedModule) -> str:
    """One for the same projection of all of a layer's experts."""
    return _EXPERT.sub("", module.pattern_name.removesuffix(".weight"))


def task_of(source: AdapterSource, config: AdapterConfig, modules: list[SavedModule]) -> TaskName:
    """By its task_type, or without one by its head or its pooling files."""
    _, head = split_classifier_head(modules)
    if config.task or head:
        return config.task or "classify"
    return "embed" if source.repository and has_pooling_files(source.repository) else "generate"


def _describe_task(description: Description, source: AdapterSource, config: AdapterConfig, tensors: Tensors) -> None:
    """What the adapter's own files say. Where they are silent, its base's will count."""
    repository = source.repository
    description["own_files"] += [name for name in TASK_FILES if repository and repository.file(name)]
    if description["task"] == "embed":
        pooling = read_pooling(repository)
        if pooling and pooling.problem:
            raise pooling.problem
        description["pooling"] = pooling.mode if pooling else None
        description["prompts"] = list(pooling.prompts) if pooling else []
        return

    _, head = split_classifier_head(sort_keys(shapes_of(tensors), config))
    if head is None or "weight" not in head.keys:
        description["suspicious"].append("It is a classifier, but no tensor holds its head, score.weight.")
        return
    fields = model_fields(source)
    outputs = len(torch.atleast_1d(tensors[head.keys["weight"]]))
    with errors_about(source.label):
        stated = ClassifierConfig.parse(fields)
        description["labels"] = list(labels_for(outputs, stated.labels))
    description["problem_type"] = stated.problem_type
    if outputs > 1 and not stated.labels:
        cure = "Save the model's config beside it, with model.config.save_pretrained(folder)."
        description["suspicious"].append(f"Its labels have no names. {cure}")


def _suspicions(norms: dict[str, float], config: AdapterConfig) -> list[str]:
    suspicions = []
    untrained = [name for name, norm in norms.items() if norm == 0]
    if untrained:
        where = f"{len(untrained)} of {len(norms)} modules, such as {untrained[0]}"
        if len(untrained) == len(norms):
            where = "every module"
        suspicions.append(f"The update is all zero in {where}, as it is before lora_B is trained.")
    if not config.base_name:
        suspicions.append("It names no base model.")
    return suspicions


def _by_layer(norms: dict[str, float]) -> dict[str, dict[str, float]]:
    by_layer: dict[str, dict[str, float]] = defaultdict(dict)
    for name in sorted(norms, key=lambda name: (_split_layer(name)[0], name)):
        layer, inner_name = _split_layer(name)
        by_layer["outside" if layer == _NO_LAYER else str(layer)][inner_name] = norms[name]
    return dict(by_layer)


def _split_layer(name: str) -> tuple[int, str]:
    """A module's layer, and its name within that."""
    match = _LAYER.search(name)
    return (int(match[1]), name[match.end() :]) if match else (_NO_LAYER, name)


def _update_norm(module: SavedModule, tensors: Tensors, config: AdapterConfig) -> float:
    """The Frobenius norm of scale * B @ A, from two rank x rank products instead of B @ A itself."""
    down_key = module.keys.get("down") or module.keys["table_down"]
    up_key = module.keys.get("up") or module.keys["table_up"]
    down = tensors[down_key].double()
    up = tensors[up_key].double()
    rank = config.rank_of(module.pattern_name)
    experts = len(down) // rank if module.parameter and down.ndim else 1
    if down.ndim != 2 or up.ndim != 2 or len(down) != experts * rank or up.shape[1] != len(down):
        raise AdapterError(f"{down_key} and {up_key} are not a pair of the config's rank. {ANOTHER_CONFIG}")
    downs, ups = by_expert(down, up, experts)
    square = float(((downs @ downs.mT) * (ups.mT @ ups)).sum())
    return abs(config.scale_of(module.pattern_name)) * math.sqrt(max(0.0, square))
