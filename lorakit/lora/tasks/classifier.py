"""A classifier's head, with the labels and the padding that it was trained with."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch

from lorakit.backends.protocol import Floats
from lorakit.base.checks import Checker
from lorakit.base.errors import AdapterError

MULTI_LABEL = "multi_label_classification"
REGRESSION = "regression"
_PROBLEM_TYPES = ("single_label_classification", MULTI_LABEL, REGRESSION)
# What transformers calls a label that nobody has named.
_UNNAMED = re.compile(r"LABEL_\d+")

_check = Checker(AdapterError)


@dataclass(frozen=True)
class ClassifierConfig:
    """What a model's config says of classifying."""

    labels: tuple[str, ...] = ()  # empty unless they have names
    problem_type: str | None = None
    pad_token: int | None = None

    @classmethod
    def parse(cls, fields: Mapping[str, Any]) -> Self:
        problem_type = fields.get("problem_type")
        if problem_type is not None:
            _check.choice("problem_type", problem_type, _PROBLEM_TYPES)
        pad_token = fields.get("pad_token_id")
        if pad_token is not None:
            pad_token = _check.whole("pad_token_id", pad_token, -1)
        return cls(named_labels(fields), problem_type, pad_token)


@dataclass(frozen=True, eq=False)
class ClassifierHead:
    """It stays on the host: one row for each request is too little work for a backend."""

    weight: Floats = field(repr=False)  # [labels, hidden size]
    bias: Floats = field(repr=False)
    labels: tuple[str, ...]
    problem_type: str | None
    pad_token: int | None

    @classmethod
    def of(cls, weight: torch.Tensor, bias: torch.Tensor | None, config: ClassifierConfig) -> Self:
        if bias is None:
            bias = torch.zeros(len(weight))
        labels = labels_for(len(weight), config.labels)
        return cls(weight.float().numpy(), bias.float().numpy(), labels, config.problem_type, config.pad_token)

    def pooled_position(self, tokens: list[int]) -> int:
        """transformers' rule: the last token that is not the pad token, or the first if all are.

        Where the end token pads, a closing one is passed over. So it was in training.
        """
        position = len(tokens) - 1
        while position > 0 and tokens[position] == self.pad_token:
            position -= 1
        return position

    def logits(self, hidden: np.ndarray) -> np.ndarray:
        # Unlike a matrix product, this has no threads that could change the order of its sums.
        products: np.ndarray = np.einsum("lh,h->l", self.weight, hidden, dtype=np.float64)
        return np.asarray(products + self.bias, np.float32)

    def scores(self, logits: np.ndarray) -> np.ndarray:
        """As transformers' text-classification pipeline computes them."""
        if self.problem_type == REGRESSION:
            return logits
        values = torch.from_numpy(logits).double()
        if self.problem_type == MULTI_LABEL or len(values) == 1:
            return values.sigmoid().numpy()
        return values.softmax(0).numpy()


def labels_for(outputs: int, named: tuple[str, ...]) -> tuple[str, ...]:
    if not named:
        return tuple(f"LABEL_{index}" for index in range(outputs))
    if len(named) != outputs:
        raise AdapterError(
            f"id2label names {len(named)} labels, but the head has {outputs}. Is the config from another run?"
        )
    return named


def named_labels(fields: Mapping[str, Any]) -> tuple[str, ...]:
    """From `id2label`, or else from `label2id`. People often set only one of them."""
    for name in ("id2label", "label2id"):
        table = fields.get(name) or {}
        if not isinstance(table, Mapping):
            raise _check.refuse(name, "an object", table)
        pairs = [(str(key), str(value)) for key, value in table.items()]
        if name == "label2id":
            pairs = [(index, label) for label, index in pairs]
        if not all(_UNNAMED.fullmatch(label) for _, label in pairs):
            return _in_order(name, pairs)
    return ()


def _in_order(name: str, pairs: list[tuple[str, str]]) -> tuple[str, ...]:
    by_index = dict(pairs)
    indices = [str(index) for index in range(len(pairs))]
    if by_index.keys() != set(indices):
        raise AdapterError(f"{name} must number its {len(pairs)} labels from 0 to {len(pairs) - 1}.")
    labels = tuple(_check.text("A label", by_index[index]) for index in indices)
    if len(set(labels)) < len(labels):
        raise AdapterError(f"{name} has the same label twice. Give each a name of its own.")
    return labels
