"""What sets a merged classifier or embedding model apart from a language model."""

from dataclasses import dataclass, field
from typing import Any

import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES

from lorakit.base.errors import AdapterError
from lorakit.export.base_model import BaseModel
from lorakit.lora.keys import CLASSIFIER_HEAD
from lorakit.lora.tasks.capabilities import Capabilities


@dataclass(frozen=True)
class TaskHead:
    """It takes the place of any head that the base has."""

    config_changes: dict[str, Any]
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)


def task_head(model: BaseModel, capabilities: Capabilities) -> TaskHead | None:
    """None for an adapter that generates."""
    if "generate" in capabilities.tasks:
        return None
    head = capabilities.head
    if head is None:
        return TaskHead({"architectures": [type(model.skeleton.base_model).__name__]})

    model_type = model.config.model_type
    architecture = MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES.get(model_type)
    if architecture is None:
        raise AdapterError(f"A classifier cannot be merged: transformers has none of the type {model_type!r}.")
    if head.bias.any():
        raise AdapterError("A classifier whose head has a bias cannot be merged: transformers' own has none.")
    config_changes = {
        "architectures": [architecture],
        "id2label": dict(enumerate(head.labels)),
        "label2id": {label: index for index, label in enumerate(head.labels)},
        "problem_type": head.problem_type,
        "pad_token_id": head.pad_token,
    }
    return TaskHead(config_changes, {f"{CLASSIFIER_HEAD}.weight": torch.from_numpy(head.weight)})
