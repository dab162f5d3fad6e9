"""A row's label as a classifier's head counts it, and the loss that transformers gives for it."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lorakit.display.wording import clipped
from lorakit.evaluation.data.cells import structure
from lorakit.evaluation.data.examples import Example
from lorakit.evaluation.options import EvaluationError
from lorakit.lora.tasks.classifier import MULTI_LABEL, REGRESSION, ClassifierHead


@dataclass(frozen=True)
class Target:
    values: list[float]  # one for each of the head's outputs
    text: str


def is_single_label(head: ClassifierHead) -> bool:
    return len(head.labels) > 1 and head.problem_type not in (MULTI_LABEL, REGRESSION)


def target_of(example: Example, head: ClassifierHead, name: str) -> Target:
    label = example.label
    if label is None:
        raise EvaluationError(f"{name} is a classifier, so a row needs text and label, or chosen and rejected.")
    if is_single_label(head):
        index = _class_of(label, str(example.answer), head.labels, name)
        return Target([float(index == each) for each in range(len(head.labels))], head.labels[index])

    given = structure("label", label) if str(label).lstrip().startswith("[") else label
    listed: list[Any] = given if isinstance(given, list) else [given]
    values = []
    if head.problem_type == MULTI_LABEL and all(each in head.labels for each in listed):
        values = [float(each in listed) for each in head.labels]
    else:
        with suppress(TypeError, ValueError):
            values = [float(each) for each in listed]
    if len(values) != len(head.labels) or not np.isfinite(values).all():
        raise EvaluationError(f"Its label is {clipped(repr(label), 80)}, and {name} needs a number for each output.")
    return Target(values, _describe(np.array(values), head, threshold=0.5))


def _class_of(label: object, label_name: str, labels: tuple[str, ...], name: str) -> int:
    """A number is the index of an output, as in training, unless the dataset names it."""
    is_named = isinstance(label, str) or label_name != str(label)
    if is_named and label_name in labels:
        return labels.index(label_name)
    index = None
    with suppress(TypeError, ValueError):
        index = float({"true": 1, "false": 0}.get(str(label).strip().lower(), str(label)))
    if index in range(len(labels)):
        return int(index or 0)
    known = clipped(", ".join(labels), 300)
    raise EvaluationError(
        f"Its label is {clipped(repr(label), 80)}, and {name} has {known}, or 0 to {len(labels) - 1}."
    )


def label_figures(logits: NDArray[np.float64], head: ClassifierHead, target: Target) -> dict[str, Any]:
    if is_single_label(head):
        return class_figures(logits, head.labels, target)
    values = np.array(target.values)
    output = _describe(logits, head, threshold=0)
    if head.problem_type == MULTI_LABEL:
        loss = np.logaddexp(0, logits) - values * logits
        return {"loss": float(loss.mean()), "exact": output == target.text, "output": output}
    return {"loss": float(np.square(logits - values).mean()), "output": output}


def class_figures(logits: NDArray[np.float64], labels: tuple[str, ...], target: Target) -> dict[str, Any]:
    index = target.values.index(1)
    chosen = int(logits.argmax())
    loss = np.logaddexp.reduce(logits) - logits[index]
    return {"loss": float(loss), "exact": chosen == index, "output": labels[chosen]}


def _describe(values: NDArray[np.float64], head: ClassifierHead, threshold: float) -> str:
    if head.problem_type == MULTI_LABEL:
        return ", ".join(label for label, value in zip(head.labels, values, strict=True) if value > threshold)
    return ", ".join(f"{value:g}" for value in values)
